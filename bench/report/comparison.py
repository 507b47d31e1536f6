"""Runs side by side: what the table, the page and the JSON all say."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

INTERVALS = 60  # of a run's timeline

Values = dict[str, int | float | str | None]  # by the name of the flag


class Outcome(Protocol):
    """A dataclass of a run's figures."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def duration_s(self) -> float: ...

    @property
    def timeline(self) -> Sequence[Any]:
        """Named tuples, each with an `end_s`."""


R = TypeVar("R", bound=Outcome)
Rows = dict[str, Callable[[R], str]]  # by its name, how a row's cell is made from a run's figures


class Run(NamedTuple, Generic[R]):
    settings: Values
    result: R


@dataclass(frozen=True)
class Comparison(Generic[R]):
    heading: str
    runs: list[Run[R]]
    figures: list[Rows[R]]
    facts: dict[str, Any]  # what the JSON says of all runs

    def labels(self) -> list[list[str]]:
        """For each run, the flags in which the runs differ."""
        varied = self._varied()
        return [_flags({name: run.settings[name] for name in varied}) for run in self.runs]

    def common_flags(self) -> list[str]:
        varied, settings = self._varied(), self.runs[0].settings
        return _flags({name: value for name, value in settings.items() if name not in varied})

    def sections(self) -> list[dict[str, list[str]]]:
        """Of a table: each row's name, and its cell for each run."""
        settings = {
            _flag(name): [_text(run.settings[name]) for run in self.runs] for name in self._varied()
        }
        figures = [
            {name: [cell(run.result) for run in self.runs] for name, cell in rows.items()}
            for rows in self.figures
        ]
        return [settings, *figures] if settings else figures

    def to_json(self) -> dict[str, Any]:
        """The first run's figures are at the top too, so the keys are the same for any number."""
        runs = [{"settings": run.settings, **dataclasses.asdict(run.result)} for run in self.runs]
        timelines = [[part._asdict() for part in run.pop("timeline")] for run in runs]
        return {
            **self.facts,
            **runs[0],
            "runs": [{**run, "timeline": part} for run, part in zip(runs, timelines, strict=True)],
        }

    def _varied(self) -> list[str]:
        names = self.runs[0].settings
        return [name for name in names if len({run.settings[name] for run in self.runs}) > 1]


def seconds(time_s: float) -> str:
    return f"{time_s:,.{0 if time_s >= 100 else 1 if time_s >= 10 else 3}f} s"


def _flags(settings: Values) -> list[str]:
    return [
        _flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{_flag(name)} {shlex.quote(_text(value))}"
        for name, value in settings.items()
        if value is not None
    ]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _text(value: int | float | str | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.15g}" if isinstance(value, float) else "-" if value is None else str(value)
