"""Loads `Settings` from flags, KVRELAY_* variables and a YAML file, in that order of precedence."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
import yaml

from wire.errors import StartupError
from wire.settings import Settings

FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
MAX_CONFIG_BYTES = 1 << 20


class _Given(NamedTuple):
    text: str
    source: str  # as an error should name it


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "KVRELAY_" + name.upper()


def load_settings(
    flags: Mapping[str, str | None], environ: Mapping[str, str], config: Path | None
) -> Settings:
    given = _read_config(config) if config else {}
    for name in FIELDS:
        if (text := flags.get(name)) is not None:
            given[name] = _Given(text, flag_of(name))
        elif text := environ.get(variable_of(name)):
            given[name] = _Given(text, variable_of(name))
    if "model" not in given:
        raise StartupError("no model: pass --model, set KVRELAY_MODEL, or put it in --config")
    return Settings(**{name: _parse(name, value) for name, value in given.items()})


def _parse(name: str, given: _Given) -> Any:
    field = FIELDS[name]
    bounded: Any = Annotated[field.type, pydantic.Field(**field.metadata["bounds"])]
    try:
        value = pydantic.TypeAdapter(bounded).validate_python(given.text)
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Input ")
        raise StartupError(f"{given.source} is {given.text!r}, but {cause}") from None
    # pydantic reads 8.000 as 8, which its writer may have meant as 8000.
    if isinstance(value, int) and "." in given.text:
        raise StartupError(f"{given.source} is {given.text!r}, but should be digits alone")
    return value


def _read_config(file: Path) -> dict[str, _Given]:
    """Values stay text until their setting's type parses them, so a name like 1.10 survives."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise StartupError(f"{file} is over {MAX_CONFIG_BYTES} bytes, too large for a config")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).replace('in "<byte string>",', "at")
        raise StartupError(f"{file} is not valid YAML: {cause}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(
            f"{file} must hold one `key: value` a line, with a space after the colon"
        )

    given = {}
    seen: set[str] = set()
    for key, value in root.value:
        place = f"{file}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise StartupError(f"{place}: a key must be a setting's name")
        name = key.value.strip().lower().removeprefix("--").replace("-", "_")
        if name not in FIELDS:
            guesses = difflib.get_close_matches(name, FIELDS, n=1)
            hint = "".join(f"; did you mean {flag_of(guess)[2:]}?" for guess in guesses)
            raise StartupError(f"{place}: unknown key {key.value!r}{hint}")
        if name in seen:
            raise StartupError(f"{place}: {key.value} is set twice")
        seen.add(name)
        if not isinstance(value, yaml.ScalarNode):
            raise StartupError(f"{place}: {key.value} takes a single value")
        if value.tag != "tag:yaml.org,2002:null":
            given[name] = _Given(value.value.strip(), f"{place}: {key.value}")
    return given
