"""The parent's side of one worker process: start it, give it an order, and explain why it died.

A worker is a new interpreter, or a fork of a warm process (see warm.py), and never a fork of the parent. Each has a
process group of its own, so that whatever it starts can be stopped with it.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import enginebuild
from enginebuild.core.messages import Offer, Order, Phase, Reply, Unfit
from enginebuild.core.toolchain import Python
from enginebuild.core.warm import ForkedProcess, Start, WarmProcess
from enginebuild.errors import Crash, StepError

# Loads this very package under any interpreter, without putting our other dependencies on its path.
_BOOTSTRAP = """
import sys; sys.path[:] = filter(None, sys.path)
import importlib.util, json
_, package, offers, path, lifeline = sys.argv; del sys.argv[1:]
sys.path[:] = json.loads(path)
spec = importlib.util.spec_from_file_location("enginebuild", package)
sys.modules["enginebuild"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["enginebuild"])
from enginebuild.core.worker import main
main(int(lifeline), int(offers) if offers else None)
"""
# TensorRT's builders allocate and free hundreds of MB over and over. Left alone, glibc hands each block back to the
# system, and faults it in anew. They also churn through small blocks, which glibc's per-thread cache serves quickest.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20, "tcache_count": 1024, "mxfast": 0}
_DEFAULT_ENVIRONMENT = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    # An idle thread that spins takes a core from another step. OpenBLAS's do so for 0.1 s as numpy is imported.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # Each of these two would start a thread, and a process that has threads can't be forked.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
_WINDOWS_DEATHS = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow", 0xC0000409: "an abort"}
_KILLED = -9
"""The exit code after SIGKILL, which is what the system sends when it is out of memory."""


class Worker:
    """One running worker.py, which serves one order at a time."""

    def __init__(self, python: Python, root: Path, gpu: str | None, log: Path, start: Start) -> None:
        """Raises Gone if it is to be forked from a warm process that has ended."""
        self._offers: socket.socket | None = None
        """On this, the worker sends a socket to each copy that it leaves."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            lifeline, our_lifeline = os.pipe()  # the worker dies when our end closes, however this process ends
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, our_lifeline)
            stderr = theirs.enter_context(log.open("ab"))
            offers = None
            if start.warm or start.promised:
                self._offers, their_offers = socket.socketpair()
                ours.enter_context(self._offers)
                offers = theirs.enter_context(their_offers).fileno()
            self._process: subprocess.Popen[bytes] | ForkedProcess
            if start.warm and offers is not None:
                self._process = ForkedProcess(start.warm, stderr, lifeline, offers)
            else:
                self._process = _new_interpreter(python, root, gpu, stderr, lifeline, offers)
            self._descriptors = ours.pop_all()

    def serve(
        self,
        order: Order,
        timeout: float | None,
        on_phase: Callable[[str], None],
        on_offer: Callable[[int, WarmProcess | None], None],
    ) -> Reply | Unfit:
        """The reply to `order`. Raises Crash if the process dies, and StepError if it takes too long."""
        assert self._process.stdin and self._process.stdout
        phase = "starting"
        oom_kills_before = _oom_kills()
        timed_out = threading.Event()
        timer = threading.Timer(timeout or 0, lambda: self._time_out(timed_out))
        if timeout:
            timer.start()
        try:
            with contextlib.suppress(OSError):  # the process has died already, as the reading will show
                self._process.stdin.write(json.dumps(order).encode() + b"\n")
                self._process.stdin.flush()
            for line in self._process.stdout:
                if not line.startswith(b'{"') or not line.endswith(b"}\n"):
                    continue  # printed by sitecustomize, or cut short by death
                message: Phase | Offer | Unfit | Reply = json.loads(line)
                if message["kind"] == "phase":
                    phase = message["text"]
                    on_phase(phase)
                elif message["kind"] == "offer":
                    on_offer(message["warm_up"], self._receive_copy(message["size"]))
                else:
                    return message
        finally:
            timer.cancel()

        code = self._process.wait()
        where = f"last reached: {phase}\n{_log_tail(Path(order['log']))}".rstrip()
        if timed_out.is_set():
            raise StepError(f"timed out after {timeout:g} s (the limit is the spec's `timeout`)\n{where}")
        cause = _describe_death(code, out_of_memory=_oom_kills() > oom_kills_before)
        raise Crash(f"{cause}\n{where}", memory=code == _KILLED)

    def is_alive(self) -> bool:
        """Only for a worker that may serve again, which a fork never does."""
        return not isinstance(self._process, ForkedProcess) and self._process.poll() is None

    def kill(self) -> None:
        """Stop the process and all that it started. Safe while another thread is in `serve`."""
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe is not None:
                with contextlib.suppress(OSError):
                    pipe.close()
        self._descriptors.close()

    def _receive_copy(self, size: int | None) -> WarmProcess | None:
        assert self._offers
        descriptors = [] if size is None else socket.recv_fds(self._offers, 1, 1)[1]
        return WarmProcess(socket.socket(fileno=descriptors[0]), size or 0) if descriptors else None

    def _time_out(self, timed_out: threading.Event) -> None:
        timed_out.set()
        if sys.platform != "win32":  # faulthandler answers this signal by logging where the step is stuck
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.send_signal(signal.SIGUSR1)
                self._process.wait(1)
        self.kill()


def _new_interpreter(
    python: Python, root: Path, gpu: str | None, stderr: BinaryIO, lifeline: int, offers: int | None
) -> "subprocess.Popen[bytes]":
    arguments = [enginebuild.__file__, str(offers or ""), json.dumps(python.path), str(lifeline)]
    own_group: dict[str, Any]
    if sys.platform == "win32":
        own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        own_group = {"start_new_session": True, "pass_fds": [lifeline, offers] if offers else [lifeline]}
    return subprocess.Popen(
        [python.executable, "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        cwd=root,
        env=_environment(gpu),
        **own_group,
    )


def _environment(gpu: str | None) -> dict[str, str]:
    environment = {
        **_DEFAULT_ENVIRONMENT,
        **os.environ,
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:replace",
    }
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return environment


def _describe_death(code: int, out_of_memory: bool) -> str:
    """What an exit code means. A negative one is a signal's number."""
    if code in _WINDOWS_DEATHS:
        return f"the process died of {_WINDOWS_DEATHS[code]}"
    if code >= 0:
        return f"the process exited with status {code} and no result"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if code != _KILLED:
        return f"the process was killed by {name} ({signal.strsignal(-code)})"
    if out_of_memory:
        return f"the process was killed by {name}: the system ran out of memory"
    return f"the process was killed by {name}, which is what the system sends when out of memory"


def _oom_kills() -> int:
    """How many processes Linux has killed for lack of memory since it booted; 0 on other systems."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0


def _log_tail(log: Path) -> str:
    """The end of a log: faulthandler's last traceback if there is one, and the few lines before it."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 65536))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    lines = [line[:300] for line in text.splitlines() if line.strip() and not line.startswith("Extension modules:")]
    traceback_starts = [index for index, line in enumerate(lines) if "(most recent call first)" in line]
    start = traceback_starts[-1] if traceback_starts else len(lines)
    return "\n".join(lines[max(0, start - 6) : start + 16])
