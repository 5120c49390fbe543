"""A queue by priority, from which a bounded number of jobs run at once, each in a thread."""

import bisect
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MAX_AWAY = 256


class Job(Generic[T]):
    def __init__(self, item: T, priority: float, gpus: tuple[str, ...], alone: bool, away: bool) -> None:
        self.item, self.priority, self.gpus, self.alone = item, priority, gpus, alone
        self.away = away
        """It runs on another machine, so it takes no slot here."""


class Slots(Generic[T]):
    def __init__(self, count: int) -> None:
        self._count = count
        self._queued: list[Job[T]] = []
        self.running: list[Job[T]] = []
        self._ended: queue.SimpleQueue[tuple[Job[T], Any]] = queue.SimpleQueue()

    def add(self, job: Job[T]) -> None:
        bisect.insort(self._queued, job, key=lambda queued: (not queued.away, not queued.alone, -queued.priority))

    def start(self, prepare: Callable[[T, bool], Callable[[], Any]]) -> None:
        """Start what there is room for. `prepare` is told if the job runs alone, and gives its work."""
        for job in list(self._queued):
            here = [other for other in self.running if not other.away]
            if job.away:
                if len(self.running) >= _MAX_AWAY:
                    continue
            elif len(here) >= self._count or (here and (job.alone or here[0].alone)):
                return
            elif job.gpus and sum(other.gpus == job.gpus for other in here) >= len(job.gpus):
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

    def _work(self, job: Job[T], work: Callable[[], Any]) -> None:
        try:
            self._ended.put((job, work()))
        except BaseException as error:
            self._ended.put((job, error))
