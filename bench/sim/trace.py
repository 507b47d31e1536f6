"""Turns a trace into a simulated cluster's traffic."""

import hashlib
import struct

from bench.sim.source import Case
from bench.sim.traffic import SimTraffic, SimTurn
from bench.traces.schedule import DueRow, schedule
from bench.traces.trace import Trace, TraceRow
from router.tenants.tenant import Tenant
from wire.keys import PageKey, pages_for

# A digest of the text up to the end of the page's block, and the page's number.
_DIGEST_BYTES = 12
_KEY = struct.Struct(f"<{_DIGEST_BYTES}sI")


def replay(trace: Trace, case: Case) -> SimTraffic:
    tenants = {name: Tenant(name) for name in {row.tenant for row in trace.rows}}
    tenants |= {tenant.name: tenant for tenant in case.tenants}

    def turn(due: DueRow) -> SimTurn:
        row, digests = due.row, _digests(due.row)
        return SimTurn(
            due.delay_s,
            row.input_tokens,
            row.output_tokens,
            _keys(due, digests, trace.block_tokens or row.input_tokens, case.settings.page_size),
            tail_id=int.from_bytes(digests[-1][:4]) >> 1,
            tenant=tenants[row.tenant],
            client=case.client,
            session_id=row.session_id,
            finish_reason=row.finish_reason,
        )

    return SimTraffic((map(turn, dues) for dues in schedule(trace, case.pace)), len(trace.rows))


def _digests(row: TraceRow) -> list[bytes]:
    """Chained, so that equal keys mean equal prefixes even where an id names a block alone."""
    digests = [b""]
    for hash_id in row.hash_ids:
        text = b"%b%d" % (digests[-1], hash_id)
        digests.append(hashlib.blake2s(text, digest_size=_DIGEST_BYTES).digest())
    return digests


def _keys(due: DueRow, digests: list[bytes], block_tokens: int, page_size: int) -> list[PageKey]:
    # A trace does not say what was answered, so no other request has the pages that hold that.
    own, row = due.number.to_bytes(_DIGEST_BYTES), due.row
    ends = range(page_size, row.input_tokens + row.output_tokens + 1, page_size)
    return [
        _KEY.pack(digests[pages_for(end, block_tokens)] if end <= row.input_tokens else own, page)
        for page, end in enumerate(ends)
    ]
