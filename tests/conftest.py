import functools

import pytest
from hypothesis import settings

from tests.models import save_tiny_model, smollm_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def smollm():
    return smollm_folder()
