"""A project in a temporary folder, driven through the real command."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests import preloaded

REPO = Path(__file__).parent.parent
BASE = "diskcache filelock fsspec pydantic pydantic-core pyyaml annotated-types typing-extensions typing-inspection"
PATIENCE = 900
"""Seconds, after which a command is taken to hang."""


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def steps(self):
        return {step["id"]: step for step in self.json["steps"]}

    def having(self, status):
        return {name for name, step in self.steps.items() if step["status"] == status}

    @property
    def built(self):
        return self.having("built")

    @property
    def error(self):
        return "\n".join(step["error"] for step in self.steps.values() if step["status"] == "failed")


class Project:
    plain = True
    """Whether `run` starts new interpreters, or the forks of preloaded.py. conftest.py sets it for each test."""

    def __init__(self, root, cache):
        self.root, self.cache = root, cache
        root.mkdir(parents=True, exist_ok=True)
        self.env = {
            **os.environ,
            "ENGINEBUILD_CACHE_DIR": str(cache),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
            "COLUMNS": "200",
        }
        for name in ("ENGINEBUILD_REMOTE", "GLIBC_TUNABLES", "PYTHONDONTWRITEBYTECODE"):
            self.env.pop(name, None)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, content):
        """Write text (dedented), bytes or an ONNX model."""
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).encode()
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        return path

    def spec(self, models, **rest):
        self.write("engines.yaml", yaml.safe_dump({"version": 1, **rest, "models": models}, sort_keys=False))

    def start(self, *args, env=None, **options):
        """Start the plain command, in a new interpreter."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(_command(args), cwd=self.root, env={**self.env, **(env or {})}, **pipes | options)

    def run(self, *args, code=0, env=None, plain=False):
        """Run a command, and assert its exit status unless `code` is None."""
        if plain or self.plain:
            process = self.start(*args, env=env)
            try:
                out, err = process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
            run = Run(process.returncode, out, err)
        else:
            run = Run(*preloaded.run(_command(args), self.root, {**self.env, **(env or {})}, PATIENCE))
        assert code in (None, run.code), f"exit {run.code}\n{run.err}\n{run.out}"
        return run

    def make(self, *args, **options):
        return self.run("make", "--json", *args, **options)

    @property
    def manifest(self):
        """The manifest's artifacts, by path."""
        document = json.loads((self / "build/manifest.json").read_text())
        return {artifact["path"]: artifact for artifact in document["artifacts"]}

    def python(self, program):
        """Run a program in the project's folder. This is how tests use torch, which they must not import."""
        rarely_collect = "import gc; gc.set_threshold(400_000)\n"  # as workers do, since torch makes many objects
        command = [sys.executable, "-B", "-c", rarely_collect + textwrap.dedent(program)]
        done = subprocess.run(command, cwd=self.root, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def clone(self, root, cache=None):
        """A fresh checkout: the same files with new times, and no outputs."""
        ignore = shutil.ignore_patterns("build", "__pycache__")
        shutil.copytree(self.root, root, symlinks=True, ignore=ignore, copy_function=shutil.copyfile)
        return Project(root, cache or self.cache)

    def digest(self, name):
        return hashlib.sha256((self / name).read_bytes()).hexdigest()

    def assert_sound(self):
        """Every artifact is up to date, and is what the manifest says."""
        assert self.manifest
        for path, entry in self.manifest.items():
            assert (entry["up_to_date"], entry["sha256"]) == (True, self.digest(f"build/{path}")), path

    def assert_nothing_to_do(self, *flags, env=None):
        before = self.manifest
        run = self.make(*flags, env=env)
        assert run.built | run.having("restored") == set()
        assert self.manifest == before

    def run_at_start(self, program, folder):
        """Have every process of later commands run `program` first. It is kept in the new `folder`."""
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(program)
        self.env["PYTHONPATH"] = f"{folder}{os.pathsep}{self.env['PYTHONPATH']}"

    @contextlib.contextmanager
    def edited(self, name, content):
        """Write a file, or with None remove it; afterwards, put back what was there."""
        path = self / name
        before = path.read_bytes() if path.exists() else None
        path.unlink() if content is None else self.write(name, content)
        try:
            yield
        finally:
            path.unlink() if before is None else path.write_bytes(before)


def _command(args):
    return [sys.executable, "-m", "enginebuild", *map(str, args)]


def bare_python(folder):
    """An interpreter with no packages, and the folder where they would go."""
    venv.create(folder, symlinks=sys.platform != "win32")
    return next(folder.glob("[bS]*/python*")), next(folder.glob("[lL]ib/**/site-packages"))


def base_install(folder):
    """An interpreter with only the packages that `pull` may need."""
    python, site = bare_python(folder)
    for name in BASE.split():
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(distribution.locate_file(top))
    return python


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")
