"""Tiny checkpoints of the types that the transformers back end runs."""

import functools

import pytest

from benchmarks.model_types.tiny import save_tiny
from benchmarks.model_types.trial import MOST_LOGPROB_ERROR, compare, reference_of
from engine.kernels.select import best_kernels
from engine.model_loader.loader import LoadedModel
from tests.ranks import joined, together
from wire.settings import Settings

# Where a type's published configs have options that its default lacks.
_AS_PUBLISHED = {
    "phi3": {
        "sliding_window": 40,
        "original_max_position_embeddings": 96,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "short_factor": [1.0 + 0.1 * pair for pair in range(8)],
            "long_factor": [2.0 + pair for pair in range(8)],
        },
    },
    # So that the queries' temperature changes within a prompt, but after the check at start-up.
    "llama4": {"floor_scale": 30, "attn_scale": 0.5, "interleave_moe_layer_step": 2},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
}


@pytest.fixture(scope="session")
def tiny_type(tmp_path_factory):
    """The folder of a model type's tiny checkpoint."""
    return functools.cache(
        lambda name: save_tiny(tmp_path_factory.mktemp(name), name, **_AS_PUBLISHED.get(name, {}))
    )


def load(folder, ranks=1, **settings):
    def load_rank(collectives):
        tiny = Settings("tiny", page_size=16, **settings)
        return LoadedModel(folder, tiny, best_kernels(1), collectives=collectives)

    return together(load_rank, joined(ranks))


def assert_equals_transformers(folder, ranks=1, reference_folder=None, **settings):
    """Cold and from the cache. Returns the first rank's model."""
    models, reference = load(folder, ranks, **settings), reference_of(reference_folder or folder)
    (error, is_exact), *_ = together(lambda model: compare(model, reference), models)
    assert models[0].config.transformers
    assert error <= MOST_LOGPROB_ERROR
    assert is_exact or not settings.get("deterministic", True)
    return models[0]
