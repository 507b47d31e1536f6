import pytest

from tests.router.rig import MODEL, Rig
from wire.settings import Settings


@pytest.fixture(scope="module")
def module_rig(tokenizer):
    rig = Rig(Settings(MODEL, prefill=0, decode=1), tokenizer)
    rig.add_worker("decode")
    yield rig
    rig.close()


@pytest.fixture
def shared_rig(module_rig):
    module_rig.decode.script, module_rig.decode.report = [], {}
    return module_rig
