"""Shares a host's memory among its workers' pools."""

from kvstore.layout import PageLayout
from wire.errors import StartupError
from wire.settings import Role, Settings

# Python, torch and a step's activations.
WORKER_OVERHEAD_BYTES = 512 << 20
# Of the memory that weights and stated pools leave, default pools take this share.
DEFAULT_POOL_SHARE = 0.5


def pool_pages(
    settings: Settings, layout: PageLayout, weight_bytes: int, free_bytes: int
) -> dict[Role, int]:
    """The pool of each worker, by role. Pages take memory only once they are used."""
    workers: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
    stated_tokens = {
        "prefill": settings.prefill_cache_tokens,
        "decode": settings.decode_cache_tokens,
    }
    pages: dict[Role, int] = {}
    for role, count in workers.items():
        if count and (tokens := stated_tokens[role]) is not None:
            if tokens < layout.page_size:
                raise StartupError(
                    f"--{role}-cache-tokens {tokens} is less than one page of {layout.page_size}"
                )
            pages[role] = tokens // layout.page_size

    model_bytes = sum(workers.values()) * (weight_bytes + WORKER_OVERHEAD_BYTES)
    stated_bytes = sum(workers[role] * pages[role] for role in pages) * layout.page_bytes
    spare_pages = (free_bytes - model_bytes - stated_bytes) // layout.page_bytes
    unsized = [role for role, count in workers.items() if count and role not in pages]
    for role in unsized:
        pages[role] = int(spare_pages * DEFAULT_POOL_SHARE / sum(workers[r] for r in unsized))
    if spare_pages < 0 or min(pages.values()) < 1:
        raise StartupError(
            f"{_gib(free_bytes)} of memory is free, but {sum(workers.values())} workers need "
            f"{_gib(model_bytes)} for the model and {_gib(stated_bytes)} for the pools asked for; "
            "use fewer workers, a smaller model, or lower --prefill-cache-tokens and "
            "--decode-cache-tokens"
        )
    return pages


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
