"""Keep steps on one GPU from spoiling each other's timings.

A process holds a GPU against all other processes: for one step that needs it alone, or for several that share it.
Those that share it load, compile and compare side by side, and take turns only to time.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from enginebuild.store import files

if TYPE_CHECKING:
    from enginebuild.common.contracts import Context
    from enginebuild.core.step import Step

    Scratch = Callable[[], contextlib.AbstractContextManager[Path]]


def gpu_lock(uuid: str) -> Path:
    """The lock is the machine's, and not the cache's."""
    shared = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(shared, f"enginebuild-{uuid.replace('/', '-')}.lock")


@contextlib.contextmanager
def alone(uuids: tuple[str, ...], waiting: Callable[[], None]) -> Iterator[str]:
    """Hold whichever of some GPUs is free first, and give its UUID."""
    with files.first_free([gpu_lock(uuid) for uuid in uuids], waiting) as index:
        yield uuids[index]


class Gpus:
    """The GPUs that the steps of one build hold. Safe in any thread."""

    def __init__(self, scratch: Scratch, retire_idle_workers: Callable[[], None]) -> None:
        self._scratch = scratch
        self._retire_idle_workers = retire_idle_workers
        self._shared: dict[tuple[str, ...], _SharedGpu] = {}
        self._was_shared = False

    @contextlib.contextmanager
    def hold(self, step: Step[object], waiting: Callable[[], None]) -> Iterator[tuple[str | None, Context]]:
        """Hold one of a step's GPUs, if it needs one. Gives the UUID, and what to add to the step's context."""
        if not step.gpus:
            yield None, {}
        elif step.shares_gpu:
            shared = self._shared.setdefault(step.gpus, _SharedGpu(step.gpus, self._scratch))
            with shared.hold(waiting) as (uuid, turns):
                self._was_shared = True
                if step.times_alone:
                    yield uuid, {"shares_gpu": True, "gpu_turns": str(turns)}
                else:
                    with beside_others(turns):
                        yield uuid, {"shares_gpu": True}
        else:
            with alone(step.gpus, waiting) as uuid:
                if self._was_shared:  # each worker that shared the GPU still has memory on it
                    self._was_shared = False
                    self._retire_idle_workers()
                yield uuid, {}


class _SharedGpu:
    """One of some GPUs, held from when the first of several steps needs it until the last is done."""

    def __init__(self, uuids: tuple[str, ...], scratch: Scratch) -> None:
        self._uuids = uuids
        self._scratch = scratch
        self._mutex = threading.Lock()
        self._held = contextlib.ExitStack()
        self._steps = 0

    @contextlib.contextmanager
    def hold(self, waiting: Callable[[], None]) -> Iterator[tuple[str, Path]]:
        """Gives the UUID, and the folder for `beside_others`."""
        with self._mutex:
            if not self._steps:
                with contextlib.ExitStack() as held:
                    self._turns = held.enter_context(self._scratch())
                    self._uuid = held.enter_context(alone(self._uuids, waiting))
                    self._held = held.pop_all()
            self._steps += 1
        try:
            yield self._uuid, self._turns
        finally:
            with self._mutex:
                self._steps -= 1
                if not self._steps:
                    self._held.close()


@contextlib.contextmanager
def beside_others(folder: Path) -> Iterator[Callable[[], None]]:
    """Use a shared GPU while no other step times on it. Gives a function that takes it alone, until the `with` ends.

    There are two of the OS's locks in `folder`, so they work between processes, and a step that dies frees them.

        in-use    shared by the steps that use the GPU, and exclusive for the one that times
        to-time   shared by the steps that time or wait to

    A step that arrives during a timing waits until all that are ready have had their turn. If it went ahead of them,
    each would wait for one more step's compiling, and the steps would run one at a time after all.
    """
    if sys.platform == "win32":  # it has no shared locks, so no step that times shares a GPU there
        yield lambda: None
        return
    import fcntl

    def take_alone() -> None:
        fcntl.flock(to_time, fcntl.LOCK_SH)
        fcntl.flock(in_use, fcntl.LOCK_UN)
        fcntl.flock(in_use, fcntl.LOCK_EX)

    with _lock_file(folder / "to-time") as to_time, _lock_file(folder / "in-use") as in_use:
        try:
            fcntl.flock(in_use, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(to_time, fcntl.LOCK_EX)
            fcntl.flock(in_use, fcntl.LOCK_SH)
            fcntl.flock(to_time, fcntl.LOCK_UN)
        yield take_alone


def _lock_file(path: Path) -> IO[bytes]:
    return path.open("a+b")  # on NFS, a shared lock needs the right to read, and an exclusive one that to write
