"""The task that a model has for each target with `triton`: its folder in that target's model repository."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common.filenames import TRITON_CONFIG
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.task import Recipe, Task
from enginebuild.outputs.artifact import Artifact, triton_folder, triton_path
from enginebuild.plan import kinds
from enginebuild.plan.engine import EngineTasks
from enginebuild.plan.verifying import Verified

if TYPE_CHECKING:
    from enginebuild.common.contracts import PackageParams
    from enginebuild.common.settings import TritonSettings


class Packaged(NamedTuple):
    """The value of a package task."""

    engine: Verified
    config: str
    """The digest of config.pbtxt."""
    earlier: dict[int, str]
    """The digest of each earlier version that is kept."""
    warnings: list[str]


class TritonTasks:
    """The task behind one Triton model: an engine, and its config.pbtxt."""

    def __init__(self, engine: EngineTasks, settings: TritonSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.name = engine.named("package")
        self.path = triton_path(engine.target, settings)
        self.task = Task(self.name, (engine.task,), self._package, warnings=lambda packaged: packaged.warnings)

    def artifact(self, packaged: Packaged) -> Artifact:
        engine = self.engine.artifact(packaged.engine)
        beside = {f"{triton_folder(self.engine.target, self.settings)}/{TRITON_CONFIG}": packaged.config}
        for version, digest in sorted(packaged.earlier.items()):
            beside[triton_path(self.engine.target, self.settings, version)] = digest
        return Artifact(self.path, "triton", self.name, engine.sha256, beside, engine.details)

    def _package(self, verified: Verified) -> Recipe[Packaged]:
        engine = self.engine
        graph = verified.built.graph
        signature = verified.built.result.facts
        params: PackageParams = {
            "name": self.settings["name"],
            "config": self._config(),
            "builder": engine.builder.name,
            "inputs": graph.result.facts["inputs"],
            "outputs": graph.result.facts["outputs"],
            "tensors": {"inputs": signature["inputs"], "outputs": signature["outputs"]},
            "shape_tensors": [name for name, feed in engine.model_tasks.feeds.items() if "values" in feed],
            "profiles": list(engine.profiles(graph).values()),
        }
        step = engine.model_tasks.step(kinds.PACKAGE, params, {})
        step.aliases = engine.aliases(graph)
        result = yield from step.result()
        if "keep" not in self.settings:
            return Packaged(verified, result.files[TRITON_CONFIG], {}, [])
        from enginebuild.outputs import earlier_versions

        history = engine.history
        details = engine.artifact(verified).details
        earlier = earlier_versions.choose(self.settings, details, history.triton_entries(self.path), history.has_file)
        return Packaged(verified, result.files[TRITON_CONFIG], earlier.kept, earlier.warnings)

    def _config(self) -> dict[str, object]:
        """Left to itself, Triton serves only the highest version."""
        if "keep" not in self.settings:
            return self.settings["config"]
        return {"version_policy": {"latest": {"num_versions": self.settings["keep"]}}, **self.settings["config"]}
