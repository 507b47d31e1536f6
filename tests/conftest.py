import gc

import pytest
from hypothesis import settings

from tests.engine.quantization.checkpoints import quantised_model  # noqa: F401
from tests.engine.transformers_backend.checkpoints import tiny_type  # noqa: F401
from tests.gpu.emulation import interpreter  # noqa: F401
from tests.models import smollm_folder, tiny_model  # noqa: F401 (a fixture)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Or each full collection walks torch, transformers and Ray, and stops every thread meanwhile.
    gc.freeze()


@pytest.fixture(scope="session")
def smollm():
    return smollm_folder()
