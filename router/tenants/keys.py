"""Who holds each API key: an entry of --tenants, or a tenant made for an --api-key."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from router.tenants.file import TenantEntry
from router.tenants.tenant import Tenant
from wire.errors import StartupError
from wire.settings import Settings

NAME_DIGITS = 8
# A name lets its reader test guesses of a weak key, so each guess is made to cost milliseconds.
# More would delay the start of a router with thousands of keys. Changing either renames tenants.
_NAME_ROUNDS = 10_000
_NAME_SALT = b"kvrelay tenant name"


@dataclass(frozen=True, slots=True)
class KeyHolder:
    tenant: Tenant
    cache_secret: str = field(repr=False)


def needs_api_key(settings: Settings) -> bool:
    """It depends on no file's content, so no reload can open the server."""
    return bool(settings.api_key or settings.tenants)


def key_digest(key: str) -> bytes:
    """Keys are compared by digest, so the time that it takes tells nothing of a key or its size."""
    return hashlib.sha256(key.encode()).digest()


def tenants_of_keys(api_keys: Iterable[str]) -> dict[str, Tenant]:
    """By key. Names depend only on the keys, so that every router arrives at the same."""
    hashes = {
        key: hashlib.pbkdf2_hmac("sha256", key.encode(), _NAME_SALT, _NAME_ROUNDS).hex()[:32]
        for key in api_keys
    }
    uses = Counter(digits[:NAME_DIGITS] for digits in hashes.values())
    return {
        key: Tenant(f"key-{digits[:NAME_DIGITS] if uses[digits[:NAME_DIGITS]] == 1 else digits}")
        for key, digits in hashes.items()
    }


def key_holders(
    entries: Sequence[TenantEntry], key_tenants: Mapping[str, Tenant], settings: Settings
) -> dict[bytes, KeyHolder]:
    """By `key_digest`. An --api-key that an entry lists is that entry's."""
    listed = {
        key: KeyHolder(entry.tenant, entry.cache_secret or key)
        for entry in entries
        for key in entry.keys
    }
    unlisted = {key: KeyHolder(each, key) for key, each in key_tenants.items() if key not in listed}
    names = {holder.tenant.name for holder in unlisted.values()}
    for entry in entries:
        if settings.admin_key and settings.admin_key in entry.keys:
            line, cause = entry.secret_lines[settings.admin_key], "a key is also the admin key"
        elif entry.cache_secret and entry.cache_secret in unlisted:
            line = entry.secret_lines[entry.cache_secret]
            cause = (
                "cache_secret is still an --api-key, so two tenants would share a cache; "
                "list it in this tenant's keys too, or take it out of --api-key"
            )
        elif entry.tenant.name in names:
            line, cause = entry.name_line, "name is that of an --api-key which no tenant lists"
        elif entry.tenant.name in key_tenants or entry.tenant.name == settings.admin_key:
            line, cause = entry.name_line, "name is also a key, which metrics and logs would show"
        else:
            continue
        raise StartupError(f"{settings.tenants}, line {line}: {cause}")
    return {key_digest(key): holder for key, holder in (listed | unlisted).items()}
