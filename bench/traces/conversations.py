"""Groups a trace's rows into conversations."""

from itertools import accumulate

from bench.traces.trace import Trace, TraceRow


def conversations_of(trace: Trace) -> list[list[int]]:
    """The numbers of each one's rows, with the conversations in the order in which they begin."""
    if trace.block_tokens and not any(row.session_id for row in trace.rows):
        return _by_prefix(trace, trace.block_tokens)
    numbers: dict[tuple[str, str | int], list[int]] = {}
    for number, row in _in_turn_order(trace):
        numbers.setdefault((row.tenant, row.session_id or number), []).append(number)
    return list(numbers.values())


def _in_turn_order(trace: Trace) -> list[tuple[int, TraceRow]]:
    """Where coarse timestamps are equal, a later turn is told by its longer prompt."""
    return sorted(enumerate(trace.rows), key=lambda at: (at[1].timestamp_ms, at[1].input_tokens))


def _by_prefix(trace: Trace, block_tokens: int) -> list[list[int]]:
    """A prompt continues the conversation whose last prompt's whole blocks it repeats."""
    conversations: list[list[int]] = []
    # By the hash of a prompt's whole blocks. None once the conversation has gone on from there,
    # so that a system prompt, which is all that a short request has, joins no others.
    ends: dict[tuple[str, int], list[int] | None] = {}
    for number, row in _in_turn_order(trace):
        whole_ids = row.hash_ids[: row.input_tokens // block_tokens]
        hashes = accumulate(whole_ids, lambda before, hash_id: hash((before, hash_id)))
        prefixes = [(row.tenant, prefix) for prefix in hashes]
        for prefix in reversed(prefixes):
            if (turns := ends.get(prefix)) and row.has_room_for(trace.rows[turns[-1]]):
                turns.append(number)
                ends[prefix] = None
                ends[prefixes[-1]] = ends.get(prefixes[-1]) or turns
                break
        else:
            conversations.append([number])
            if prefixes:
                ends.setdefault(prefixes[-1], conversations[-1])
    return conversations
