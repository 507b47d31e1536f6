"""What a model's generation_config.json gives the fields that a request leaves out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from router.api.errors import ApiError
from router.api.fields import JsonObject, ObjectT, validated
from router.api.json_body import Json
from wire.errors import StartupError
from wire.generation import GENERATION_CONFIG, read_json

# The bounds on a default are those on a request's own value.
Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


class _Defaults(JsonObject):
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None


def validated_with_defaults(
    schema: type[ObjectT], body: Json, defaults: Mapping[str, Any]
) -> ObjectT:
    left_out = {name: value for name, value in defaults.items() if body.get(name) is None}
    return validated(schema, body | left_out)


def sampling_defaults(folder: Path) -> dict[str, Any]:
    stated = read_json(path := folder / GENERATION_CONFIG)
    defaults = {
        name: stated[name] for name in _Defaults.model_fields if stated.get(name) is not None
    }
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        validated(_Defaults, defaults)
    except ApiError as error:
        raise StartupError(f"{path} has an unusable {error}") from None
    return defaults
