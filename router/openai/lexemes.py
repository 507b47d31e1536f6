"""Counts the optional and repeated parts of a grammar's lexemes, each one regex to llguidance."""

from collections import Counter, defaultdict
from collections.abc import Mapping

# Parts cost more when they nest, and only the names in a grammar can nest them deeply.
MAX_LEXEME_PARTS = 500


def written_out(own_parts: Mapping[str, int], uses: Mapping[str, Counter[str]]) -> dict[str, int]:
    """Each definition's parts with those of the ones that it uses, unless it leads to recursion.

    The counts saturate just above the limit.
    """
    users = defaultdict(list)
    for name in own_parts:
        for other in uses[name]:
            users[other].append(name)
    unknown = {name: sum(other in own_parts for other in uses[name]) for name in own_parts}
    ready = [name for name, count in unknown.items() if not count]
    parts: dict[str, int] = {}
    for name in ready:  # it grows
        used = sum(times * parts.get(other, 0) for other, times in uses[name].items())
        parts[name] = min(own_parts[name] + used, MAX_LEXEME_PARTS + 1)
        for user in users[name]:
            unknown[user] -= 1
            if not unknown[user]:
                ready.append(user)
    return parts
