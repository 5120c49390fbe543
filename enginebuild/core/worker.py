"""The child process: takes orders on stdin, and answers on stdout (see messages.py).

Both are moved to private descriptors at once, so nothing that a step prints or reads can touch them. No third-party
package is imported here: the interpreter may be the user's, with none of our dependencies installed.
"""

import contextlib
import faulthandler
import functools
import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, BinaryIO, NoReturn

from enginebuild.common import faults, usercode
from enginebuild.core import forks
from enginebuild.core.messages import Offer, Order, Phase, Reply, Unfit
from enginebuild.core.progress import Progress
from enginebuild.errors import Error, StepError

_FAULTS: dict[faults.Resource, str] = {
    "disk": "the disk is full ({}): free some space, or run `enginebuild cache gc`",
    "files": "too many files are open ({}): raise `ulimit -n`, or lower -j",
    "threads": "a thread or a process can't start ({}): raise the limit on processes, or lower -j",
    "io": "reading or writing a file failed ({}): check the disk or the network share, and run the build again",
}
"""The message for each fault of the machine, apart from memory. The scheduler words that one."""


def main(lifeline: int, offers: int | None = None, inherited: Progress | None = None) -> NoReturn:
    """Serve orders until the parent goes. `lifeline` is a pipe whose other end only the parent holds.

    `offers` is a socket to the parent, if this worker may leave copies of itself (see forks.py).
    `inherited` is how far the process had come that this one is forked from.
    """
    orders = os.fdopen(os.dup(0), "rb")
    replies = os.dup(1)
    forks.disconnect(0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a forked child must not keep the pipe open, and so hide this process's death
        os.register_at_fork(after_in_child=lambda: forks.disconnect(replies))
    _die_with_parent(lifeline)
    inbox: queue.SimpleQueue[Order] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders, inbox), daemon=True).start()
    channel = _Channel(replies, offers)

    def serve_for_ever() -> NoReturn:
        if inherited:  # a fork serves this one order
            channel.send(_serve(inbox.get(), channel, inherited))
        while True:
            channel.send(_serve(inbox.get(), channel, None))
            gc.collect()  # a graph is full of reference cycles, and its weights must be freed before the next step

    # CPython keeps frames in blocks of 16 KiB, and maps and unmaps one each time that the stack crosses an edge:
    # 80,000 times in one export. A frame of just over 1 MiB gets a block of 2, whose rest holds all the calls under it.
    serve_for_ever.__code__ = serve_for_ever.__code__.replace(co_stacksize=1 << 17)
    serve_for_ever()


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill our process group when the parent's end of a pipe closes.

    `_listen` does as much on any system, but not while native code holds the interpreter's lock.
    """
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _listen(orders: BinaryIO, inbox: "queue.SimpleQueue[Order]") -> None:
    """Hand orders to the main thread. When they end the parent has gone, so end this process and its children."""
    for line in orders:
        inbox.put(json.loads(line))
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


class _Channel:
    """The pipe to the parent. Any of a step's threads may send on it."""

    def __init__(self, descriptor: int, offers: int | None) -> None:
        self._file = os.fdopen(descriptor, "wb")
        self._mutex = threading.Lock()
        self.copier = None if offers is None else forks.Copier(offers)

    def send(self, message: Phase | Offer | Unfit | Reply) -> None:
        with self._mutex:
            self._file.write(json.dumps(message).encode() + b"\n")
            self._file.flush()

    def phase(self, text: str) -> None:
        self.send({"kind": "phase", "text": text})


def _serve(order: Order, channel: _Channel, inherited: Progress | None) -> Reply | Unfit:
    """Run one step. Whatever it raises becomes a Failure."""
    progress = inherited or Progress(order)
    try:
        _log_to(order["log"])
        _ban(order["banned"])
        channel.phase("starting")
        if inherited and not inherited.take_over(order):
            return {"kind": "unfit"}
        for index in range(progress.done, len(order["warm_ups"])):
            progress.warm_up(channel.phase)
            if channel.copier and index in order["copy_after"]:
                size = channel.copier.leave_copy(functools.partial(main, inherited=progress))
                channel.send({"kind": "offer", "warm_up": index, "size": size})
        return progress.run(channel.phase)
    except BaseException as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        fault = faults.find(error)
        return {
            "kind": "failure",
            "error": _describe_fault(fault, error) if fault else _describe(error, order["banned"]),
            "memory": fault is not None and fault.resource == "memory",
            "of_machine": fault is not None or (isinstance(error, Error) and not isinstance(error, StepError)),
            "warnings": progress.warnings,
        }


def _log_to(path: str) -> None:
    """Send all output to a log: native code's too, and a traceback on a crash or on SIGUSR1."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    faulthandler.enable(all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)


def _ban(modules: Sequence[str]) -> None:
    """Make an import of any of these raise ImportError, which is what None in sys.modules means."""
    banned: dict[str, Any] = dict.fromkeys(modules)
    sys.modules.update(banned)


def _describe_fault(fault: faults.MachineFault, error: BaseException) -> str:
    """The message for a fault of the machine. That of `error`, which was raised from it, may blame the model."""
    headline = _FAULTS.get(fault.resource, "{}").format(fault)
    return f"{headline}\n{usercode.own_traceback(error)}".rstrip()


def _describe(error: BaseException, banned: Sequence[str]) -> str:
    """The message for the user. An unexpected exception comes with a traceback: the user's own frames, if any."""
    if isinstance(error, Error):
        return str(error)
    frames = usercode.own_traceback(error) or "".join(traceback.format_exception(error)).rstrip()
    return f"{_headline(error, banned)}\n{frames}"


def _headline(error: BaseException, banned: Sequence[str]) -> str:
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"  # Python's own text for it takes several lines
    if isinstance(error, SystemExit):
        return f"the code called sys.exit({error.code!r})"
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in banned:
        return f"this step may not import {error.name}: torch and TensorRT crash each other in one process"
    return traceback.format_exception_only(error)[-1].strip().splitlines()[0]
