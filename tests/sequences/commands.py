"""The test's side of launcher.py."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.project import REPO, Run

_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456"
"""As core/process.py sets for its workers, which makes the builder much faster. A fork can't set it for itself."""


class Origin(NamedTuple):
    """What an engine was built from."""

    graph: str
    profiles: list[dict[str, list[int]]]
    capabilities: list[int]


class Launcher:
    """Runs commands of this repository's enginebuild, or of the one in the folder that $PRODUCT names."""

    def __init__(self, folder):
        self._folder = folder
        self._table = folder / "engines.jsonl"
        self._table.touch()
        self._lines = self._table.open()
        self._origins = {}
        env = {name: value for name, value in os.environ.items() if not name.startswith("ENGINEBUILD_")}
        env["PYTHONPATH"] = os.environ.get("PRODUCT", str(REPO))
        env["GLIBC_TUNABLES"] = _MALLOC
        env["ORT_DISABLE_TELEMETRY"] = "1"
        env["PYTHONHASHSEED"] = "0"
        env["OPENBLAS_NUM_THREADS"] = "1"
        env["CUDA_VISIBLE_DEVICES"] = ""
        command = [sys.executable, Path(__file__).with_name("launcher.py"), self._table]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def close(self):
        self._process.communicate()
        self._lines.close()

    def run(self, root, cache, args, kill=None):
        """`kill` is the arguments of launcher.kill_at."""
        out = self._folder / "out"
        err = self._folder / "err"
        request = {"root": root, "cache": cache, "args": args, "kill": kill, "out": out, "err": err}
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        code = int(self._process.stdout.readline())
        return Run(code, out.read_text(), err.read_text())

    def origin(self, digest):
        """None unless an engine step made this content."""
        for line in self._lines:
            engine, *origin = json.loads(line)
            self._origins[engine] = Origin(*origin)
        return self._origins.get(digest)
