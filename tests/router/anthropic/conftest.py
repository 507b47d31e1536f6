import logging

import pytest

from tests.router.anthropic.rig import MessagesRig


@pytest.fixture(scope="package")
def shared_rig():
    rig = MessagesRig()
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig, caplog):
    shared_rig.decode.script, shared_rig.decode.report = [], {}
    yield shared_rig
    shared_rig.wait_until_drained()
    records = caplog.get_records("call")
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]
