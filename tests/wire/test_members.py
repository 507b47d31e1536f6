from wire.members import cohort_of
from wire.settings import Settings


def test_workers_with_fp8_kv_have_a_cohort_of_their_own():
    usual = cohort_of(Settings("m"))
    assert cohort_of(Settings("m", kv_cache_dtype="fp8")) == f"{usual} --kv-cache-dtype fp8"


def test_only_inexact_workers_have_the_setting_in_their_cohort():
    exact = cohort_of(Settings("m"))
    assert exact.endswith("--page-size 16")
    assert cohort_of(Settings("m", deterministic=False)) == f"{exact} --no-deterministic"
