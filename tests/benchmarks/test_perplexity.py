import pytest

from benchmarks.perplexity import passages, perplexity, reference_perplexity


@pytest.mark.slow
def test_each_kv_type_keeps_float32s_perplexity(smollm):
    texts = passages(smollm, 256)
    reference = reference_perplexity(smollm, texts)
    assert 5 < reference < 60  # prose that the model understands, so that a fault would show
    assert perplexity(smollm, texts, "auto") == pytest.approx(reference, rel=0.005)
    # So few tokens leave about 1% to chance.
    assert perplexity(smollm, texts, "fp8") == pytest.approx(reference, rel=0.02)
