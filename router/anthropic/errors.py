"""Anthropic's body for an error."""

from router.api.errors import ApiError
from router.api.json_body import Json

# A 503 is no `overloaded_error`, after which Claude Code may give up in seconds.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":
        # Anthropic's begins "prompt is too long", and its clients have no code to go by.
        message = message.removeprefix("The ")
    elif error.param and not message.startswith(error.param):
        message = f"{error.param}: {message}"
    other = "invalid_request_error" if error.status < 500 else "api_error"
    return {"type": "error", "error": {"type": _TYPES.get(error.status, other), "message": message}}
