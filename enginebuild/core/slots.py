"""A queue by priority, from which a bounded number of jobs run at once, each in a thread."""

import bisect
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Job(Generic[T]):
    item: T
    priority: float
    gpus: tuple[str, ...]
    alone: bool


class Slots(Generic[T]):
    def __init__(self, count: int) -> None:
        self._count = count
        self._queued: list[_Job[T]] = []
        self.running: list[_Job[T]] = []
        self._ended: queue.SimpleQueue[tuple[_Job[T], Any]] = queue.SimpleQueue()

    def add(self, item: T, priority: float, gpus: tuple[str, ...] = (), alone: bool = False) -> None:
        job = _Job(item, float("inf") if alone else priority, gpus, alone)
        bisect.insort(self._queued, job, key=lambda queued: -queued.priority)

    def start(self, prepare: Callable[[T, bool], Callable[[], Any]]) -> None:
        """Start what there is room for. `prepare` is told if the job runs alone, and gives its work."""
        for job in list(self._queued):
            if len(self.running) >= self._count or (self.running and (job.alone or self.running[0].alone)):
                return
            if job.gpus and sum(other.gpus == job.gpus for other in self.running) >= len(job.gpus):
                continue  # it would hold a slot only to wait for a GPU
            self._queued.remove(job)
            self.running.append(job)
            threading.Thread(target=self._work, args=(job, prepare(job.item, job.alone)), daemon=True).start()

    def wait(self) -> tuple[T, Any]:
        """The next job to end, with what it returned or raised."""
        while True:
            try:
                job, outcome = self._ended.get(timeout=0.5)  # on Windows, Ctrl-C can't end an endless wait
            except queue.Empty:
                continue
            self.running.remove(job)
            return job.item, outcome

    def _work(self, job: _Job[T], work: Callable[[], Any]) -> None:
        try:
            self._ended.put((job, work()))
        except BaseException as error:
            self._ended.put((job, error))
