"""A worker's side of its streams to routers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from engine.scheduler import Scheduler
from wire import relay_pb2 as pb


@dataclass(eq=False)
class RouterLink:
    """One attached router. `send` may be called from any thread; the rest is the step thread's."""

    send: Callable[[pb.Update], None]
    outputs: list[pb.Output] = field(default_factory=list)  # not yet sent


class Routers:
    """Tells every attached router of its tokens, and of the cache and the queues."""

    def __init__(self, scheduler: Scheduler, info: pb.WorkerInfo) -> None:
        self._scheduler = scheduler
        self._info = info
        self._links: list[RouterLink] = []
        self._sent_stats = self._stats(steps=0)

    def attach(self, link: RouterLink) -> None:
        self._links.append(link)
        cached = b"".join(self._scheduler.tree.cached_keys())
        link.send(pb.Update(info=self._info, stored=cached, stats=self._sent_stats))

    def detach(self, link: RouterLink) -> None:
        self._links.remove(link)

    def publish(self, steps: int) -> None:
        """Sends each router one message with all that is new, since messages cost by the piece."""
        changes = self._scheduler.tree.take_changes()
        stored = b"".join(key for key, cached in changes.items() if cached)
        evicted = b"".join(key for key, cached in changes.items() if not cached)
        stats = self._stats(steps)
        new_stats = None if stats == self._sent_stats else stats
        self._sent_stats = stats
        for link in self._links:
            if link.outputs or changes or new_stats is not None:
                link.send(
                    pb.Update(outputs=link.outputs, stored=stored, evicted=evicted, stats=new_stats)
                )
                link.outputs.clear()

    def _stats(self, steps: int) -> pb.Stats:
        pages = self._scheduler.tree.page_counts()
        return pb.Stats(
            queued_requests={name: len(queue) for name, queue in self._scheduler.queues.items()},
            free_pages=pages.free,
            cached_pages=pages.cached,
            held_pages=pages.held,
            steps=steps,
            retractions=self._scheduler.retractions,
        )
