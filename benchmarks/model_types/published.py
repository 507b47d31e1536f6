"""Whether a published checkpoint equals transformers through the whole cluster, cold and cached.

python -m benchmarks.model_types.published [--model NAME] [FLAG ...]

Further flags go to `kvrelay serve`.
"""

import argparse
import sys
from typing import Any

import httpx
import torch
from transformers import AutoTokenizer

from benchmarks.harness.client import flush
from benchmarks.harness.servers import running_kvrelay
from benchmarks.model_types.trial import MOST_LOGPROB_ERROR, reference_of
from engine.model_loader.download import find_model

_NEW_TOKENS = 32
_OPENINGS = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years. ",
    "def fibonacci(n):\n    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)\n\n",
    "In 1969, two astronauts walked on the Moon while a third waited in orbit above them. ",
)
# By the tier that a repeated request should hit: those to empty before it.
_FLUSHES = {"device": (), "host": ("device",), "store": ("device", "host")}


def _complete(client: httpx.Client, model: str, prompt: list[int]) -> tuple[Any, Any]:
    body = {"model": model, "prompt": prompt, "max_tokens": _NEW_TOKENS, "temperature": 0}
    body |= {"logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    reply = client.post("/v1/completions", json=body).raise_for_status().json()
    [choice] = reply["choices"]
    return (choice["token_ids"], choice["logprobs"]["token_logprobs"]), reply["kvrelay"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    args, flags = parser.parse_known_args()
    folder = find_model(args.model, with_weights=True)
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), reference_of(folder)
    flags = ["--model", args.model, "--dtype", "float32", "--disaggregation", "always", *flags]
    flags += ["--prefetch-policy", "wait-complete"]
    print("| Prompt tokens | Handed off | Same tokens | Logprob error | Same bits from |")
    print("|---|---|---|---|---|")
    passed = True
    with running_kvrelay(*flags) as server:
        for repeats, opening in zip((2, 9, 30), _OPENINGS, strict=True):
            prompt = tokenizer.encode(opening * repeats)
            cold, report = _complete(server.client, args.model, prompt)
            token_ids, logprobs = cold
            logits = reference(input_ids=torch.tensor([prompt + token_ids[:-1]])).logits
            best = logits[0, len(prompt) - 1 :].log_softmax(1).max(1)
            is_same = best.indices.tolist() == token_ids
            error = (best.values - torch.tensor(logprobs)).abs().max().item()
            exact_tiers = []
            for tier, emptied in _FLUSHES.items():
                for each in emptied:
                    flush(server.client, each)
                again, hit = _complete(server.client, args.model, prompt)
                if again == cold and hit["cached_tokens"].get(tier):
                    exact_tiers.append(tier)
            moved = report["transferred_tokens"]
            print(
                f"| {len(prompt)} | {moved} | {is_same} | {error:.0e} | {', '.join(exact_tiers)} |"
            )
            passed &= is_same and error <= MOST_LOGPROB_ERROR and moved > 0
            passed &= exact_tiers == list(_FLUSHES)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
