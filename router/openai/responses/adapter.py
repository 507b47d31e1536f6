"""/v1/responses as an `ApiAdapter`."""

from router.api.adapter import ApiAdapter

RESPONSES_ADAPTERS: dict[str, ApiAdapter] = {}
