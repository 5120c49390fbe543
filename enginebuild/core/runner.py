"""Run one step on this machine: lay out its inputs, call a worker, and store the files that it leaves."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from enginebuild.core.pool import Cancelled, Pool
from enginebuild.core.step import Step
from enginebuild.errors import Crash, StepError
from enginebuild.store import files
from enginebuild.store.local import Lost, Store
from enginebuild.store.result import Result

OnPhase = Callable[[str], None]


class Ran(NamedTuple):
    result: Result
    """Without its trace."""
    observations: dict[str, Any]
    """What the step discovered, with witnesses (see tracer.py)."""


class Runner:
    def __init__(self, root: Path, store: Store, unlisted: Collection[str] = ()) -> None:
        self._root, self._store, self._unlisted = root, store, list(unlisted)
        self.pool = Pool(root)

    def run(self, step: Step, log: Path, on_phase: OnPhase) -> Ran:
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._store.scratch() as folder:
            order = self._order(step, folder, log)
            with self._gpu(step, on_phase) as gpu:
                started = time.monotonic()
                reply = self.pool.run(order, step.python, gpu, step.timeout, on_phase)
            if "error" in reply:
                if any(not link.exists() for link in folder.glob("inputs/*/*")):
                    raise Lost("an input was removed from the cache while the step ran")
                message = "\n".join([reply["error"], *(f"warning: {text}" for text in reply["warnings"])])
                raise (Crash(f"out of memory: {message}", memory=True) if reply["memory"] else StepError(message))
            made = {path.name: self._store.add(path) for path in sorted((folder / "out").iterdir())}
        seconds = round(time.monotonic() - started, 3)
        return Ran(Result(made, reply["facts"], {}, reply["warnings"], seconds), reply["observations"])

    def waiting(self, on_phase: OnPhase, what: str) -> Callable[[], None]:
        """What to do between tries for a lock."""

        def wait() -> None:
            if self.pool.closed:
                raise Cancelled
            on_phase(f"waiting for {what}")

        return wait

    def _order(self, step: Step, folder: Path, log: Path) -> dict[str, Any]:
        inputs = {name: folder / "inputs" / name for name in step.inputs}
        for place in (folder / "out", folder / "scratch", *inputs.values()):
            place.mkdir(parents=True)
        for name, result in step.inputs.items():
            for file, digest in result.files.items():
                _link(self._store.need(digest), inputs[name] / file)
        declared = [os.path.abspath(self._root / r.partition(":")[2]) for r in step.reads if r.startswith("file:")]
        return {
            **{name: getattr(step, name) for name in ("function", "params", "preload", "banned", "traced", "isolated")},
            "inputs": {name: str(place) for name, place in inputs.items()},
            "out": str(folder / "out"),
            "scratch": str(folder / "scratch"),
            "log": str(log),
            "context": {**step.context, "cache": str(self._store.folder)},
            "places": {"declared": declared, "ignored": [str(self._store.folder)], "unlisted": self._unlisted},
        }

    @contextlib.contextmanager
    def _gpu(self, step: Step, on_phase: OnPhase) -> Iterator[str | None]:
        if not step.gpus:
            yield None
            return
        with files.first_free([gpu_lock(uuid) for uuid in step.gpus], self.waiting(on_phase, "a GPU")) as index:
            yield step.gpus[index]


def run_once(step: Step, root: Path, store: Store, log: Path) -> Result:
    """Run a step outside any build. Nothing is looked up or recorded."""
    runner = Runner(root, store)
    with contextlib.closing(runner.pool):
        return runner.run(step, log, lambda phase: None).result


def gpu_lock(uuid: str) -> Path:
    """Two jobs on one GPU spoil each other's timings, so its lock is the machine's and not the cache's."""
    shared = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(shared, f"enginebuild-{uuid.replace('/', '-')}.lock")


def _link(blob: Path, path: Path) -> None:
    try:
        path.symlink_to(blob)
    except OSError:  # Windows allows links to few users
        files.copy(blob, path)
