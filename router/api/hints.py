"""Reads a client's name for its conversation, and for how long it wants its prompt cached.

A hint changes no answer, so one that cannot be read is left out, and is never a reason for a 400.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from router.api.fields import JsonObject
from router.api.json_body import Json
from wire.keys import KEY_BYTES, PageKey

MAX_ID_CHARS = 1024
MAX_RETENTION_S = 24 * 3600.0

# Claude Code's, Codex's two and opencode's two. A Codex session's sub-agents are threads.
_ID_HEADERS = (
    *("x-claude-code-session-id", "thread-id", "session-id"),
    *("x-session-id", "x-session-affinity"),
)
_SUB_AGENT_HEADER = "x-claude-code-agent-id"
# Gateways drop headers. Claude Code's `user_id` is JSON, and was `user_…_session_ID` before that.
_SESSION_IN_USER_ID = re.compile(r'(?:"session_id":\s*"|_session_)([\w-]+)')
_DURATION = re.compile(r"([0-9]{1,6})([smh])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600}
_DEFAULT_TTL = "5m"  # of Anthropic's `cache_control`, and about that of OpenAI's "in_memory"


class ClientHints(NamedTuple):
    conversation_id: str = ""
    retention_s: float | None = None
    is_session: bool = False  # and not a `prompt_cache_key`, which may be a whole application's

    def with_headers(self, headers: Mapping[str, str]) -> "ClientHints":
        if stated := _first_id(*map(headers.get, _ID_HEADERS)):
            sub_agent = _first_id(headers.get(_SUB_AGENT_HEADER))
            conversation_id = f"{stated}\n{sub_agent}" if sub_agent else stated
            return self._replace(conversation_id=conversation_id, is_session=True)
        return self

    def hashed_id(self, root: PageKey) -> bytes:
        """Empty for none. `root` is that of the request's pages, and so is salted by tenant."""
        if not self.conversation_id:
            return b""
        stated = self.conversation_id.encode(errors="replace")
        return hashlib.blake2b(stated, key=root, digest_size=KEY_BYTES).digest()


class HintedBody(JsonObject):
    """Every API takes the hints of all, since gateways carry them from one to another."""

    _hints: ClientHints = ClientHints()

    @model_validator(mode="wrap")
    @classmethod
    def _read_hints(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(data)
        session_id = _session_id(data)
        conversation_id = _first_id(session_id, data.get("prompt_cache_key"))
        body._hints = ClientHints(conversation_id, _retention_s(data), bool(session_id))
        return body


def _session_id(body: Json) -> str:
    user_id = _first_id(_member(body.get("metadata"), "user_id"))
    session = _SESSION_IN_USER_ID.search(user_id)
    return _first_id(
        session and session[1],
        _member(body.get("client_metadata"), "thread_id"),
        body.get("session_id"),
    )


def _retention_s(body: Json) -> float | None:
    retention = body.get("prompt_cache_retention")
    # The last marker is the one that covers the most of the prompt.
    marker = next(_markers(body), None)
    lifetimes = (
        _DEFAULT_TTL if retention == "in_memory" else retention,
        _member(body.get("prompt_cache_options"), "ttl"),
        None if marker is None else marker.get("ttl") or _DEFAULT_TTL,
    )
    stated = (_DURATION.fullmatch(text) for text in lifetimes if isinstance(text, str))
    seconds = [float(int(match[1]) * _UNIT_S[match[2]]) for match in stated if match]
    return min(max(seconds), MAX_RETENTION_S) if seconds else None


def _markers(body: Json) -> Iterator[Json]:
    """Each `cache_control`, from the prompt's end to its start."""
    if isinstance(marker := body.get("cache_control"), dict):
        yield marker
    for field in ("messages", "input", "system", "tools"):
        for holder in _last_first(body.get(field)):
            for part in (holder, *_last_first(_member(holder, "content"))):
                if isinstance(marker := _member(part, "cache_control"), dict):
                    yield marker


def _last_first(items: object) -> list[object]:
    return items[::-1] if isinstance(items, list) else []


def _member(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else None


def _first_id(*given: object) -> str:
    return next((id_ for id_ in given if isinstance(id_, str) and 0 < len(id_) <= MAX_ID_CHARS), "")
