import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.like_a_gpu import act_like_a_gpu
from tests.cluster.rig import Rig


@pytest.fixture
def make_rig(tiny_model):
    with contextlib.ExitStack() as stack:
        yield lambda family="llama3", **settings: Rig(stack, tiny_model(family), **settings)


@pytest.fixture(params=[False, True], ids=["cpu", "like-a-gpu"])
def either_device(request, monkeypatch):
    if request.param:
        act_like_a_gpu(monkeypatch)


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(64)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)
