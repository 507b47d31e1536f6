"""The fields that Anthropic's clients read in the replies of /v1/models."""

from collections.abc import Sequence
from datetime import UTC, datetime

from router.api.json_body import Json


def model_fields(name: str, created_s: int) -> Json:
    created_at = datetime.fromtimestamp(created_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}


def page_fields(names: Sequence[str]) -> Json:
    """There is only ever one page."""
    return {"has_more": False, "first_id": names[0], "last_id": names[-1]}
