"""One forward pass's tokens and pages, as lists for callers and as tensors for kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from wire.keys import pages_for
from wire.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Row:
    """Consecutive tokens of one request. The KV of all before `start_token` is in `pages`."""

    token_ids: Sequence[int]
    start_token: int
    pages: Sequence[int]
    # Set where the row reaches the request's last token, so that the next one is drawn.
    sampling: Sampling | None

    @property
    def end_token(self) -> int:
        return self.start_token + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows laid end to end. Every tensor is contiguous.

    On a GPU a row may be padding: one token whose slot is -1, with a context of 0.
    """

    token_ids: torch.Tensor  # [tokens] int64
    positions: torch.Tensor  # [tokens] int64
    slots: torch.Tensor  # [tokens] int64: page * page_size + offset, where a token's KV goes
    row_starts: torch.Tensor  # [rows + 1] int32: each row's first token in the batch
    context_tokens: torch.Tensor  # [rows] int32: each row's end_token
    page_tables: torch.Tensor  # [rows, most pages] int32, padded with any page
    # Known on the host, so that choosing kernels and grids never waits for a device.
    most_row_tokens: int
    single_token_rows: int

    @classmethod
    def of(cls, rows: Sequence[Row], page_size: int) -> "Batch":
        lengths = [len(row.token_ids) for row in rows]
        ends = [row.end_token for row in rows]
        tables = np.zeros((len(rows), pages_for(max(ends), page_size)), np.int32)
        for table, row in zip(tables, rows, strict=True):
            used_pages = pages_for(row.end_token, page_size)
            table[:used_pages] = row.pages[:used_pages]
        positions = np.concatenate([np.arange(row.start_token, row.end_token) for row in rows])
        pages = tables[np.repeat(np.arange(len(rows)), lengths), positions // page_size]
        return cls(
            token_ids=torch.tensor([token_id for row in rows for token_id in row.token_ids]),
            positions=torch.from_numpy(positions),
            slots=torch.from_numpy(pages.astype(np.int64) * page_size + positions % page_size),
            row_starts=torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
            context_tokens=torch.tensor(ends, dtype=torch.int32),
            page_tables=torch.from_numpy(tables),
            most_row_tokens=max(lengths),
            single_token_rows=lengths.count(1),
        )
