"""One locked project for all these tests, and a registry for each."""

import shutil

import pytest

from enginebuild.commands.session import Options, Session
from enginebuild.core.report import Listener
from tests.models import ADA, AMPERE, linear, onnx_model
from tests.project import Project
from tests.registry import Registry

PORTABLE = {"builder": "tensorrt-rtx"}
TARGETS = {"ada": ADA, "ampere": AMPERE, "any": PORTABLE}
MODELS = {
    "m": onnx_model(precisions=["fp16"], targets={"ada": {"triton": {"name": "m"}}, "ampere": None, "any": None}),
    "big": onnx_model("big.onnx", precisions=["fp32"], targets=["ada"]),
}
BIG = "big/big.fp32.ada.engine"
"""It has 16 MiB, which is more than the buffers of a connection hold."""


@pytest.fixture(autouse=True)
def docker_folder(tmp_path, monkeypatch):
    """In place of the user's ~/.docker. It starts with no config."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.delenv("ENGINEBUILD_REMOTE", raising=False)
    return tmp_path / "docker"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The first release. Tests work in copies of it."""
    folder = tmp_path_factory.mktemp("released")
    project = Project(folder / "project", folder / "cache")
    project.write("m.onnx", linear())
    project.write("big.onnx", linear(width=2048))
    project.spec(MODELS, targets=TARGETS)
    project.run("lock", env={"CUDA_VISIBLE_DEVICES": ""})
    return project


@pytest.fixture
def ci(released, tmp_path):
    """A checkout of the first release, whose cache has the engines."""
    return released.clone(tmp_path / "ci")


@pytest.fixture
def host(released, tmp_path):
    """A serving host: the spec, the lock file and an empty cache."""
    project = Project(tmp_path / "host", tmp_path / "host-cache")
    for name in ("engines.yaml", "engines.lock"):
        shutil.copy(released / name, project / name)
    return project


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as running:
        yield running


class Recorder(Listener):
    """Keeps warnings, and calls `on_transfer` when bytes move."""

    def __init__(self, on_transfer=lambda done, total: None):
        self.warnings = []
        self._on_transfer = on_transfer

    def warn(self, words):
        self.warnings.append(words)

    def transfer(self, label, done, total):
        self._on_transfer(done, total)


@pytest.fixture
def call(monkeypatch):
    """Run a command's function on a project in this process, which is quicker than the command line."""

    def run(command, project, *args, listener=None, **options):
        monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", str(project.cache))
        with Session(project / "engines.yaml", Options(**options), listener or Recorder()) as session:
            return command(session, *args)

    return run
