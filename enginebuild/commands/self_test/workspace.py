"""A temporary project with a cache of its own, so that the self-test neither reads nor changes the user's."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.commands.make import Make, Outcome
from enginebuild.commands.session import Options, Session
from enginebuild.common.gpu import Gpu
from enginebuild.core.report import Listener, Report, StepListener
from enginebuild.core.runner import Runner
from enginebuild.core.step import Name, Step
from enginebuild.core.toolchain import Python
from enginebuild.plan import kinds
from enginebuild.store.local import Store
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.diagnosis.self_test.load import LoadFacts, LoadParams

_TIMEOUT_SECONDS = 300
"""For each step, so that a hang becomes a failed case."""


class Workspace(Listener):
    """Runs builds and single steps in one folder, and collects their warnings. Get one from `temporary_workspace`."""

    def __init__(self, root: Path, python: Python) -> None:
        self.root = root
        self.cache = root / "cache"
        self.project = root / "project"
        self.project.mkdir()
        self.warnings: list[str] = []
        self._python = python
        self._store = Store(self.cache, self.warn)
        self._runner = Runner(self.project, self._store)
        """Its workers have served no build, so an engine is loaded as in a serving process."""
        self._has_graphs = False

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def close(self) -> None:
        self._runner.pool.close()
        self._store.close()

    def write_graphs(self) -> None:
        """Raises Unavailable if the packages that a build needs are not installed."""
        if not self._has_graphs:
            kinds.versions(self._python, kinds.PREPARE.tools)
            self._run("graphs", {}, gpu=None)
            self._has_graphs = True

    def make(self, name: str, models: Mapping[str, object], target: Mapping[str, object], verify: bool) -> Outcome:
        """Write the spec `name`, and build all of it. With `verify`, an engine that is not verified is a failure."""
        self._runner.pool.retire_idle()  # it frees the GPU, and keeps two builders out of one process
        targets = {"test": target}
        defaults = {"timeout": f"{_TIMEOUT_SECONDS}s"}
        spec = {"version": 1, "output": name, "targets": targets, "defaults": defaults, "models": models}
        path = self.project / f"{name}.yaml"
        path.write_text(json.dumps(spec), "utf-8")  # JSON is YAML
        with Session(
            path, Options(warn_of_speed=False, keep_going=True, require_verified=verify, remote=""), self
        ) as session:
            outcome = Make(session).run()
        for report in outcome.reports:
            self.warnings += report.warnings
        return outcome

    def load(self, params: "LoadParams", gpu: Gpu) -> "Result[LoadFacts]":
        """Load and call an engine in a worker. Raises StepError, also if the worker crashes."""
        return self._run("load", params, gpu)

    def _run(self, module: str, params: Mapping[str, object], gpu: Gpu | None) -> Result[Any]:
        step: Step[object] = Step(f"enginebuild.diagnosis.self_test.{module}", 1, self._python, {}, params, {})
        step.banned = ("torch",)
        step.gpus = (gpu.uuid,) if gpu else ()
        step.timeout = _TIMEOUT_SECONDS
        nobody = StepListener(Listener(), Report(Name(module, "")))
        return self._runner.run(step, self._store.log(module), nobody).result


@contextlib.contextmanager
def temporary_workspace(python: Python, gpus: list[Gpu]) -> Iterator[Workspace]:
    """Builds and their workers find the cache and the GPUs through the environment, so that is changed meanwhile."""
    with tempfile.TemporaryDirectory(prefix="enginebuild-self-test-", ignore_cleanup_errors=True) as folder:
        workspace = Workspace(Path(folder).resolve(), python)
        variables = {"ENGINEBUILD_CACHE_DIR": str(workspace.cache)}
        if len(gpus) > 1:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[0].uuid
        with contextlib.closing(workspace), _environment(variables):
            yield workspace


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
