"""Hold a GPU for a step, against other steps and other processes. Two steps on one GPU spoil each other's timings."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from enginebuild.store import files


def gpu_lock(uuid: str) -> Path:
    """The lock is the machine's, and not the cache's."""
    shared = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(shared, f"enginebuild-{uuid.replace('/', '-')}.lock")


@contextlib.contextmanager
def alone(uuids: tuple[str, ...], waiting: Callable[[], None]) -> Iterator[str]:
    """Hold whichever of some GPUs is free first, and give its UUID."""
    with files.first_free([gpu_lock(uuid) for uuid in uuids], waiting) as index:
        yield uuids[index]


class SharedGpu:
    """One of some GPUs, held from when the first of several steps needs it until the last is done."""

    def __init__(self, uuids: tuple[str, ...]) -> None:
        self._uuids = uuids
        self._mutex = threading.Lock()
        self._held = contextlib.ExitStack()
        self._uuid = ""
        self._steps = 0

    @contextlib.contextmanager
    def hold(self, waiting: Callable[[], None]) -> Iterator[str]:
        with self._mutex:
            if not self._steps:
                self._uuid = self._held.enter_context(alone(self._uuids, waiting))
            self._steps += 1
        try:
            yield self._uuid
        finally:
            with self._mutex:
                self._steps -= 1
                if not self._steps:
                    self._held.close()
