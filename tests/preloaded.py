"""Run the real command and its workers in forks of Pythons that have done their imports already.

Imports take most of the time of a build of a tiny model. So a server does them once, and then forks for each request.
The fork takes the request's folder, environment and `sitecustomize`, and runs its command line as Python would.
Commands and workers have servers of their own, so a command has no numpy, and a worker no pydantic.

An isolated worker is always a new interpreter, since the tracer notes what it imports. So neither the user's code nor
torch runs in a fork. A server is a warm process in all else: see core/warm.py and core/forks.py.
"""

import atexit
import contextlib
import functools
import gc
import importlib.machinery
import itertools
import json
import os
import pkgutil
import random
import runpy
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path

import enginebuild
from enginebuild.core import forks, pool, process
from enginebuild.core.warm import ForkedProcess, WarmProcess

IMPORTS = {
    "command": "yaml filelock diskcache enginebuild.cli.* enginebuild.commands.* enginebuild.plan.* enginebuild.spec.*",
    "worker": "enginebuild.core.worker numpy.random onnxruntime enginebuild.accuracy.metrics.* enginebuild.graphs.* "
    "enginebuild.precision.* enginebuild.surgery.* enginebuild.trt.*",
}
"""What each kind of server imports. A name that ends in `.*` is a package with all its modules."""
TURNS = itertools.cycle(range(4))
"""Commands take turns among four servers, so that a key that depends on the seed of `hash` changes between them."""
ENVIRONMENTS = {"command": dict(os.environ), "worker": process._environment(gpu=None)}
"""For the variables that count only as a process starts, or as a library is imported."""


class Fork:
    """A fork of a server, with the part of Popen's interface that the pool uses.

    It is no ForkedProcess itself, as the pool gives those only one step.
    """

    def __init__(self, server, command, descriptor, stderr, cwd, env):
        """The fork gets a copy of `descriptor`: a worker its lifeline, and a command its socket to workers' server."""
        with tempfile.TemporaryFile("w+") as request:
            json.dump([command, str(cwd), env], request)
            request.seek(0)
            self._process = ForkedProcess(WarmProcess(server, size=0), stderr, descriptor, request.fileno())

    def __getattr__(self, name):
        return getattr(self._process, name)

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)


# In the test.


def run(command, cwd, env, timeout):
    """Run `python -m enginebuild ARGS...`. Returns its exit status, and what it printed on each stream."""
    with tempfile.TemporaryFile("w+") as err:
        fork = Fork(_server("command", next(TURNS)), command, _server("worker").fileno(), err, cwd, env)
        timer = threading.Timer(timeout, fork.send_signal, [signal.SIGKILL])
        timer.start()
        try:
            fork.stdin.close()
            with fork.stdout:
                out = fork.stdout.read().decode()
            code = fork.wait()
        finally:
            timer.cancel()
            fork.send_signal(signal.SIGKILL)
        err.seek(0)
        return code, out, err.read()


@functools.cache
def _server(kind, turn=0):
    """A socket to a server, which ends when that is closed."""
    ours, theirs = socket.socketpair()
    atexit.register(ours.close)
    command = [sys.executable, "-m", __name__, kind]
    env = {**ENVIRONMENTS[kind], "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
    with theirs:
        done = subprocess.run(command, stdin=theirs, cwd=Path(__file__).parents[1], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return ours


# In a server, and its forks.


def _serve(kind):
    for name in IMPORTS[kind].split():
        module = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for each in pkgutil.walk_packages(module.__path__, f"{module.__name__}."):
                importlib.import_module(each.name)
    sys.modules.pop("sitecustomize", None)
    gc.freeze()
    become = _become_command if kind == "command" else _become_worker
    forks._become_copy(socket.socket(fileno=os.dup(0)), (0, 1, 2), functools.partial(_run_and_exit, become))


def _run_and_exit(become, descriptor, request):
    """Start and end as an interpreter does."""
    code = 1
    try:
        with open(request) as file:
            sys.orig_argv, folder, env = json.load(file)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        tempfile.tempdir = None
        sys.path[:] = [folder, *dict.fromkeys(filter(None, env["PYTHONPATH"].split(os.pathsep) + sys.path[1:]))]
        found = importlib.machinery.PathFinder.find_spec("enginebuild")
        assert found.origin == enginebuild.__file__, "only a plain command can run another copy of enginebuild"
        become(descriptor)
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _become_command(server):
    _fork_workers(socket.socket(fileno=server))
    _python, _m, module, *sys.argv[1:] = sys.orig_argv
    site.execsitecustomize()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _become_worker(lifeline):
    _python, _c, program, *arguments, _their_lifeline = sys.orig_argv
    sys.argv = ["-c", *arguments, str(lifeline)]
    for seed in (sys.modules["numpy.random"].seed, sys.modules["onnxruntime"].set_seed):
        seed(random.getrandbits(31))  # or every worker would draw the same numbers
    site.execsitecustomize()
    exec(program, {"__name__": "__main__"})


def _fork_workers(server):
    """Have the pool ask `server` for each worker that is not isolated, and is for this interpreter."""
    this_thread = threading.local()
    run_order = pool.Pool.run

    def note_and_run(self, order, *rest, **keywords):
        this_thread.isolated = order["isolated"]
        return run_order(self, order, *rest, **keywords)

    def start(command, **options):
        if this_thread.isolated or command[0] != sys.executable:
            return subprocess.Popen(command, **options)
        return Fork(server, command, int(command[-1]), options["stderr"], options["cwd"], options["env"])

    pool.Pool.run = note_and_run
    process.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": start})


if __name__ == "__main__":
    _serve(sys.argv[1])
