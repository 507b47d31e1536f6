"""How the ranks of one worker find each other. They share a host, and open no outside port."""

import contextlib
import hashlib
import os
import socket
import time
import weakref
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from torch.distributed import FileStore, ReduceOp  # type: ignore[attr-defined]

from engine.tp.collectives import ALONE, Collectives, gloo_group
from kvstore.memory.layout import Shard


class RankLost(Exception):
    """Another rank of this worker has ended, so this one cannot go on."""


class Rendezvous:
    """Creating it blocks until every rank has done so with the same secret `token`."""

    def __init__(self, token: str, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        # Rank 0 has one to each other rank, in order, and they have one to it. Plans go this way
        # because a collective would time out on a quiet cluster.
        self.pipes: list[Connection] = []
        self.collectives = ALONE
        self._events: Any = None
        if shard.ranks == 1:
            return
        # Anyone can list abstract sockets, so the name must not give the token away.
        address = f"\0kvrelay-{hashlib.sha256(token.encode()).hexdigest()}"
        join = self._listen if shard.rank == 0 else self._connect
        # A file with no name, since torch's TCP store asks DNS about its clients.
        descriptor = join(address, token.encode())  # open for the rank's life
        store = FileStore(f"/proc/self/fd/{descriptor}", shard.ranks)
        self.collectives = Collectives(store, shard, device)
        # A group of its own, so that a check runs beside the model's collectives.
        self._events = gloo_group(store, "events", shard)

    def reduce_events(self, vector: torch.Tensor) -> Any:
        """Starts replacing each element with its minimum over the ranks, and returns the work."""
        return self._events.allreduce(vector, ReduceOp.MIN)

    def open_shared_file(self) -> int:
        """The descriptor of one new memfd. Every rank calls it, before any other use of a pipe."""
        if self.shard.rank == 0:
            descriptor = os.memfd_create("kvrelay-host-pool")
            for pipe in self.pipes:
                pipe.send(_path_of(descriptor))
        else:
            descriptor = os.open(self.pipes[0].recv(), os.O_RDWR)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def leave(self) -> None:
        """The other ranks, and our own readers, see their pipes end."""
        for pipe in self.pipes:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(pipe.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)

    def _listen(self, address: str, key: bytes) -> int:
        descriptor = os.memfd_create("kvrelay-ranks")
        by_rank: dict[int, Connection] = {}
        with Listener(address, "AF_UNIX", self.shard.ranks, key) as listener:
            while len(by_rank) < self.shard.ranks - 1:
                pipe = listener.accept()
                pipe.send(_path_of(descriptor))
                by_rank[pipe.recv()] = pipe
        self.pipes = [by_rank[rank] for rank in sorted(by_rank)]
        return descriptor

    def _connect(self, address: str, key: bytes) -> int:
        while not self.pipes:
            try:
                self.pipes = [Client(address, "AF_UNIX", key)]
            except ConnectionRefusedError:
                time.sleep(0.05)
        self.pipes[0].send(self.shard.rank)
        return os.open(self.pipes[0].recv(), os.O_RDWR)


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
