"""The limits on a request's fields that every API shares."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

MAX_TOOLS = 512
MAX_MESSAGES = 16_384
MAX_CONTENT_PARTS = 16_384  # in all messages together
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
# Or the model's context, if that is more. Clients count a text to learn how much of it to cut.
MAX_COUNTED_TOKENS = 1 << 18


def _of_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    kind = schema.get("type") or "object"
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise ValueError("The schema's type should be 'object'")
    return schema


def check_distinct(tool_names: Iterable[str]) -> None:
    """For a validator, since it raises ValueError."""
    for name, count in Counter(tool_names).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name!r}")


# Each format writes a name without escapes. OpenAI allows no dot and 64 characters; MCP does.
CallableName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
ArgumentsSchema = Annotated[dict[str, Any], AfterValidator(_of_an_object)]
StopString = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
CacheSalt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
