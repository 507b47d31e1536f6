"""`kvrelay serve` on a real GPU, with Ray. tests/gpu has the parts, and needs no Ray."""

import pytest
import torch

from tests.cluster.answers import SETTINGS, check_answers
from tests.cluster.process import Serve, states
from tests.models import random_prompt, save_tiny_model
from tests.observing import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU"),
]
# Small pools, so that other tests can share the card.
FLAGS = ["--device=cuda", "--gpu-memory-utilization=1", "--max-running-requests=16"]
PAIR = ["--prefill=1", "--decode=1", "--disaggregation=always"]
# Published models' heads, and enough width for the products to change tiles with the batch.
WIDE = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 128}
WIDE |= {"max_position_embeddings": 16384, "initializer_range": 0.02}


def test_handed_off_answers_equal_transformers(tiny_model, threads):
    folder = tiny_model("llama3")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--dtype=float32", "--prefill-cache-tokens=4096", "--store=none"]
    with Serve("--model", folder, *FLAGS, *PAIR, *flags) as serve:
        api = serve.ready(folder)
        check_answers(api, threads)
        assert api.metric("worker_fallback") == 0, serve.log


@pytest.mark.parametrize(
    ("family", "workers"),
    [("llama3", []), ("llama3", PAIR), ("gpt-oss", PAIR), ("qwen3-next", PAIR)],
    ids=["one worker", "llama", "gpt-oss", "qwen3-next"],
)
def test_no_hit_batch_or_hand_off_changes_a_logprob(tmp_path, threads, family, workers):
    folder = save_tiny_model(tmp_path, family, **WIDE)
    flags = ["--dtype=bfloat16", "--decode-cache-tokens=65536", "--prefill-cache-tokens=65536"]
    flags += ["--write-policy=write-through", "--prefetch-policy=wait-complete"]
    with Serve("--model", folder, *FLAGS, *workers, *flags) as serve:
        api = serve.ready(folder)
        assert len(states(api)) == (2 if workers else 1) or torch.cuda.device_count() > 1
        options = {"temperature": 1, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.1}
        replies = [api.complete(random_prompt(0, 9000), 40, **options)]

        def next_prompt(new_tokens):
            return replies[-1].prompt + replies[-1].token_ids + random_prompt(1, new_tokens)

        for flushed, tier in [((), "device"), (("device",), "host"), (("device", "host"), "store")]:
            wait_until(lambda: not api.metric("kv_pages", state="held"))
            if flushed:
                api.flush(*flushed)
            replies.append(api.complete(next_prompt(100), 40, **options))
            assert tier in replies[-1].hits
        forks = [next_prompt(tokens) for tokens in (1, 2, 30, 63, 65, 200, 600, 1500)]
        replies += api.together(threads, forks, 40, **options)

        for salt, reply in enumerate(replies):
            alone = api.complete(reply.prompt, 40, cache_salt=str(salt), **options)
            assert (alone.cached_tokens, reply.kvrelay["recoveries"]) == (0, 0)
            assert (alone.token_ids, alone.logprobs) == (reply.token_ids, reply.logprobs)
        assert api.metric("worker_fallback") == 0, serve.log
