"""The tasks that a model has for each precision and target: engine and verify.

Their recipes are in building.py, verifying.py and remending.py.
This module makes the steps of TensorRT that they take.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Protocol

from enginebuild.common import precisions
from enginebuild.common.filenames import ENGINE, KERNELS, MODEL
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Task
from enginebuild.errors import Unavailable
from enginebuild.outputs.artifact import Artifact, engine_path
from enginebuild.plan import budget, building, verifying
from enginebuild.plan.graph import Checked, GraphTasks
from enginebuild.plan.machine import Builder, NoBuilder

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.common.shapes import Profile
    from enginebuild.core.journal import JournalEntry
    from enginebuild.core.toolchain import Python
    from enginebuild.outputs.formats import ArtifactEntry, Chosen, Details, GpuMiss
    from enginebuild.plan.building import Built
    from enginebuild.plan.graph import GraphResult
    from enginebuild.plan.kinds import Facts, Kind, Params
    from enginebuild.plan.verifying import Verified
    from enginebuild.store.result import Result

_GIB_PER_STEP = 2
"""Of a shared GPU's memory: a context of CUDA's, and a modest engine. A step that does not fit runs again alone."""


class EarlierChoices(NamedTuple):
    """The variant that the lock file has for an engine of `best`, and the one that the manifest has."""

    locked: Chosen | None
    published: Chosen | None


class OfVariant(NamedTuple):
    """What sets the engine of one of `best`'s variants apart. It is verified without being timed."""

    name: str
    label: str
    published: Checked
    """The graph that it is a variant of. All variants are verified against that graph's references."""
    known_misses: list[GpuMiss]
    """Misses on a GPU beyond those that the history has."""


class History(Protocol):
    """What earlier builds found. See commands/session.py."""

    def recall(self, step_id: str) -> JournalEntry | None:
        """What a step last came to in this output folder."""

    def has_same_inputs(self, entry: JournalEntry, python: Python) -> bool:
        """Whether the user's code and files that a step read are as they were."""

    def gpu_misses(self, path: str, can_measure: bool) -> list[GpuMiss]:
        """The misses on a GPU that led to the engine at `path`."""

    def earlier_choices(self, path: str) -> EarlierChoices:
        """What `best` last came to at `path`."""

    def size_of(self, digest: str) -> int:
        """The bytes of a file that a step has made. Raises Lost."""

    def triton_entries(self, path: str) -> list[ArtifactEntry]:
        """The former entries of the Triton model at `path`, whatever their version."""

    def has_file(self, digest: str) -> bool:
        """Whether the file with a digest is in the output folder, the cache or the remote."""


class EngineTasks:
    """The tasks behind one engine: one model in one precision for one target."""

    def __init__(
        self,
        graph: GraphTasks,
        target: str,
        builder: Builder | Unavailable,
        history: History,
        require_verified: bool,
        variant: OfVariant | None = None,
    ) -> None:
        self.graph = graph
        self.model_tasks = graph.model_tasks
        self.model = graph.model
        self.precision = graph.precision
        self.label = variant.label if variant else graph.label
        """As `GraphTasks.label`."""
        self.target = target
        self.settings = self.model.builds[target]
        self.name = self.named("engine")
        self.path = engine_path(self.model.name, self.label, target)
        self.history = history
        self.require_verified = require_verified
        self.variant = variant
        if isinstance(builder, Builder) and builder.needs_gpu:
            reason = precisions.unsupported(self.precision, builder.gpus[0].sm)
            builder = NoBuilder(target, reason) if reason else builder
        elif isinstance(builder, Builder) and not builder.capabilities:
            reason = precisions.unportable(self.precision)
            builder = NoBuilder(target, reason) if reason else builder
        self._builder = builder
        self.unavailable = builder if isinstance(builder, Unavailable) else None
        """Why this machine can't build it."""
        self.build_task = Task(
            self.name, (graph.task,), partial(building.build, self), cost=30, blocked=self.unavailable
        )
        idle = self.model_tasks.check_idle if isinstance(builder, Builder) and builder.gpus else verifying.NO_GPU
        self.task = Task(
            self.named("verify"),
            (self.build_task,),
            partial(budget.verify_within_budget, self),
            cost=3,
            idle=idle,
            warnings=lambda verified: verified.warnings,
        )

    @property
    def builder(self) -> Builder:
        if isinstance(self._builder, Unavailable):
            raise self._builder
        return self._builder

    @property
    def resolved(self) -> EngineTasks:
        """The tasks that the engine was built by, once `task` is done. They are others only for `best`."""
        return self

    @property
    def most_on_gpu(self) -> int:
        """How many steps may be on the GPU at once while one of this engine's steps runs there."""
        if self.builder.python.node:  # Ray gives each step a GPU of its own
            return 1
        options = self.settings.options
        if options.get("weight_streaming") or "WEIGHT_STREAMING" in options.get("flags", []):
            return 1  # it takes whatever memory is free, and its speed depends on that
        return max(1, self.builder.gpus[0].memory_gib // _GIB_PER_STEP)

    def named(self, kind: str) -> Name:
        """The name of this engine's step of some kind."""
        return Name(kind, self.model.name, self.label, self.target)

    def profiles(self, graph: Checked) -> dict[str, Profile]:
        return graph.prepared.profiles[self.target]

    def aliases(self, graph: Checked) -> dict[str, str]:
        """The spec's names for the parameters of its steps."""
        profiles = {f"profiles.{index}": f"profiles.{name}" for index, name in enumerate(self.profiles(graph))}
        return {"inputs": "", "may_adapt": "", "feeds": "inputs", **profiles}

    def artifact(self, verified: Verified) -> Artifact:
        built = verified.built
        builder = self.builder
        details: Details = {
            "inputs": built.result.facts["inputs"],
            "outputs": built.result.facts["outputs"],
            "profiles": self.profiles(built.graph),
            "builder": builder.name,
            "builder_version": builder.version,
            "platform": builder.python.platform,
            "gpu": builder.gpu,
            "options": self.settings.options,
            "onnx_sha256": built.graph.result.files[MODEL],
            "rewrites": built.summary["rewrites"],
            "kept": built.summary["kept"],
            "share": built.summary["share"],
            "check": built.summary["check"],
            "verified": "reason" not in verified.verification,
            "verification": verified.verification,
        }
        if built.candidate.misses:
            details["gpu_misses"] = built.candidate.misses
        beside = {f"{self.path}.cache": verified.files[KERNELS]} if KERNELS in verified.files else {}
        return Artifact(self.path, "engine", self.name, built.result.files[ENGINE], beside, details)

    def build_params(self, graph: Checked, model: GraphResult) -> contracts.EngineParams:
        """For a step that builds `model`, which is the graph itself or what `mend` and `adapt` made of it."""
        feeds = self.model_tasks.feeds  # a builder needs their `values`, and not the `range` of random inputs
        return {
            "builder": self.builder.name,
            "profiles": list(self.profiles(graph).values()),
            "inputs": model.facts["inputs"],
            "feeds": {name: {"values": feed["values"]} for name, feed in feeds.items() if "values" in feed},
            "capabilities": self.builder.capabilities,
            "options": self.settings.options,
        }

    def build_step(self, kind: Kind[Params, Facts], params: Params, graph: Checked, model: GraphResult) -> Step[Facts]:
        options = self.settings.options
        files = list(options.get("plugins", []))
        if "timing_cache" in options:
            from enginebuild.common import timing_label

            files.append(options["timing_cache"])
            label = timing_label.path_of(options["timing_cache"])
            if (self.model_tasks.machine.root / label).is_file():
                files.append(label.as_posix())
        return self.step(kind, params, graph, {"model": model}, files, on_gpu=self.builder.needs_gpu)

    def run_params(self, built: Built) -> contracts.RunParams:
        """For a step that runs the engine on a GPU."""
        return {
            "builder": self.builder.name,
            "profiles": list(self.profiles(built.graph).values()),
            "inputs": built.graph.result.facts["inputs"],
            "feeds": self.model_tasks.feeds,
            "plugins": self.settings.options.get("plugins", []),
            "foreign": self.builder.foreign,
        }

    def run_step(
        self, kind: Kind[Params, Facts], params: Params, built: Built, references: Mapping[str, Result[object]]
    ) -> Step[Facts]:
        plugins = self.settings.options.get("plugins", [])
        return self.step(kind, params, built.graph, {"engine": built.result, **references}, plugins, on_gpu=True)

    def context(self, graph: Checked) -> contracts.Context:
        """What its steps are told of it that is in no key."""
        context: contracts.Context = {
            "model": self.model.name,
            "precision": self.label,
            "target": self.target,
            "version": self.builder.version,
            "profile_names": list(self.profiles(graph)),
        }
        if self.variant:
            context["kernels"] = self.variant.name
        return context

    def step(
        self,
        kind: Kind[Params, Facts],
        params: Params,
        graph: Checked,
        inputs: Mapping[str, Result[object]],
        files: list[str],
        on_gpu: bool,
    ) -> Step[Facts]:
        """Any step that loads this engine's builder. `files` are those of the user's that it reads."""
        builder = self.builder
        card = builder.gpus[0] if on_gpu else None
        tools = builder.tools | {"gpu": card.identity} if card else builder.tools
        step = kind.step(builder.python, params, inputs, tuple(f"file:{file}" for file in files), tools)
        step.context = {**self.context(graph), "gpu": card.to_json() if card else None}
        step.aliases = self.aliases(graph)
        step.gpus = tuple(each.uuid for each in builder.gpus) if card else ()
        step.isolated = bool(self.settings.options.get("plugins"))  # a plugin can't be unloaded
        step.timeout = self.settings.timeout
        return step
