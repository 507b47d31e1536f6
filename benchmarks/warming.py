"""What a turn computes after a pause, with and without --warm-next-turn.

python -m benchmarks.warming --chat-template PATH/qwen3.jinja

A scripted agent reasons and calls a tool several times, and the model then answers. After a pause
the user writes again, and that turn is measured: a template like Qwen3's rewrites the whole task.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.servers import DEFAULT_MODEL, running_kvrelay
from wire.metrics import WARMED_TOKENS

_WORDS = ["page", "cache", "token", "model", "route", "batch", "queue", "layer"]
_TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file"}}]

Message = dict[str, Any]


class MeasuredTurn(NamedTuple):
    prompt_tokens: int
    new_tokens: int  # from the user's new text on
    computed_tokens: int
    first_token_s: float


def task_steps(rng: random.Random, steps: int) -> Iterator[Message]:
    def text(words: int) -> str:
        return " ".join(rng.choices(_WORDS, k=words))

    for _ in range(steps):
        function = {"name": "read", "arguments": json.dumps({"path": text(1)})}
        call = {"id": f"call_{rng.getrandbits(32)}", "type": "function", "function": function}
        yield {"role": "assistant", "reasoning": text(40), "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": call["id"], "content": text(200)}


def measure(client: httpx.Client, tasks: int, steps: int, pause_s: float) -> Iterator[MeasuredTurn]:
    rng = random.Random(0)
    messages: list[Message] = [{"role": "user", "content": "Read the files."}]

    def post(path: str, history: list[Message], **fields: Any) -> Any:
        body = {"messages": history, "tools": _TOOLS, "temperature": 0} | fields
        return client.post(path, json=body).raise_for_status().json()

    for _ in range(tasks):
        messages += task_steps(rng, steps)
        reply = post("/v1/chat/completions", messages, max_tokens=64, tool_choice="none")
        messages.append(reply["choices"][0]["message"])
        time.sleep(pause_s)
        other = post("/tokenize", [*messages, {"role": "user", "content": "7"}])["tokens"]
        messages.append({"role": "user", "content": "Now read the other files."})
        own = post("/tokenize", messages)["tokens"]
        known_tokens = next(at for at, token_id in enumerate(own) if token_id != other[at])
        began_s = time.monotonic()
        reply = post("/v1/chat/completions", messages, max_tokens=1)
        computed_tokens = sum(reply["kvrelay"]["missed_tokens"].values())
        yield MeasuredTurn(
            len(own), len(own) - known_tokens, computed_tokens, time.monotonic() - began_s
        )


def warmed_tokens(client: httpx.Client) -> str:
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == WARMED_TOKENS)
    return ", ".join(f"{sample.value:,.0f} {sample.labels['outcome']}" for sample in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chat-template", help="by default, the model's")
    parser.add_argument("--tasks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="tool calls in each task")
    parser.add_argument("--pause", type=float, default=20, help="seconds before the user writes")
    args, serve_flags = parser.parse_known_args()
    serve_flags += ["--model", args.model]
    serve_flags += ["--chat-template", args.chat_template] if args.chat_template else []
    print("| Flag | Prompt tokens | New | Computed | Median TTFT | Warmed tokens |")
    print("|---|---|---|---|---|---|")
    for flag in ("--warm-next-turn", "--no-warm-next-turn"):
        with running_kvrelay(*serve_flags, flag) as server:
            turns = list(measure(server.client, args.tasks, args.steps, args.pause))
            *counts, times_s = zip(*turns, strict=True)
            cells = [" / ".join(f"{tokens:,}" for tokens in column) for column in counts]
            cells += [f"{statistics.median(times_s):.2f} s", warmed_tokens(server.client)]
            print(f"| `{flag}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
