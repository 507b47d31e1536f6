from router.warming.warmer import aged
from wire.forecast import AGES_S, ReuseForecast


def test_a_loaded_conversation_is_as_due_as_it_was():
    due_at_16_s = [float(age_s == 16) for age_s in AGES_S[:-1]]
    forecast = ReuseForecast(due_at_16_s, retention_s=300)
    assert aged(forecast, 0) == forecast
    loaded = aged(forecast, 16)
    assert (loaded.own[0], loaded.own[AGES_S.index(16)], loaded.retention_s) == (1, 0, 284)
