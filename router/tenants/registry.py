"""The tenants in force, which follow the --tenants file as it changes."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from router.tenants.file import TenantEntry, parse_tenants, read_tenants_text
from router.tenants.keys import KeyHolder, key_digest, key_holders, tenants_of_keys
from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.errors import StartupError
from wire.logs import without_text
from wire.settings import Settings

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5


class _Reading(NamedTuple):
    text: str = ""
    fault: str = ""  # why there is no text


class TenantRegistry:
    """Raises StartupError for a bad file. A reload replaces one dict, so readers need no lock."""

    def __init__(self, settings: Settings) -> None:
        self.reload_failed = False  # until the file is mended
        self._settings = settings
        self._key_tenants = tenants_of_keys(settings.api_key)
        self._file = Path(settings.tenants) if settings.tenants else None
        self._handled = self._previous = self._read()
        self._holders = key_holders(self._entries(self._handled), self._key_tenants, settings)

    @property
    def tenants(self) -> list[Tenant]:
        by_name = {holder.tenant.name: holder.tenant for holder in self._holders.values()}
        return list(by_name.values()) or [DEFAULT_TENANT]

    def holder_of(self, key: str) -> KeyHolder | None:
        return self._holders.get(key_digest(key))

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Polls on a thread, which nobody waits for, since a network file system can hang."""
        stopped = threading.Event()

        def keep_polling() -> None:
            while not stopped.wait(POLL_INTERVAL_S):
                self.poll()

        if self._file:
            threading.Thread(target=keep_polling, name="tenants", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def poll(self) -> None:
        """Acts on what two polls in a row have read, since half a file can be valid too.

        It compares text, which a rename, a swapped symlink or a coarse clock cannot hide.
        """
        previous, self._previous = self._previous, self._read()
        if self._previous != previous or previous == self._handled:
            return
        self._handled = previous
        try:
            holders = key_holders(self._entries(previous), self._key_tenants, self._settings)
        except StartupError as error:
            logger.warning("The tenants stay as they were: %s", error)
            self.reload_failed = True
        except Exception as error:  # or the thread would end, and no key could be revoked again
            logger.error("The tenants stay as they were", exc_info=without_text(error))
            self.reload_failed = True
        else:
            self._warn_of_unrevoked(holders)
            self._holders, self.reload_failed = holders, False
            logger.info("Reloaded %s", self._file, extra={"fields": {"tenants": len(self.tenants)}})

    def _warn_of_unrevoked(self, holders: Mapping[bytes, KeyHolder]) -> None:
        for key, own_tenant in self._key_tenants.items():
            before, after = (each[key_digest(key)].tenant for each in (self._holders, holders))
            if after is own_tenant and before is not own_tenant:
                logger.warning(
                    "A key that left the tenant %s is also an --api-key, so it still works, as %s",
                    before.name,
                    after.name,
                )

    def _read(self) -> _Reading:
        try:
            return _Reading(read_tenants_text(self._file) if self._file else "")
        except StartupError as error:
            return _Reading(fault=str(error))

    def _entries(self, reading: _Reading) -> list[TenantEntry]:
        if reading.fault:
            raise StartupError(reading.fault)
        return parse_tenants(reading.text, self._file) if self._file else []
