"""Start enginebuild's workers as forks of a process that has imported their libraries. For Linux.

Importing torch and transformers takes longer than exporting a tiny model, and each model has a build of its own. A fork
runs the real `worker.main`, and serves the same orders. torch and TensorRT can't share a process, so each has a server.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from enginebuild.core import pool, process

_IMPORTS = {
    "tensorrt": ["tensorrt_rtx", "enginebuild.steps.engine", "enginebuild.steps.parse"],
    "torch": ["torch", "tiny", "transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"],
}
_IMPORTS["torch"] += ["transformers.models.auto.image_processing_auto", "transformers.models.auto.processing_auto"]
_IMPORTS["torch"] += [f"enginebuild.steps.{name}" for name in ("export", "reference", "prepare", "convert", "check")]


@contextlib.contextmanager
def servers(folder: Path) -> Iterator[None]:
    """Meanwhile, this process and its forks take their workers from servers whose sockets are in `folder`."""
    environment = process._environment(gpu="")
    commands = [[sys.executable, __file__, kind, str(folder / kind)] for kind in _IMPORTS]
    started = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        while not all((folder / kind).exists() for kind in _IMPORTS):
            if any(server.poll() is not None for server in started):
                raise SystemExit("a server of workers has stopped")
            time.sleep(0.2)
        _ForkedWorker.sockets = folder
        pool.Worker = _ForkedWorker
        yield
    finally:
        for server in started:
            server.kill()


class Fork:
    """What the pool uses of a Popen. With `call`, the fork is no worker, and runs `tiny.save` on those arguments."""

    def __init__(self, kind: str, root: Path, log: Path, lifeline: int, call: list[str] | None = None) -> None:
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(_ForkedWorker.sockets / kind))
        request = json.dumps({"root": str(root), "call": call}).encode()
        with log.open("ab") as errors:
            socket.send_fds(connection, [request], [their_input, their_output, errors.fileno(), lifeline])
        os.close(their_input)
        os.close(their_output)
        self.stdin = os.fdopen(our_input, "wb")
        self.stdout = os.fdopen(our_output, "rb")
        self._answers = connection.makefile()
        self.pid = int(self._answers.readline())
        self.returncode = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self.returncode = int(self._answers.readline() or -signal.SIGKILL)
        return self.returncode

    def poll(self) -> int | None:
        return None if os.path.exists(f"/proc/{self.pid}") else self.wait()


class _ForkedWorker(process.Worker):
    """It is forked at its first order, which says whether it is to have torch or TensorRT."""

    sockets: Path

    def __init__(self, python, root: Path, gpu: str | None, log: Path, start) -> None:
        self._descriptors = contextlib.ExitStack()
        self._root = root
        self._log = log
        self._process = None

    def serve(self, order, *args):
        if self._process is None:
            lifeline, our_lifeline = os.pipe()
            self._descriptors.callback(os.close, our_lifeline)
            self._process = Fork("tensorrt" if "torch" in order["banned"] else "torch", self._root, self._log, lifeline)
            os.close(lifeline)
        return super().serve(order, *args)


class _Handler(socketserver.BaseRequestHandler):
    """Forks a worker. It answers with the worker's id, and later with its exit status."""

    def handle(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self.request, 65536, 4)
        pid = os.fork()
        if not pid:
            try:
                os.setsid()
                self.request.sendall(b"%d\n" % os.getpid())
                self.request.close()
                _become_worker(json.loads(message), descriptors)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            self.request.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_worker(request: dict, descriptors: list[int]) -> None:
    from enginebuild.core import worker

    *standard, lifeline = descriptors
    for number, descriptor in enumerate(standard):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["root"])
    if not request["call"]:
        worker.main(lifeline)
    try:
        library, name, folder = request["call"]
        sys.modules["tiny"].save(library, name, Path(folder))
        os._exit(0)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    """A process for each connection."""

    max_children = 1000
    request_queue_size = 128


def _export_once() -> None:
    """The exporters import most of their modules when they are first called."""
    import torch

    model = torch.nn.Linear(2, 2).eval()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (torch.ones(2, 2),), dynamic_shapes=shapes, dynamo=True, verbose=False)


def main(kind: str, address: str) -> None:
    gc.disable()
    for name in _IMPORTS[kind]:
        importlib.import_module(name)
    if kind == "torch":
        _export_once()
    gc.freeze()
    gc.set_threshold(400_000)
    gc.enable()
    _Server(address, _Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
