"""Errors that reach a client. Their body is OpenAI's, unless a route's adapter has its own."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from router.admission.refusal import Refusal
from wire.logs import without_text

logger = logging.getLogger(__name__)

TOO_LONG = "context_length_exceeded"
_UNCOUNTED_OVERFLOW = "The prompt is too long for the server or the model's maximum context limit."


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def drop_frames(self) -> None:
        """They may hold a body, in a cycle that only a rare full collection would free."""
        self.__traceback__ = self.__context__ = self.__cause__ = None

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


class RefusedError(ApiError):
    def __init__(self, refusal: Refusal) -> None:
        code = "rate_limit_exceeded" if refusal.reason == "tenant_limit" else "overloaded"
        headers = {"retry-after": str(refusal.retry_after_s)}
        super().__init__(429, refusal.message, code=code, headers=headers)
        self.refusal = refusal


def router_failed(cause: Exception, log_id: str) -> ApiError:
    """Logs `cause`, less its text, which may quote a prompt."""
    logger.error("The router failed", exc_info=without_text(cause), extra={"request_id": log_id})
    return ApiError(500, "The router failed; its log has the cause.")


def too_long(cause: str, param: str, overflow: str = _UNCOUNTED_OVERFLOW) -> ApiError:
    """Clients know an overflow by its words, so the message begins with some that they look for.

    Claude Code and LangChain look for "prompt is too long", and litellm for "model's maximum
    context limit" or "this model's maximum context length is".
    """
    return ApiError(400, f"{overflow} {cause}", param, TOO_LONG)


def checked_model(asked: str | None, served_names: Sequence[str]) -> str:
    """The name that a reply carries."""
    if asked is not None and asked not in served_names:
        served = " or ".join(map(repr, served_names))
        message = f"The model {asked!r:.200} is not served here; {served} is."
        raise ApiError(404, message, "model", "model_not_found")
    return asked or served_names[0]


def check_ids(token_ids: Collection[int], vocab_size: int, param: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            message = f"{param}: token id {token_id} is outside the model's 0 to {vocab_size - 1}."
            raise ApiError(400, message, param)
