"""The parent's side of warm processes, from which workers are forked. forks.py is the workers' side.

A step may begin with warm-ups, such as importing torch (see messages.WarmUp). After each one, its worker leaves a copy
of itself behind. A later step with the same first warm-ups is forked from that copy, and skips them.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

_SHARE_OF_MEMORY = 1 / 8
"""How much of the machine's memory all warm processes together may hold."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Gone(Exception):
    """A warm process has ended, so no worker can be forked from it."""


class WarmProcess:
    """A copy of a worker. It ends when the socket to it is closed."""

    def __init__(self, connection: socket.socket, size: int) -> None:
        self.connection = connection
        self.size = size
        """The bytes of memory that its last warm-up added."""
        self.was_used = False


class ForkedProcess:
    """A worker that is forked from a warm process. It has the part of Popen's interface that the pool uses."""

    def __init__(self, warm: WarmProcess, stderr: BinaryIO, lifeline: int, offers: int) -> None:
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe()
        our_status, their_status = os.pipe()
        self.stdin = os.fdopen(our_input, "wb")
        self.stdout = os.fdopen(our_output, "rb")
        self._status = os.fdopen(our_status, "rb", buffering=0)
        """Two lines: the process id, and then the exit code."""
        self._mutex = threading.Lock()
        self._exit_code: int | None = None
        request = [their_input, their_output, stderr.fileno(), lifeline, offers, their_status]
        with contextlib.suppress(OSError):  # no process id comes, then
            socket.send_fds(warm.connection, [b"."], request)
        for descriptor in (their_input, their_output, their_status):
            os.close(descriptor)
        first_line = self._status.readline()
        if not first_line.startswith(b"pid "):
            for pipe in (self.stdin, self.stdout, self._status):
                pipe.close()
            raise Gone
        self.pid = int(first_line.removeprefix(b"pid "))

    def wait(self, timeout: float | None = None) -> int:
        if not self._mutex.acquire(timeout=-1 if timeout is None else timeout):
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        try:
            if self._exit_code is None:
                poller = select.poll()
                poller.register(self._status)
                if not poller.poll(None if timeout is None else timeout * 1000):
                    raise subprocess.TimeoutExpired("worker", timeout or 0)
                with self._status:
                    self._exit_code = int(self._status.readline() or -signal.SIGKILL)
            return self._exit_code
        finally:
            self._mutex.release()

    def send_signal(self, number: int) -> None:
        if self._exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Start(NamedTuple):
    """Where one step starts, and which copies its worker is to leave for others."""

    warm: WarmProcess | None
    done: int
    """How many of the step's warm-ups `warm` has done."""
    promised: dict[int, Hashable]
    """The key of each copy, by the index of the warm-up after which it is left."""


class WarmProcesses:
    """The warm processes of one build. Each has a key, which stands for all the warm-ups that it has done."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ready: dict[Hashable, WarmProcess] = {}
        self._promised: dict[Hashable, Start] = {}
        """The keys that a running worker will leave a copy for, each with the start of that worker's step."""
        self._given_up: set[Hashable] = set()
        """The keys that no copy could be kept for. Steps do those warm-ups themselves, side by side."""

    def plan(self, keys: Sequence[Hashable]) -> Start:
        """The best start for a step that has a key for each of its warm-ups. `finish` must be called with it.

        If another worker is doing one of those warm-ups, this waits for it, and so leaves the core to other steps.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._promised.keys().isdisjoint(keys))
            last = max((index for index, key in enumerate(keys) if key in self._ready), default=-1)
            promised = {index: key for index, key in enumerate(keys) if index > last and key not in self._given_up}
            start = Start(self._ready[keys[last]] if last >= 0 else None, last + 1, promised)
            self._promised.update(dict.fromkeys(promised.values(), start))
            if start.warm:
                start.warm.was_used = True
            return start

    def add(self, key: Hashable, warm: WarmProcess | None) -> None:
        """Keep a promised copy, if there is room. None says that the worker could not leave one."""
        with self._changed:
            del self._promised[key]
            if warm and self._make_room(warm.size):
                self._ready[key] = warm
            else:
                self._given_up.add(key)
                if warm:
                    warm.connection.close()
            self._changed.notify_all()

    def finish(self, start: Start, succeeded: bool) -> None:
        """Note that a step has ended. The copies that a failed step left are not trusted."""
        with self._changed:
            for key in start.promised.values():
                if self._promised.get(key) is start:  # if its copy was ended, another step may have promised it anew
                    self.add(key, None)
                elif key in self._ready and not succeeded:
                    self._ready.pop(key).connection.close()

    def retire(self) -> None:
        """End every warm process. The workers that were forked from them go on."""
        with self._changed:
            while self._ready:
                _, warm = self._ready.popitem()
                warm.connection.close()

    def _make_room(self, size: int) -> bool:
        """Whether `size` more bytes fit, once some copies that have served a step are ended, the largest first."""
        free = _memory() * _SHARE_OF_MEMORY - sum(warm.size for warm in self._ready.values())
        used = {key: warm.size for key, warm in self._ready.items() if warm.was_used}
        if size > free + sum(used.values()):
            return False
        while size > free:
            largest = max(used, key=used.__getitem__)
            free += used.pop(largest)
            self._ready.pop(largest).connection.close()
        return True


def _memory() -> int:
    """The bytes of memory that this machine has, or that its container may use."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(Path(limit).read_text()))
    return min(sizes)
