import pytest

from router.warming.credit import WarmingCredit
from router.warming.outcomes import NextTurnHits, WarmingOutcomes
from wire import relay_pb2 as pb


def warmed_share(credit, used_share, answers=2000):
    granted = 0
    for _ in range(answers):
        if credit.take():
            granted += 1
            if used_share is not None:
                credit.settle(used_share)
    return granted / answers


@pytest.mark.parametrize("used_share", [0, 0.1, None], ids=["wasted", "mostly", "never-returns"])
def test_it_switches_off_where_it_does_not_pay_and_on_again(used_share):
    credit = WarmingCredit()
    assert warmed_share(credit, 0.3) == 1
    assert warmed_share(credit, used_share) < 0.2
    assert 0 < warmed_share(credit, used_share) < 0.04
    assert warmed_share(credit, 1) > 0.98


@pytest.mark.parametrize("is_late", [False, True])
def test_a_loaded_token_is_used_only_on_the_device(is_late):
    counted = {}
    outcomes = WarmingOutcomes(counted.__setitem__)
    steps = [
        lambda: outcomes.add(
            pb.Warmed(start_token=16, found_token=64, end_token=160), WarmingCredit()
        ),
        lambda: outcomes.settle(NextTurnHits(device_tokens=32, any_tier_tokens=128)),
    ]
    for step in steps[::-1] if is_late else steps:
        step()
    assert counted == {"used": 16 + 64, "wasted": 32 + 32}
