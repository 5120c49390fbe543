"""Run one step on this machine: lay out its inputs, call a worker, and store the files that it leaves."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from enginebuild.core import gpu_locks
from enginebuild.core.messages import Order, Witnesses
from enginebuild.core.pool import Cancelled, Pool
from enginebuild.core.report import Listener, Report, StepListener
from enginebuild.core.step import Name, Step
from enginebuild.errors import Crash, MachineFailure, StepError
from enginebuild.store import files
from enginebuild.store.local import Lost, Store
from enginebuild.store.result import Result

Facts = TypeVar("Facts")


class Ran(NamedTuple):
    """What came of running a step, before its discovered inputs have been confirmed."""

    result: Result[Any]
    """Its trace is still empty."""
    observations: Witnesses


class Runner:
    """Runs steps in a pool of worker processes, each with a scratch folder of its own."""

    def __init__(self, root: Path, store: Store, unlisted: Collection[str] = ()) -> None:
        self._root = root
        self._store = store
        self._unlisted = list(unlisted)
        self.pool = Pool(root)
        self._gpus = gpu_locks.Gpus(store.scratch, self.pool.retire_idle)

    def run(self, step: Step[object], log: Path, listener: StepListener, reads: Mapping[str, str] | None = None) -> Ran:
        """`reads` has the value of each declared input. Without it, no warm-up that reads one is shared."""
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._store.scratch() as folder:
            order = self._order(step, folder, log)
            with self._gpus.hold(step, self.waiting(listener, "a GPU")) as (gpu, sharing):
                order["context"].update(sharing)
                started = time.monotonic()
                reply = self.pool.run(order, step.python, gpu, _timeout(step), listener.phase, reads or {})
            if reply["kind"] == "failure":
                if any(not link.exists() for link in folder.glob("inputs/*/*")):
                    raise Lost("an input was removed from the cache while the step ran")
                message = "\n".join([reply["error"], *(f"warning: {text}" for text in reply["warnings"])])
                if reply["memory"]:
                    raise Crash(f"out of memory: {message}", memory=True)
                raise MachineFailure(message) if reply["of_machine"] else StepError(message)
            made = {path.name: self._store.add(path) for path in sorted((folder / "out").iterdir())}
        seconds = round(time.monotonic() - started, 3)
        return Ran(Result(made, reply["facts"], {}, reply["warnings"], seconds), reply["observations"])

    def waiting(self, listener: StepListener, what: str) -> Callable[[], None]:
        """What to do between tries for a lock: say so, or give up if the build is being stopped."""

        def wait() -> None:
            if self.pool.closed:
                raise Cancelled
            listener.waiting(what)

        return wait

    def _order(self, step: Step[object], folder: Path, log: Path) -> Order:
        """Lay out a step's folders under `folder`, and give the message that has a worker run it."""
        inputs = {name: folder / "inputs" / name for name in step.inputs}
        for place in (folder / "out", folder / "scratch", *inputs.values()):
            place.mkdir(parents=True)
        for name, result in step.inputs.items():
            for file, digest in result.files.items():
                _link(self._store.need(digest), inputs[name] / file)
        declared = [os.path.abspath(self._root / path) for path in step.declared_files]
        return {
            "function": step.function,
            "params": step.params,
            "warm_ups": step.warm_ups,
            "banned": step.banned,
            "traced": step.traced,
            "isolated": step.isolated,
            "inputs": {name: str(place) for name, place in inputs.items()},
            "out": str(folder / "out"),
            "scratch": str(folder / "scratch"),
            "log": str(log),
            "context": {**step.context, "cache": str(self._store.folder)},
            "places": {"declared": declared, "ignored": [str(self._store.folder)], "unlisted": self._unlisted},
            "copy_after": [],
        }


def run_once(step: Step[Facts], root: Path, store: Store, log: Path) -> Result[Facts]:
    """Run a step outside any build. Nothing is looked up, recorded or reported."""
    runner = Runner(root, store)
    nobody = StepListener(Listener(), Report(Name(step.function, "")))
    with contextlib.closing(runner.pool):
        return runner.run(step, log, nobody).result


def _timeout(step: Step[object]) -> float | None:
    """The seconds that a step may take if it starts now. Raises StepError if it is past its deadline."""
    if step.deadline is None:
        return step.timeout
    left = step.deadline - time.monotonic()
    if left <= 0:
        raise StepError("there was no time left to start it")
    return min(left, step.timeout or left)


def _link(blob: Path, path: Path) -> None:
    try:
        path.symlink_to(blob)
    except OSError:  # Windows allows links to few users
        files.copy(blob, path)
