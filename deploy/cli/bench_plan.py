"""Checks the flags of `kvrelay bench`, and turns them into runs. It sends nothing."""

import json
import math
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yarl

from bench.load.client import Target
from bench.load.driver import MAX_REQUESTS, Arrivals, Pace
from bench.load.prompts import Writer
from bench.load.result import Targets
from bench.load.workloads import SHAPES, BenchShape, BenchTraffic, from_simulator, replayed, shaped
from bench.report.comparison import Values
from bench.sim.workloads import WORKLOADS
from bench.traces.schedule import TracePace
from bench.traces.trace import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS
from deploy.cli.bench_flags import WORKLOAD_NAMES, BenchFlags
from deploy.cli.sweep import MAX_LOAD, MAX_RUNS, split_values
from deploy.cli.trace_flags import MAX_CLIENTS, TRACE_ONLY, choose_trace
from deploy.config.loader import RawSetting, flag_of, parse
from wire.errors import StartupError
from wire.parsing.spelling import fold_choice, read_secret

DEFAULT_CONCURRENCY = 4
MAX_CONCURRENCY = 50_000  # each has a port
_MAX_S = 7 * 86_400
_TIME: tuple[Any, float, float] = (float, 1e-6, _MAX_S)
_NUMBERS: dict[str, tuple[Any, float, float]] = {
    "concurrency": (int, 1, MAX_CONCURRENCY),
    "clients": (int, 1, MAX_CLIENTS),
    "rate": (float, 0.001, 100_000),
    "load": (float, 0.001, MAX_LOAD),
    "requests": (int, 1, MAX_REQUESTS),
    "conversations": (int, 1, MAX_REQUESTS),
    "turns": (int, 1, 10_000),
    "input_tokens": (int, 1, MAX_INPUT_TOKENS),
    "output_tokens": (int, 1, MAX_OUTPUT_TOKENS),
    "prefixes": (int, 1, MAX_REQUESTS),
    "prefix_tokens": (int, 0, MAX_INPUT_TOKENS),
    "max_model_len": (int, 2, 2**31),
    "warmup": (int, 0, MAX_REQUESTS),
    "seed": (int, 0, 2**63),
    "think_time": (float, 0, _MAX_S),
    **dict.fromkeys(("duration", "timeout", "ttft_target", "itl_target"), _TIME),
}
_PACES = ("concurrency", "rate", "load", "clients")
_NO_TOOL_CALLS = (
    "the trace's tool calls are not replayed: every answer ends at its length, so the server "
    "cannot tell from finish_reason which conversations will return soon"
)


class PlannedRun(NamedTuple):
    settings: Values
    traffic: Callable[[], BenchTraffic]
    pace: Pace
    writer: Writer


class BenchPlan(NamedTuple):
    name: str  # of the traffic
    target: Target
    targets: Targets
    warmup_requests: int
    runs: list[PlannedRun]
    warnings: tuple[str, ...]


class _TrafficSource(NamedTuple):
    name: str
    traffic: Callable[[dict[str, Any]], BenchTraffic]  # given the one of _PACES that a run has
    settings: Values
    has_times: bool
    warnings: tuple[str, ...] = ()


def make_plan(flags: BenchFlags) -> BenchPlan:
    numbers = {
        name: _number(name, RawSetting(text, flag_of(name)))
        for name in _NUMBERS
        if name not in _PACES and (text := getattr(flags, name)) is not None
    }
    seed = numbers.setdefault("seed", secrets.randbelow(10**9))
    target = _target(flags, numbers["timeout"])
    writer = _writer(flags)
    source = _source(flags, numbers)
    arrivals: Arrivals = parse(RawSetting(flags.arrivals or "poisson", "--arrivals"), Arrivals)
    common: Values = {
        **source.settings,
        "arrivals": arrivals if flags.rate else None,
        **{name: numbers.get(name) for name in ("requests", "duration", "warmup", "timeout")},
        "endpoint": "chat" if writer.chat else "completions",
        "token_ids": flags.token_ids,
        "extra": json.dumps(target.extra) if target.extra else None,
        **{name: numbers.get(name) for name in ("ttft_target", "itl_target", "seed")},
    }
    limits = numbers.get("requests", MAX_REQUESTS), numbers.get("duration", math.inf)

    def planned(index: int, paced: dict[str, Any]) -> PlannedRun:
        return PlannedRun(
            paced | common,
            lambda: source.traffic(paced),
            Pace(paced.get("concurrency"), paced.get("rate"), arrivals, *limits),
            writer._replace(seed=f"{seed}/{index}"),  # or a run would hit the last one's prompts
        )

    runs = [planned(index, paced) for index, paced in enumerate(_paces(flags, source))]
    targets = Targets(numbers.get("ttft_target"), numbers.get("itl_target"))
    return BenchPlan(source.name, target, targets, numbers["warmup"], runs, source.warnings)


def _number(name: str, raw: RawSetting) -> Any:
    kind, least, most = _NUMBERS[name]
    return parse(raw, kind, ge=least, le=most)


def _paces(flags: BenchFlags, source: _TrafficSource) -> list[dict[str, Any]]:
    paces = [name for name in _PACES if getattr(flags, name)]
    if len(paces) > 1:
        raise StartupError(f"{' and '.join(map(flag_of, paces))} each set the pace; pass one")
    if not flags.rate:
        _refuse(flags, ["arrivals"], "needs --rate")
    if not source.has_times:
        _refuse(flags, ["load"], f"does not apply to {source.name}; pass --concurrency or --rate")
    if not paces:
        return [{"load": 1.0} if source.has_times else {"concurrency": DEFAULT_CONCURRENCY}]
    [name] = paces
    parts = [
        part
        for text in getattr(flags, name)
        for part in split_values(name, RawSetting(text, flag_of(name)))
    ]
    if len(parts) > MAX_RUNS:
        raise StartupError(f"{flag_of(name)} has {len(parts):,} values, and the most is {MAX_RUNS}")
    return [{name: _number(name, part)} for part in parts]


def _source(flags: BenchFlags, numbers: dict[str, Any]) -> _TrafficSource:
    if flags.trace is not None:
        return _trace_source(flags.trace, flags, numbers)
    _refuse(flags, ["max_model_len", *TRACE_ONLY], "needs --trace")
    workload = "random" if flags.workload is None else fold_choice(flags.workload)
    name = f"the {workload} workload"
    settings: Values = {"workload": workload}
    if workload in SHAPES:
        shape = _shape(SHAPES[workload], numbers, rotates=not flags.rate)
        return _TrafficSource(
            name, lambda _: shaped(shape), settings | _used(shape), has_times=False
        )
    if workload not in WORKLOADS:
        names = ", ".join(WORKLOAD_NAMES)
        raise StartupError(f"--workload is {workload!r}, but should be one of {names}")
    _refuse(flags, list(BenchShape._fields), f"does not apply to {name}, which is the simulator's")
    return _TrafficSource(
        name,
        lambda paced: from_simulator(WORKLOADS[workload], paced.get("load", 1), numbers["seed"]),
        settings,
        has_times=True,
    )


def _trace_source(file: Path, flags: BenchFlags, numbers: dict[str, Any]) -> _TrafficSource:
    sizes = [name for name in BenchShape._fields if name != "think_time"]
    _refuse(flags, ["workload", *sizes], "does not apply to a trace")
    name, whole, settings = choose_trace(file, vars(flags))
    most_tokens, think_time = numbers.get("max_model_len", math.inf), numbers.get("think_time")
    kept = [row for row in whole.rows if row.input_tokens + row.output_tokens <= most_tokens]
    if not kept:
        raise StartupError(f"no request of {file} fits --max-model-len {most_tokens}")
    if len(kept) < len(whole.rows):
        name += f", less {len(whole.rows) - len(kept):,} longer requests"
    settings |= {"closed_loop": flags.closed_loop or None, "think_time": think_time}
    settings |= {"max_model_len": numbers.get("max_model_len")}

    def traffic(paced: dict[str, Any]) -> BenchTraffic:
        pace = TracePace(paced.get("load", 1), flags.closed_loop, think_time, paced.get("clients"))
        return replayed(whole._replace(rows=kept), pace)

    calls_tools = any(row.finish_reason == "tool_calls" for row in kept)
    warnings = (_NO_TOOL_CALLS,) if calls_tools else ()
    return _TrafficSource(name, traffic, settings, has_times=True, warnings=warnings)


def _shape(preset: BenchShape, numbers: dict[str, Any], *, rotates: bool) -> BenchShape:
    shape = preset._replace(
        **{name: numbers[name] for name in BenchShape._fields if name in numbers}
    )
    if "conversations" not in numbers and "requests" in numbers:
        shape = shape._replace(conversations=math.ceil(numbers["requests"] / shape.turns))
    # A rotation of endless conversations would never come to a second turn.
    elif (
        "conversations" not in numbers
        and "duration" in numbers
        and not (rotates and shape.turns > 1)
    ):
        shape = shape._replace(conversations=None)
    if "prefixes" in numbers and not shape.prefix_tokens:
        raise StartupError("--prefixes needs --prefix-tokens")
    if "think_time" in numbers and shape.turns == 1:
        raise StartupError("--think-time needs --turns above 1")
    if (requests := (shape.conversations or 0) * shape.turns) > MAX_REQUESTS:
        raise StartupError(f"that is {requests:,} requests, and the most is {MAX_REQUESTS:,}")
    turn_tokens = shape.input_tokens + shape.output_tokens
    tokens = shape.prefix_tokens + shape.turns * turn_tokens - shape.output_tokens
    if tokens > MAX_INPUT_TOKENS:
        raise StartupError(f"a prompt would have {tokens:,} tokens, over {MAX_INPUT_TOKENS:,}")
    return shape


def _used(shape: BenchShape) -> Values:
    """Leaves out the values that `_shape` would refuse, so the flags shown can be passed again."""
    return shape._asdict() | {
        "prefixes": shape.prefixes if shape.prefix_tokens else None,
        "think_time": shape.think_time if shape.turns > 1 else None,
    }


def _writer(flags: BenchFlags) -> Writer:
    is_text = flags.token_ids is None
    raw = RawSetting(flags.endpoint or ("chat" if is_text else "completions"), "--endpoint")
    chat = parse(raw, Literal["chat", "completions"]) == "chat"
    if flags.token_ids is None:
        return Writer("", chat, None)
    if chat:
        raise StartupError("a chat cannot hold --token-ids; pass --endpoint completions")
    ends = re.fullmatch(r"([0-9]{1,9})-+([0-9]{1,9})", fold_choice(flags.token_ids))
    if not ends or int(ends[1]) >= int(ends[2]):
        raise StartupError(
            f"--token-ids is {flags.token_ids!r}, but should be a range like 1000-30000"
        )
    return Writer("", chat, range(int(ends[1]), int(ends[2]) + 1))


def _target(flags: BenchFlags, timeout_s: float) -> Target:
    # The variable may be the server's own list.
    key = None if flags.api_key is None else read_secret(flags.api_key.split(",")[0], "--api-key")
    try:
        extra = json.loads((flags.extra or "{}").strip())
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 1]
        raise StartupError(
            f"--extra should be a JSON object, but has {found!a} at column {error.colno} "
            f"({error.msg.removesuffix(' at')})"
        ) from None
    except (ValueError, RecursionError):
        extra = None
    if not isinstance(extra, dict):
        raise StartupError("""--extra should be a JSON object, like '{"temperature": 1}'""")
    if own := extra.keys() & {"model", "prompt", "messages", "stream", "n"}:
        raise StartupError(f"--extra cannot set {min(own)}, which the measurement depends on")
    return Target(_base_url(flags.url), flags.model, key, timeout_s, extra)


def _base_url(text: str) -> str:
    """No error repeats it, since it may hold a password."""
    try:
        url = yarl.URL(text.strip() if "://" in text else f"http://{text.strip()}")
        (url.raw_host or "").encode("idna")  # as the resolver will
    except ValueError:
        url = yarl.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise StartupError("--url should be like http://127.0.0.1:8000 or https://host/v1")
    if url.user or url.password or url.query_string or url.fragment:
        raise StartupError("--url cannot hold a user, a password or a query; pass --api-key")
    path = re.sub(r"(/chat)?/completions$", "", url.raw_path.rstrip("/"))
    return f"{url.origin()}{path}{'' if re.search('/v[0-9]', path) else '/v1'}"


def _refuse(flags: BenchFlags, names: list[str], cause: str) -> None:
    for name in names:
        if getattr(flags, name) not in (None, False, []):
            raise StartupError(f"{flag_of(name)} {cause}")
