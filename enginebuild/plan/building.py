"""The recipe of an engine task: build, and after a refusal, adapt the graph and build again.

Before a graph is mended, or its products are split, the same rounds are gone through with the parser alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from enginebuild.common import adapting, words
from enginebuild.common.filenames import ENGINE
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.task import Recipe
from enginebuild.errors import StepError
from enginebuild.plan import adaptations, kinds, remending, widening
from enginebuild.plan.graph import Checked
from enginebuild.plan.remending import Candidate

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.core.step import Step
    from enginebuild.outputs.formats import Check, GraphSummary
    from enginebuild.plan.engine import EngineTasks
    from enginebuild.plan.graph import GraphResult
    from enginebuild.store.result import Result

    Adapted = Result[contracts.AdaptFacts]
    Facts = TypeVar("Facts", contracts.EngineFacts, contracts.ParseFacts)

_RETIRED_PARAMS = ({"may_adapt": False}, {"may_adapt": True})
"""Release 91e2b92 had this in an engine's key, although it changes no engine."""

_BEFORE_MENDING = "before-mending"
"""The `attempt` of the steps that ask whether a builder takes a graph."""


class Built(NamedTuple):
    """The value of an engine task."""

    result: Result[contracts.EngineFacts]
    graph: Checked
    """The published graph, which all targets share."""
    candidate: Candidate
    summary: GraphSummary
    """What the manifest says of the graph that the builder was given, which later steps may have changed."""
    model: GraphResult
    """That graph itself."""

    @property
    def digest(self) -> str:
        """Of the engine's file."""
        return self.result.files[ENGINE]


def build(engine: EngineTasks, graph: Checked) -> Recipe[Built]:
    """Build the published graph, or what it was mended to if its engine is known to miss on a GPU."""
    candidate = yield from remending.past_recorded_misses(engine, graph)
    return (yield from build_candidate(engine, graph, candidate))


def build_candidate(engine: EngineTasks, graph: Checked, candidate: Candidate) -> Recipe[Built]:
    """Raises StepError, with the refusal, unless adapting helps."""
    suited, summary = yield from widening.checked_for_builder(engine, graph, candidate)

    offered: list[GraphResult] = []

    def step_for(model: GraphResult) -> Step[contracts.EngineFacts]:
        offered.append(model)
        step = engine.build_step(kinds.ENGINE, engine.build_params(graph, model), graph, model)
        step.name = engine.name
        step.retired_params = _RETIRED_PARAMS
        step.crash_advice = f"`enginebuild diagnose {engine.name.goal}` finds the few nodes that crash the builder."
        return step

    def check(adapted: Adapted) -> Recipe[Check]:
        measured = yield from engine.graph.measure(adapted, graph.reference, engine.named("check"), candidate.attempt)
        return engine.graph.verdict(measured, graph.prepared, graph.reference)

    def ask(model: GraphResult) -> Step[contracts.ParseFacts]:
        offered.append(model)
        return _parse_step(engine, graph, model)

    rounds: list[tuple[contracts.AdaptFacts, Check]] = []
    caveats: list[str] = []
    without_tf32 = adapting.must_split_products(engine.builder.name, engine.settings.options)
    if without_tf32:  # the other rewrites come first, since they would not recognise a split product
        _, rounds = yield from _until_taken(engine, suited, candidate.attempt, ask, check)
        suited = offered[-1]
        split = yield from adaptations.split_products(engine, suited, candidate.attempt)
        caveats = split.warnings
        if split.files:
            rounds.append((split.facts, (yield from check(split))))
            suited = split
    result, later_rounds = yield from _until_taken(engine, suited, candidate.attempt, step_for, check, without_tf32)
    for facts, verdict in rounds + later_rounds:
        adaptations.add_to(summary, facts, engine.precision, verdict)
    if caveats:
        summary["check"] = {**summary["check"], "caveats": [*summary["check"].get("caveats", []), *caveats]}
    return Built(result, graph, candidate, summary, offered[-1])


def may_take(engine: EngineTasks, graph: Checked, miss: str) -> Recipe[bool]:
    """Whether the builder takes a graph, adapted if need be, or can't be asked here. If not, a step has failed.

    `miss` is why the graph is to be mended.
    """
    if engine.unavailable:
        return True

    def step_for(model: GraphResult) -> Step[contracts.ParseFacts]:
        step = _parse_step(engine, graph, model)
        step.first_reason = miss
        step.is_advice = True
        return step

    try:
        yield from _until_taken(engine, graph.result, _BEFORE_MENDING, step_for)
    except StepError:
        return False
    return True


def _parse_step(engine: EngineTasks, graph: Checked, model: GraphResult) -> Step[contracts.ParseFacts]:
    step = engine.build_step(kinds.PARSE, engine.build_params(graph, model), graph, model)
    step.name = engine.named("parse")
    return step


def _until_taken(
    engine: EngineTasks,
    model: GraphResult,
    attempt: str,
    step_for: Callable[[GraphResult], Step[Facts]],
    check: Callable[[Adapted], Recipe[Check]] | None = None,
    without_tf32: bool = False,
) -> Recipe[tuple[Result[Facts], list[tuple[contracts.AdaptFacts, Check]]]]:
    """Give a graph to the builder, and adapt it after each refusal. If that does not help, the builder's step fails.

    Returns the builder's result and, if there is a `check`, what each round changed and how that was judged.

    prepare's fact `adaptable` is not consulted. It knows nothing of the conversion, and may be from an older release.
    """

    def offer(graph: GraphResult, is_final: bool = False) -> Recipe[Result[Facts]]:
        step = step_for(graph)
        step.attempt = attempt
        step.setback = _refused_operators
        if is_final:
            step.failure = _explanation
        return step.result()

    result = yield from offer(model)
    rounds = []
    without_widening = False
    for _ in range(adapting.MAX_ROUNDS):
        refusal = result.facts.get("refused")
        if refusal is None:
            break
        params = adapting.params(refusal, without_widening, without_tf32)
        adapted = yield from adaptations.adapt(engine, model, params, attempt)
        if adapted is None:
            break
        checked = (yield from check(adapted)) if check else None
        again = yield from offer(adapted)
        refused_again = again.facts.get("refused")
        without_widening = bool(refused_again and adapting.widened_in_vain(refusal, adapted.facts, refused_again))
        if not without_widening:
            model = adapted
            result = again
            if checked:
                rounds.append((adapted.facts, checked))
    if "refused" in result.facts:
        # The cache has this refusal. Asking for it again fails the step with its explanation and its log.
        result = yield from offer(model, is_final=True)
    return result, rounds


def _refused_operators(facts: contracts.ParseFacts) -> str | None:
    return f"TensorRT refused {words.few(facts['refused']['operators'])}" if "refused" in facts else None


def _explanation(facts: contracts.ParseFacts) -> str | None:
    return facts["refused"]["message"] if "refused" in facts else None
