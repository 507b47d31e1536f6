import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.rig import Rig


@pytest.fixture
def make_rig(tiny_model):
    with contextlib.ExitStack() as stack:
        yield lambda family="llama3", **settings: Rig(stack, tiny_model(family), **settings)


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(64)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)
