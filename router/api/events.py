"""What every API's serializer writes alike."""

import secrets

from router.api.json_body import Json, to_json


def data_event(data: str) -> str:
    return f"data: {data}\n\n"


def typed_event(event: Json) -> str:
    """A server-sent event that is named after its `type`."""
    return f"event: {event['type']}\ndata: {to_json(event)}\n\n"


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
