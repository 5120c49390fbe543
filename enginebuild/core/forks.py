"""The worker's side of warm processes: leave a copy of this process behind, and fork new workers from that copy.

warm.py is the parent's side. Only Linux is supported, since /proc is what shows that a copy is safe.

    worker ── copy                 waits for the parent's requests, and ends when the parent closes its socket
               └── watcher         tells the parent the new worker's process id, and later its exit code
                    └── worker     goes on from where the first worker was when it left the copy
"""

import contextlib
import os
import random
import signal
import socket
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

BecomeWorker = Callable[[int, int], NoReturn]
"""Serves an order. It is given the descriptors of the lifeline, and of the socket on which it offers copies."""

_OWN_THREADS = 2
"""A worker's main thread, and the one that listens for orders."""
_HARMLESS_THREAD = "jemalloc_bg_thd"
"""pyarrow's allocator has it, and does without it in a fork. transformers may import pyarrow, if it is installed."""
_DESCRIPTORS_OF_A_REQUEST = 6


class _Unsafe(Exception):
    """A copy of this process would not behave as the process does. The message says what the process has."""


class Copier:
    """Leaves copies of one worker. Make it before any step's code runs in that worker."""

    def __init__(self, offers: int) -> None:
        self._to_parent = socket.socket(fileno=offers)
        self._own_descriptors = _open_descriptors()
        self._bytes_so_far = _private_bytes()

    def leave_copy(self, become_worker: BecomeWorker) -> int | None:
        """Fork a copy, and send the parent a socket to it. None if that can't be done.

        Returns the bytes of memory that this process has taken since the last copy.
        """
        before, self._bytes_so_far = self._bytes_so_far, _private_bytes()
        try:
            _require_nothing_shared(self._own_descriptors)
            self._fork(become_worker)
        except _Unsafe as reason:
            print(f"other steps can't be forked from this process, as it has {reason}")
            return None
        except OSError as error:
            print(f"other steps can't be forked from this process: {error}")
            return None
        return max(0, self._bytes_so_far - before)

    def _fork(self, become_worker: BecomeWorker) -> None:
        random_state = random.getstate()  # Python seeds this generator anew in a fork

        def resume(lifeline: int, offers: int) -> NoReturn:
            random.setstate(random_state)
            become_worker(lifeline, offers)

        for_parent, for_copy = socket.socketpair()
        with for_parent, for_copy:
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                for_parent.close()
                _become_copy(for_copy, self._own_descriptors, resume)
            _require_no_other_thread()
            socket.send_fds(self._to_parent, [b"."], [for_parent.fileno()])


def disconnect(descriptor: int) -> None:
    """Close what a descriptor leads to, but keep its number taken: other code may still hold that."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor)
    os.close(nothing)


def _open_descriptors() -> set[int]:
    listed = {int(name) for name in os.listdir("/proc/self/fd")}
    return {each for each in listed if os.path.lexists(f"/proc/self/fd/{each}")}  # the listing had one of its own


def _private_bytes() -> int:
    """The memory that this process uses, apart from files that it has mapped."""
    with open("/proc/self/statm") as pages:
        _, resident, from_files = map(int, pages.read().split()[:3])
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")


def _require_nothing_shared(own_descriptors: Collection[int]) -> None:
    """Two forks would share an open file's position, and shared memory. CUDA shows as open files too."""
    for descriptor in _open_descriptors().difference(own_descriptors):
        target = os.readlink(f"/proc/self/fd/{descriptor}")
        if target != os.devnull:
            raise _Unsafe(f"{target} open")
    with open("/proc/self/maps", errors="replace") as mappings:
        if any(line.split()[1] == "rw-s" for line in mappings):
            raise _Unsafe("shared memory")
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return
    raise _Unsafe("a child process")


def _require_no_other_thread() -> None:
    """A fork has no threads but its first, and would wait for the others for ever.

    Call this just after a fork. A library that can be forked, such as OpenBLAS, has stopped its threads by then.
    """
    for _ in range(20):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            names = [(thread / "comm").read_text("latin-1").strip() for thread in Path("/proc/self/task").iterdir()]
            if len(names) - names.count(_HARMLESS_THREAD) <= _OWN_THREADS:
                return
        time.sleep(0.005)  # a thread stays listed for a moment after it is joined
    raise _Unsafe("threads")


def _become_copy(parent: socket.socket, own_descriptors: Collection[int], resume: BecomeWorker) -> NoReturn:
    """Fork a worker for each of the parent's requests.

    The copy starts a session of its own, so that killing the first worker's process group spares it.
    It also forks once more, so that it is no child of that worker.
    """
    try:
        os.setsid()
        if os.fork():
            os._exit(0)
        for descriptor in own_descriptors:
            disconnect(descriptor)
        on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no watcher is left a zombie
        while descriptors := socket.recv_fds(parent, 1, _DESCRIPTORS_OF_A_REQUEST)[1]:
            if not os.fork():
                parent.close()
                signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
                _become_watcher(descriptors, resume)
            for descriptor in descriptors:
                os.close(descriptor)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become_watcher(descriptors: list[int], resume: BecomeWorker) -> NoReturn:
    """Fork the worker, and wait for it. Only a process's own parent can learn why it died."""
    *for_worker, status = descriptors
    worker = os.fork()
    if not worker:
        os.setsid()
        os.write(status, b"pid %d\n" % os.getpid())
        os.close(status)
        *standard_streams, lifeline, offers = for_worker
        for number, descriptor in enumerate(standard_streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        resume(lifeline, offers)
    for descriptor in for_worker:
        os.close(descriptor)
    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    os._exit(0)
