"""Make the tasks behind each artifact, once each, so that artifacts share what they have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from enginebuild.common.builders import RTX
from enginebuild.common.precisions import BEST
from enginebuild.errors import Unavailable
from enginebuild.plan import building, warm_ups
from enginebuild.plan.engine import EngineTasks
from enginebuild.plan.graph import GraphTasks
from enginebuild.plan.model import ModelTasks

if TYPE_CHECKING:
    from enginebuild.core.step import Name
    from enginebuild.core.task import Task
    from enginebuild.outputs.artifact import Artifact
    from enginebuild.outputs.formats import LockRecord
    from enginebuild.plan.engine import History
    from enginebuild.plan.machine import Builder, Machine
    from enginebuild.spec.resolved import Spec


class Output(Protocol):
    """An artifact that is yet to be made: GraphTasks, EngineTasks or TritonTasks."""

    @property
    def name(self) -> Name:
        """The step that the artifact is reported under."""

    @property
    def path(self) -> str:
        """From the output folder."""

    @property
    def task(self) -> Task[Any]:
        """The last of its tasks."""

    def artifact(self, value: Any, /) -> Artifact:
        """The artifact, given the value of `task`."""


class Planner:
    """Makes and remembers the tasks of one build."""

    def __init__(
        self,
        spec: Spec,
        machine: Machine,
        history: History,
        check: bool,
        require_verified: bool = False,
        locked_graph: Callable[[Name], LockRecord] | None = None,
        force: bool = False,
        skip_unavailable: bool = False,
    ) -> None:
        self._spec = spec
        self._machine = machine
        self._history = history
        self._check = check
        self._require_verified = require_verified
        self._force = force
        self._skip_unavailable = skip_unavailable
        self._locked_graph = locked_graph
        """Under `--from onnx`, gives the lock file's record of an engine's graph."""
        self.builders: dict[str, Builder | Unavailable] = {}
        """For each target that has been planned, its builder, or why this machine has none."""
        self._shared_files = warm_ups.shared_files(spec.models.values())
        self._models: dict[str, ModelTasks] = {}
        self._graphs: dict[tuple[str, str], GraphTasks] = {}

    def graph(self, name: Name) -> GraphTasks:
        """The graph of a name's model and precision."""
        assert name.precision
        if name.model not in self._models:
            model = self._spec.models[name.model]
            self._models[name.model] = ModelTasks(model, self._machine, self._check, self._shared_files)
        key = (name.model, name.precision)
        if key not in self._graphs:
            locked = self._locked_graph(name) if self._locked_graph else None
            if name.precision == BEST:
                from enginebuild.plan.tuning import best

                self._graphs[key] = best.graph_tasks(self._models[name.model], locked)
            else:
                self._graphs[key] = GraphTasks(self._models[name.model], name.precision, locked)
            builds = self._spec.models[name.model].builds
            targets = [target for target, settings in builds.items() if name.precision in settings.precisions]
            self._graphs[key].only_for_rtx = {self._spec.targets[target].builder for target in targets} == {RTX}
        return self._graphs[key]

    def engine(self, name: Name) -> EngineTasks:
        assert name.target
        if name.target not in self.builders:
            self.builders[name.target] = self._machine.builder_or_reason(self._spec.targets[name.target])
        builder = self.builders[name.target]
        graph = self.graph(name)
        if name.precision != BEST:
            return EngineTasks(graph, name.target, builder, self._history, self._require_verified)
        from enginebuild.plan.tuning import best

        flags = best.Flags(self._require_verified, self._force, self._skip_unavailable)
        return best.BestTasks(graph, name.target, builder, self._history, flags)

    def outputs(self, engines: list[EngineTasks]) -> list[Output]:
        """The engines, each after its graph and before its Triton model. Their graphs learn who is to build them."""
        found: dict[str, Output] = {}
        for engine in engines:
            engine.graph.builders[engine.target] = partial(building.may_take, engine)
            found[engine.graph.path] = engine.graph
            found[engine.path] = engine
            triton = engine.settings.triton
            if triton and triton["precision"] == engine.label:
                from enginebuild.plan.triton import TritonTasks

                served = TritonTasks(engine, triton)
                found[served.path] = served
        return list(found.values())
