"""Choose a worker for each step: an idle one, a fork of a warm process, or a new interpreter.

A worker that has run the user's code, or has failed, is not used again.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

from enginebuild.core.messages import Order, Reply, Unfit
from enginebuild.core.process import Worker
from enginebuild.core.toolchain import Python
from enginebuild.core.warm import Gone, Start, WarmProcess, WarmProcesses
from enginebuild.errors import Crash

_CAN_FORK = sys.platform == "linux" and os.path.isdir("/proc/self/task")


class Cancelled(Exception):
    """The build is being stopped."""


class _Setup(NamedTuple):
    """What can't be changed in a worker that has served a step. Steps with the same setup may share a worker."""

    python: Python
    gpu: str | None
    banned: tuple[str, ...]


class Pool:
    """The workers of one build. It starts one whenever none is idle: the scheduler limits how many steps run."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._mutex = threading.Lock()
        self._idle: dict[Worker, _Setup] = {}
        self._busy: set[Worker] = set()
        self._warm = WarmProcesses()
        self._crashed: set[str] = set()
        """The logs of the steps that have crashed. Their second try is no fork, in case that was the cause."""
        self.closed = False

    def run(
        self,
        order: Order,
        python: Python,
        gpu: str | None,
        timeout: float | None,
        on_phase: Callable[[str], None],
        reads: Mapping[str, str],
    ) -> Reply:
        """Have a worker serve `order`, and wait for its reply. Safe in any thread.

        `reads` has the values of the step's declared inputs.
        """
        setup = _Setup(python, gpu, tuple(order["banned"]))
        keys = _warm_keys(setup, order, reads) if _CAN_FORK and order["log"] not in self._crashed else []
        while True:
            start = self._warm.plan(keys)
            reply = None
            try:
                with contextlib.suppress(Gone):
                    reply = self._serve(setup, order, start, timeout, on_phase)
            except Crash:
                self._crashed.add(order["log"])
                raise
            finally:
                self._warm.finish(start, succeeded=reply is not None and reply["kind"] == "success")
            if reply is None or reply["kind"] == "unfit":
                keys.pop()  # start from fewer warm-ups
            elif reply["kind"] == "failure" and any("owner" in each for each in order["warm_ups"][: start.done]):
                keys = []  # the user's code may not survive a fork, so only a new interpreter's failure counts
            else:
                return reply

    def retire_warm(self) -> None:
        """End the warm processes. Later steps do their warm-ups again."""
        self._warm.retire()

    def retire_idle(self) -> None:
        """End the idle workers, which frees their memory."""
        with self._mutex:
            while self._idle:
                worker, _ = self._idle.popitem()
                worker.close()

    def close(self) -> None:
        """End every worker. A `run` that is waiting raises Crash, and any later one raises Cancelled."""
        with self._mutex:
            self.closed = True
            for worker in self._busy:
                worker.kill()
        self.retire_idle()
        self.retire_warm()

    def _serve(
        self, setup: _Setup, order: Order, start: Start, timeout: float | None, on_phase: Callable[[str], None]
    ) -> Reply | Unfit:
        def on_offer(warm_up: int, warm: WarmProcess | None) -> None:
            self._warm.add(start.promised[warm_up], warm)

        worker = self._take(setup, order, start)
        reusable = False
        try:
            reply = worker.serve({**order, "copy_after": list(start.promised)}, timeout, on_phase, on_offer)
            reusable = reply["kind"] == "success" and not reply["retire"] and not order["isolated"]
            return reply
        finally:
            with self._mutex:
                self._busy.remove(worker)
                if reusable and not self.closed:
                    self._idle[worker] = setup
                else:
                    worker.close()

    def _take(self, setup: _Setup, order: Order, start: Start) -> Worker:
        with self._mutex:
            if self.closed:
                raise Cancelled
            worker = None if order["isolated"] else self._pop_idle(setup)
            if worker is None:
                worker = Worker(setup.python, self._root, setup.gpu, Path(order["log"]), start)
            self._busy.add(worker)
            return worker

    def _pop_idle(self, setup: _Setup) -> Worker | None:
        for worker, its_setup in self._idle.items():
            if its_setup == setup and worker.is_alive():
                del self._idle[worker]
                return worker
        return None


def _warm_keys(setup: _Setup, order: Order, reads: Mapping[str, str]) -> list[Hashable]:
    """For each warm-up that may be shared, a key for all that a worker has done by the end of it."""
    keys: list[Hashable] = []
    done: tuple[str, ...] = ()
    for warm_up in order["warm_ups"]:
        values = [reads.get(observation) for observation in warm_up.get("reads", ())]
        if None in values:
            break
        done += (json.dumps([warm_up, values]),)
        keys.append((setup, done))
    return keys
