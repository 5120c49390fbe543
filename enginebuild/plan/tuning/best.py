"""The tasks behind an engine of `best`: choose a variant, build it, and verify it.

Targets may choose differently, so the graph that is published for `best` is the one that all variants start from.

The choice is the result of a step that the parent computes, so the cache, the remote and the lock file keep it as they
keep an engine. Its key has the graph, the spec's settings, the builder and the model of GPU. The data is not in it:
a choice stands for as long as its engine passes on the data as it is now.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common.filenames import MODEL
from enginebuild.common.precisions import BEST, UNCONVERTED
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import Step
from enginebuild.core.task import Abandon, Recipe, Task
from enginebuild.core.trials import Trials
from enginebuild.errors import Error, StepError, Unavailable
from enginebuild.plan import budget, building
from enginebuild.plan.engine import EngineTasks
from enginebuild.plan.graph import Checked, GraphTasks
from enginebuild.plan.tuning import making, search
from enginebuild.plan.tuning.variants import Variant
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.outputs.artifact import Artifact
    from enginebuild.outputs.formats import Choice, LockRecord
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import History
    from enginebuild.plan.machine import Builder
    from enginebuild.plan.model import ModelTasks
    from enginebuild.plan.verifying import Verified

_ANY_GPU = "any"
"""A choice is also kept under this name, for machines that can build the target's engines and have no GPU."""


class Flags(NamedTuple):
    """The flags of `make` that bear on `best`."""

    require_verified: bool
    force: bool
    skip_unavailable: bool


def graph_tasks(model_tasks: ModelTasks, locked: LockRecord | None) -> GraphTasks:
    """The graph that is published for `best`. It is the prepared graph, with no precision written into it."""
    model = making.held_as_best(model_tasks.model, UNCONVERTED)._replace(convert={})
    return GraphTasks(model_tasks, UNCONVERTED, locked, BEST, model)


class BestTasks(EngineTasks):
    """As EngineTasks, with a task before them that chooses the variant."""

    def __init__(
        self,
        graph: GraphTasks,
        target: str,
        builder: Builder | Unavailable,
        history: History,
        flags: Flags,
    ) -> None:
        super().__init__(graph, target, builder, history, flags.require_verified)
        self._flags = flags
        self._winner: EngineTasks = self
        self.tune_task = Task(self.named("tune"), (graph.task,), self._choose, cost=60, blocked=self.unavailable)
        self.build_task = Task(self.name, (graph.task, self.tune_task), self._build, blocked=self.unavailable)
        plain = self.task
        self.task = Task(plain.name, (self.build_task,), self._verify, idle=plain.idle, warnings=plain.warnings)

    @property
    def resolved(self) -> EngineTasks:
        return self._winner

    def artifact(self, verified: Verified) -> Artifact:
        made = self._winner.artifact(verified)
        made.details["onnx_sha256"] = self._published.result.files[MODEL]
        made.details["chosen"] = self._choice["chosen"]
        made.details["tried"] = self._choice["tried"]
        return made

    def _choose(self, published: Checked) -> Recipe[Result[Choice]]:
        gpu, known = yield from self._look_up(published)
        if known and (not self._can_search or (yield from self._still_passes(known.facts, published))):
            return (yield from self._choice_step(published, gpu).result())
        if not self._can_search:
            raise self._no_choice()
        if published.check["status"] != "passed":
            why = published.check["reason"]
            raise StepError(f"`best` needs the source model's outputs to compare with ({why}): name a precision")

        earlier = self.history.earlier_choices(self.path)
        last = known.facts["chosen"] if known else earlier.published or earlier.locked
        choice = yield from search.Search(self, published, Variant.of(last) if last else None).run()
        if not self.builder.needs_gpu:
            for_any = self._choice_step(published, _ANY_GPU, choice, replaces=known is not None)
            for_any.attempt = _ANY_GPU
            yield from for_any.result()
        step = self._choice_step(published, choice["chosen"]["gpu"], choice, replaces=known is not None)
        return (yield from step.result())

    @property
    def _can_search(self) -> bool:
        return bool(self.builder.gpus) and not self.builder.foreign and not self.model_tasks.check_idle

    def _look_up(self, published: Checked) -> Recipe[tuple[str, Result[Choice] | None]]:
        """The choice that holds here, if one has been made, and the GPU that it is kept under.

        The lock file's comes first, whichever GPU it was made on.
        """
        builder = self.builder
        earlier = self.history.earlier_choices(self.path)
        gpus = [earlier.locked["gpu"]] if earlier.locked else []
        if builder.gpus and not builder.foreign:
            gpus.append(builder.gpus[0].identity)
        else:
            gpus += [earlier.published["gpu"], _ANY_GPU] if earlier.published else [_ANY_GPU]
        if self._flags.force and self._can_search:
            return "", None
        for gpu in dict.fromkeys(gpus):
            step = self._choice_step(published, gpu)
            found = yield from step.peek()
            if not found:
                step.attempt = "in-the-remote"
                step.is_advice = True
                found = yield from step.result_if_any()
            if found:
                return gpu, found
        return "", None

    def _still_passes(self, choice: Choice, published: Checked) -> Recipe[bool]:
        """Whether the chosen variant is accurate enough on the data as it is now. Mostly the cache has the answer."""
        recipe = search.attempt(self, Variant.of(choice["chosen"]), published, may_miss=False)
        (ending,) = yield from Trials([recipe]).endings()
        if isinstance(ending, Error):
            return False
        assert ending.verified
        return not budget.excesses(ending.entrant.engine, ending.verified)

    def _no_choice(self) -> Exception:
        if not self.builder.gpus:
            why = "none is visible"
        elif self.builder.foreign:
            why = f"this machine has the {self.builder.gpus[0].name}"
        else:
            why = str(self.model_tasks.check_idle)
        message = (
            f"`best` is chosen by verifying and timing engines on the target's GPU, and {why}. No choice is cached or "
            "locked for this graph and these settings: run `enginebuild lock` where that GPU is, or name a precision"
        )
        return Abandon(message) if self._flags.skip_unavailable else Unavailable(message)

    def _choice_step(
        self, published: Checked, gpu: str, choice: Choice | None = None, replaces: bool = False
    ) -> Step[Choice]:
        """The step that hands on `choice`. Without one, it is only looked up."""
        model = self.model_tasks.model
        params = {
            "step": "tune",
            "profiles": self.profiles(published),
            "capabilities": self.builder.capabilities,
            "options": self.settings.options,
            "tune": self.settings.tune,
            "budget": self.settings.budget,
            "convert": model.convert,
            "tolerance": model.tolerance.get(BEST),
            "accuracy": model.accuracy.get(BEST),
            "compare": model.compare,
            "has_calibration": bool(model.calibration),
        }
        inputs: dict[str, Result[object]] = {"model": published.result}
        tools = self.builder.tools | {"gpu": gpu}
        step: Step[Choice] = Step("", search.FORMAT, self.model_tasks.machine.python(), tools, params, inputs)
        step.computed = Result({}, choice) if choice else None
        step.cache = "record" if choice else "only"
        step.replaces = replaces
        return step

    def _build(self, published: Checked, choice: Result[Choice]) -> Recipe[Built]:
        self._published = published
        self._choice = choice.facts
        variant = Variant.of(choice.facts["chosen"])
        self._winner = making.engine_tasks(self, variant, published, BEST, choice.facts["gpu_misses"])
        graph = yield from making.graph(self._winner, variant, published)
        return (yield from building.build(self._winner, graph))

    def _verify(self, built: Built) -> Recipe[Verified]:
        return budget.verify_within_budget(self._winner, built)
