"""Imports Mooncake, with the settings that it takes from the process's environment."""

import importlib
import os
from pathlib import Path
from types import ModuleType

from wire.errors import StartupError

_TIMEOUTS = {
    # A wait that times out does not cancel its read, which may write its destination much later.
    # So the wait must never give up first: a read ends by completing, or when its stalled
    # connection is torn down.
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "10",
    "MC_TCP_STATUS_TIMEOUT_SEC": "10",
    "MC_TRANSFER_TIMEOUT": str(7 * 24 * 3600),
    # Calls to the store's master.
    "MC_RPC_TIMEOUT_MS": "2000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
}


def import_mooncake(module: str) -> ModuleType:
    os.environ.update(_TIMEOUTS)
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    try:
        return importlib.import_module(f"mooncake.{module}")
    except ModuleNotFoundError as error:
        raise StartupError(
            "--transport mooncake and --store mooncake need Mooncake: install kvrelay with one of "
            "the extras cpu, cuda12 or cuda13"
        ) from error
    except ImportError as error:
        raise StartupError(
            f"Mooncake lacks a system library ({error}); "
            "on Debian or Ubuntu, install libibverbs1, libnuma1 and libcurl4"
        ) from error


def has_rdma() -> bool:
    # Not /sys, where a container sees adapters that it cannot open.
    return "MC_FORCE_TCP" not in os.environ and any(Path("/dev/infiniband").glob("uverbs*"))


def protocol() -> str:
    return "rdma" if has_rdma() else "tcp"
