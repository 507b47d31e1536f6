import contextlib
from pathlib import Path

import psutil
import pytest

from tests.agents.cluster import ScriptedCluster
from tests.agents.programs import AGENTS

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    """These run only when they are asked for by name, as `make test-agents` does."""
    asked = (config.invocation_params.dir / arg for arg in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in asked) else True


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            if name == "agent_figures":
                terminalreporter.write_line(value)


@pytest.fixture(scope="session")
def cluster(request):
    interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    assert interfaces == {"lo"}, "the agents must have no network; run `make test-agents`"
    with contextlib.ExitStack() as stack:
        yield ScriptedCluster(stack, request.param)


@pytest.fixture(params=AGENTS)
def agent(request, cluster, tmp_path_factory):
    # Short, since each call and its result spell it out.
    yield AGENTS[request.param](tmp_path_factory.mktemp("a"), cluster.url)
    print(*cluster.ended_requests(), sep="\n")  # shown if the test fails
