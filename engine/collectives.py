"""How the ranks of one worker combine their tensors: gloo on CPUs, and NCCL on GPUs.

Every group is an object of its own. torch's default group would allow a process only one rank.
"""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import HashStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.nn import functional

from kvstore.layout import Shard

# A rank may wait as long as another takes to load or to compile. A dead one needs no timeout under
# gloo, since its connections close.
_NEVER = timedelta(days=365)
# Up to here latency decides, and sending everything to everyone takes only one hop.
_MOST_EXCHANGED_BYTES = 256 << 10


def gloo_group(store: Store, name: str, shard: Shard) -> Any:
    """A `ProcessGroupGloo` on loopback. Waits up to the store's timeout for the other ranks."""
    gloo: Any = distributed.ProcessGroupGloo  # whose type stubs lack the options and collectives
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    options._timeout = store.timeout  # type: ignore[attr-defined]
    group = gloo(PrefixStore(name, store), shard.rank, shard.ranks, options)
    group._set_default_timeout(_NEVER)
    return group


def _nccl_group(store: Store, name: str, shard: Shard) -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _NEVER
    return distributed.ProcessGroupNCCL(PrefixStore(name, store), shard.rank, shard.ranks, options)


class Collectives:
    """Every rank makes the same calls in the same order, on contiguous tensors of equal shape.

    On a GPU a call only queues work on the current stream, so a graph can capture it.
    """

    def __init__(self, store: Store, shard: Shard, device: torch.device) -> None:
        """Returns once all ranks have joined. A lone rank has no group, and makes no calls."""
        self.shard = shard
        if shard.ranks > 1:
            join = _nccl_group if device.type == "cuda" else gloo_group
            self._group = join(store, "model", shard)
            # NCCL connects at its first collective, and takes its share of the GPU's memory then.
            self.sum(torch.ones(1, device=device)).item()

    def sum(self, part: Tensor) -> Tensor:
        """The sum of the ranks' parts, on every rank. May return `part`, overwritten.

        On CPUs it adds in order of rank. An all-reduce orders an element's sum by where it lies in
        the tensor, so a token's result would depend on its batch. Two ranks have only one order.
        """
        ranks = self.shard.ranks
        if part.is_cpu and part.nbytes * (ranks - 1) <= _MOST_EXCHANGED_BYTES:
            return self._reduce_scatter(torch.stack([part] * ranks))
        if part.is_cpu and ranks > 2:
            padded = functional.pad(part.view(-1), (0, -part.numel() % ranks))
            slices = padded.view(ranks, -1)
            _finish(self._group.allgather([list(slices)], [self._reduce_scatter(slices)]))
            return padded[: part.numel()].view_as(part)
        _finish(self._group.allreduce([part], _in_stream(distributed.AllreduceOptions())))
        return part

    def _reduce_scatter(self, slices: Tensor) -> Tensor:
        """Takes a slice for each rank, and returns the sum of those that this rank is sent."""
        received = torch.empty_like(slices)
        _finish(self._group.alltoall_base(received, slices, [], []))
        total, *others = received.unbind()
        for other in others:
            total += other
        return total

    def gather(self, part: Tensor) -> list[Tensor]:
        """On rank 0 the ranks' parts, in order. Empty on the others."""
        parts = []
        if self.shard.rank == 0:
            parts = list(part.new_empty(self.shard.ranks, *part.shape))
        options = _in_stream(distributed.GatherOptions())
        _finish(self._group.gather([parts] if parts else [], [part], options))
        return parts

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""
        _finish(self._group.broadcast([tensor], _in_stream(distributed.BroadcastOptions())))


def _in_stream(options: Any) -> Any:
    """Otherwise NCCL runs on a stream of its own, at the cost of two events a call."""
    options.asyncOp = False
    return options


def _finish(work: distributed.Work | None) -> None:
    # NCCL returns nothing for what it has queued on the current stream.
    if work is not None:
        work.wait()


ALONE = Collectives(HashStore(), Shard(), torch.device("cpu"))
