import pytest

from tests.router.responses.client import ResponsesRig


@pytest.fixture(scope="package")
def shared_rig():
    rig = ResponsesRig()
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig):
    shared_rig.say("Hello")
    shared_rig.decode.report = {"device_cached_tokens": 0}
    return shared_rig
