"""Finds how many tokens a trace's ids stand for, from their number in each row."""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from bench.traces.trace import MAX_INPUT_TOKENS, TraceRow
from wire.keys import pages_for

_USUAL_BLOCK_TOKENS = [1 << power for power in range(14)]
_SAMPLE_ROWS = 1000


class BlockRule(NamedTuple):
    tokens: int
    names_partial: bool = True  # or a prompt's last block has an id only if it is whole

    def ids(self, row: TraceRow) -> int:
        if self.names_partial:
            return pages_for(row.input_tokens, self.tokens)
        return row.input_tokens // self.tokens


def find_block_rule(rows: Mapping[int, TraceRow], published: int, stated: int | None) -> BlockRule:
    """`rows` are by line. A ValueError's text follows the file's name."""
    fitting = {partial: _fitting_sizes(rows, partial) for partial in (True, False)}

    def rules(sizes: list[int]) -> list[BlockRule]:
        return [
            BlockRule(n, partial) for n in sizes for partial in fitting if n in fitting[partial]
        ]

    if not stated and published in fitting[True]:
        return BlockRule(published)
    if stated:
        found = rules([stated])
    else:
        found = rules(_USUAL_BLOCK_TOKENS) or rules([*fitting[True][:2], *fitting[False][:2]])
    if len({rule.tokens for rule in found}) > 1:
        raise ValueError(
            f": its hash_ids fit blocks of {found[0].tokens} tokens as well as of "
            f"{found[-1].tokens}; pass --trace-block-size"
        )
    if found:
        return found[0]

    # The line to blame is the first that breaks the rule which most keep.
    sample = list(islice(rows.values(), _SAMPLE_ROWS))
    sizes = [stated] if stated else [published, *_USUAL_BLOCK_TOKENS]
    rule = max(
        (BlockRule(n, partial) for n in sizes for partial in fitting),
        key=lambda rule: sum(len(row.hash_ids) == rule.ids(row) for row in sample),
    )
    line, row = next((n, row) for n, row in rows.items() if len(row.hash_ids) != rule.ids(row))
    raise ValueError(
        f", line {line}: hash_ids has {len(row.hash_ids)} ids, but an input_length of "
        f"{row.input_tokens} needs {rule.ids(row)}, one for each block of {rule.tokens} tokens"
    )


def name_partial_blocks(rows: list[TraceRow], block_tokens: int) -> list[TraceRow]:
    """Each gets an id of its own."""
    unused = 1 + max(max(row.hash_ids, default=0) for row in rows)
    return [
        row._replace(hash_ids=[*row.hash_ids, own]) if row.input_tokens % block_tokens else row
        for own, row in enumerate(rows, start=unused)
    ]


def _fitting_sizes(rows: Mapping[int, TraceRow], names_partial: bool) -> range:
    least, most = 1, MAX_INPUT_TOKENS
    for row in rows.values():
        # With a partial block, all tokens but the last fill all blocks but the last.
        tokens, blocks = row.input_tokens - names_partial, len(row.hash_ids) - names_partial
        if blocks < 0:
            return range(0)
        least = max(least, tokens // (blocks + 1) + 1)
        most = min(most, tokens // blocks) if blocks else most
    return range(least, most + 1)
