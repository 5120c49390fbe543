"""A queue by priority, from which a bounded number of items run at once, each in a thread."""

import bisect
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Returned = TypeVar("Returned")

_MAX_ON_CLUSTER = 256


class Queued(Generic[Item]):
    """An item in the queue, with what it needs in order to start."""

    def __init__(
        self,
        item: Item,
        priority: float,
        gpus: tuple[str, ...],
        alone: bool,
        on_cluster: bool,
        most_on_gpu: int = 1,
    ) -> None:
        self.item = item
        self.priority = priority
        self.gpus = gpus
        """It needs one of these."""
        self.most_on_gpu = most_on_gpu
        """With more than 1, it shares its GPU. All running items that do so are on the same one."""
        self.alone = alone
        """Nothing else may run on this machine beside it."""
        self.on_cluster = on_cluster
        """It runs on another machine, so it does not count towards this one's limit."""


class RunQueue(Generic[Item, Returned]):
    """Starts the items of highest priority that there is room for, and hands back what they come to."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: list[Queued[Item]] = []
        self.running: list[Queued[Item]] = []
        self._ended: queue.SimpleQueue[tuple[Queued[Item], Returned | BaseException]] = queue.SimpleQueue()

    def add(self, queued: Queued[Item]) -> None:
        bisect.insort(self._waiting, queued, key=lambda each: (not each.on_cluster, not each.alone, -each.priority))

    def start(self, prepare: Callable[[Queued[Item]], Callable[[], Returned]]) -> None:
        """Start what there is room for. `prepare` is called in this thread, and gives the work for a new one."""
        for queued in list(self._waiting):
            here = [other for other in self.running if not other.on_cluster]
            if queued.on_cluster:
                if len(self.running) >= _MAX_ON_CLUSTER:
                    continue
            elif len(here) >= self._limit or (here and (queued.alone or here[0].alone)):
                return
            elif queued.gpus and not _has_a_gpu(queued, here):
                continue  # it would take a place only to wait for a GPU
            self._waiting.remove(queued)
            self.running.append(queued)
            threading.Thread(target=self._work, args=(queued, prepare(queued)), daemon=True).start()

    def wait(self) -> tuple[Item, Returned | BaseException]:
        """The next item to end, with what its work returned or raised."""
        while True:
            try:
                queued, ending = self._ended.get(timeout=0.5)  # on Windows, Ctrl-C can't end an endless wait
            except queue.Empty:
                continue
            self.running.remove(queued)
            return queued.item, ending

    def _work(self, queued: Queued[Item], work: Callable[[], Returned]) -> None:
        try:
            self._ended.put((queued, work()))
        except BaseException as error:
            self._ended.put((queued, error))


def _has_a_gpu(queued: Queued[Item], running: list[Queued[Item]]) -> bool:
    rivals = [other for other in running if other.gpus == queued.gpus]
    sharing = sum(other.most_on_gpu > 1 for other in rivals)
    if queued.most_on_gpu > 1 and sharing:
        return sharing < queued.most_on_gpu
    in_use = len(rivals) - sharing + min(sharing, 1)
    return in_use < len(queued.gpus)
