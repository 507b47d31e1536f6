"""Why each token of a prompt that was not a hit had to be computed."""

from router.routing.policy import Route
from wire.metrics import MISS_REASONS
from wire.reports import PotentialHitTokens


def missed_tokens(
    route: Route,
    prompt_tokens: int,
    cached_tokens: int,
    potential_hits: PotentialHitTokens,
    previous_tokens: int = 0,
) -> dict[str, int]:
    """Each reason explains a prefix of the prompt. A token gets the first that reaches it.

    `previous_tokens` are those of its conversation's previous prompt, if it departs from that.
    """
    store_tokens = potential_hits.store_tokens
    if potential_hits.store_unanswered:
        store_tokens = max(store_tokens, route.seen_tokens)
    reaches = (
        ("evicted_while_queued", potential_hits.local_tokens),
        ("prefetch_late", store_tokens),
        ("other_worker", route.peer_tokens),
        ("no_window_or_state", potential_hits.unresumable_tokens),
        # Or a large decode pool would hide that the prefill pools are too small.
        ("evicted", route.dropped_tokens),
        ("other_worker", route.other_role_tokens),
        ("evicted", route.seen_tokens),
        ("prompt_changed", previous_tokens),
        ("never_seen", prompt_tokens),
    )
    missed = dict.fromkeys(MISS_REASONS, 0)
    explained_tokens = cached_tokens
    for reason, reach_tokens in reaches:
        tokens = max(min(reach_tokens, prompt_tokens) - explained_tokens, 0)
        missed[reason] += tokens
        explained_tokens += tokens
    return missed
