"""Schedulers with small pools, and requests for them."""

from decode.scheduler import DecodeScheduler
from engine.scheduler import Request
from kvstore.full_attention import FullAttention
from kvstore.tree import RadixTree
from prefill.scheduler import PrefillScheduler
from wire.keys import page_keys

PAGE = 4


def prefill_scheduler(pages, chunk_tokens=8):
    return PrefillScheduler(RadixTree([FullAttention(pages)]), PAGE, chunk_tokens, 100)


def decode_scheduler(pages, chunk_tokens=64, max_running_requests=100):
    tree = RadixTree([FullAttention(pages)])
    return DecodeScheduler(tree, PAGE, chunk_tokens, max_running_requests)


def add(scheduler, name, prompt, max_tokens=1):
    request = Request(name, len(prompt), max_tokens, page_keys(b"", prompt, PAGE))
    scheduler.add(request)
    return request


def step(scheduler):
    """Plans and records one step, and returns it as (id, start, end) triples."""
    spans = scheduler.plan()
    for span in spans:
        scheduler.record(span)
        span.request.output_tokens += span.samples
    scheduler.tree.check()
    return [(span.request.id, span.start_token, span.end_token) for span in spans]
