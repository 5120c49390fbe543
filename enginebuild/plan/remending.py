"""Find another graph for one engine, which missed on a GPU although its graph had passed on the CPU.

The graph is first mended again. If that does not help, the builder may compute some operator wrongly. So the published
graph is then written with other operators wherever an equal rewrite exists, and may be mended again after that.

The published graph is shared by all targets, so it stays as it is. The new one is this engine's own.

The engine's entry lists the misses that led to it, in the manifest and in the lock file. From those a machine without
the GPU comes to the same graph, and never to the engine that is known to be wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import bounds
from enginebuild.common.bounds import Figure, Limits
from enginebuild.common.precisions import UNCONVERTED
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.task import Recipe
from enginebuild.errors import StepError, Unavailable
from enginebuild.plan import adaptations, tolerances
from enginebuild.store import digests

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.outputs.formats import GpuMiss, GraphSummary
    from enginebuild.plan.engine import EngineTasks
    from enginebuild.plan.graph import Checked, GraphResult

MAX_ROUNDS = 3
"""How often one engine's graph is mended again."""

_KEEP_NODES = "Name sensitive nodes in `convert.keep_fp32`, or relax the bound if such a loss is acceptable."
_FROM_ONNX = (
    "Under `--from onnx` the graph can't be mended for this GPU. Run `enginebuild lock` without that flag on a machine "
    "that has both the GPU and the model. Or name sensitive nodes in `convert.keep_fp32`, and lock the graph again."
)
_USE_LOCKED = "Restore the lock file's engine with `enginebuild make --locked`, or build with -B on that GPU."


class NotMended(StepError):
    """There is no further graph to try. The message says why, and what to do."""


class Candidate(NamedTuple):
    """A graph to build an engine from: the published one, or one that was mended or rewritten for this engine."""

    result: GraphResult
    summary: GraphSummary
    measured: contracts.Measured | None
    """On the CPU."""
    aim: Limits | None
    """What it was mended to, if that is tighter than the spec."""
    misses: list[GpuMiss]
    """Those of the candidates that led to it."""

    @property
    def is_rewritten(self) -> bool:
        return _is_rewritten(self.misses)

    @property
    def attempt(self) -> str:
        """The `attempt` of its steps. It is the same whether a miss was measured or was on record."""
        return _attempt(self.misses)


def past_recorded_misses(engine: EngineTasks, graph: Checked) -> Recipe[Candidate]:
    """The first candidate whose engine is not known to miss. Raises an error if it can't be had."""
    candidate = _published(graph)
    builder = engine.builder
    can_measure = bool(builder.gpus) and not builder.foreign and not engine.model_tasks.check_idle
    on_record = engine.history.gpu_misses(engine.path, can_measure)
    if engine.variant:
        on_record = on_record + engine.variant.known_misses
    while on_record:
        build = _build_digest(engine, graph, candidate)
        miss = next((each for each in on_record if each["build"] == build), None)
        if miss is None or not (miss.get("problem") or _still_missing(engine, miss)):
            break
        known = f"the engine of this graph is known to miss on {miss['gpu']}: {_describe(engine, miss)}"
        if miss.get("rewritten"):
            other = yield from _with_equal_rewrites(engine, graph, candidate._replace(misses=[miss]))
            if other is None:
                raise StepError(f"{known}\nThe rewrites that cured that can't be made here. {_USE_LOCKED}")
            candidate = other
            continue
        if candidate.measured is None:
            flag = "--from onnx" if engine.graph.locked else "--no-check"
            fix = "Build without that flag, or restore the lock file's engine with `enginebuild make --locked`."
            raise Unavailable(f"{known}\nUnder `{flag}` the graph can't be mended again. {fix}")
        try:
            candidate = yield from mend(engine, graph, candidate, miss)
        except NotMended as error:
            if can_measure and _is_only_parts(_still_missing(engine, miss)):
                break  # verifying it will warn of the part
            raise StepError(f"{known}\n{error}") from None
    return candidate


def miss_of(
    engine: EngineTasks, graph: Checked, candidate: Candidate, gpu: str, measured: contracts.Measured
) -> GpuMiss | None:
    """The figures of a candidate's engine that mending may help. None if there are none, or if it gave NaN or such."""
    if "errors" not in measured or measured["problems"]:
        return None
    limits = tolerances.limits(engine.model, engine.precision, measured)
    on_cpu = candidate.measured
    incurable = {part.output for part in limits.destroyed_parts({**measured, "parts": _parts(on_cpu)})}
    values: dict[str, dict[str, float]] = {}
    for figure in limits.figures(measured):
        if not figure.holds and not (figure.metric == bounds.PART_L2 and figure.output in incurable):
            values.setdefault(figure.output, {})[figure.metric] = figure.value
    return {"build": _build_digest(engine, graph, candidate), "gpu": gpu, "values": values} if values else None


def mend(engine: EngineTasks, graph: Checked, last: Candidate, miss: GpuMiss) -> Recipe[Candidate]:
    """The candidate after `last`, which has passed its check on the CPU. Raises NotMended if there is none."""
    missed = _still_missing(engine, miss)
    aim = _aim(engine, last, missed)
    misses = [*last.misses, miss]
    step = engine.graph.mend_step(graph, aim)
    step.name = engine.named("mend")
    step.attempt = _attempt(misses)
    step.first_reason = f"on {miss['gpu']}, {_describe(engine, miss)}"
    if _is_only_parts(missed):
        step.failure = None
        step.setback = lambda facts: None if _saves_parts(facts) else "no choice of nodes saves the hidden part"
    try:
        mended = yield from step.result()
    except StepError as error:
        raise NotMended(f"To make up for that, it needs tighter bounds on the CPU, and {error}.") from None
    nothing_more = NotMended(f"Mending finds nothing more to keep. {_KEEP_NODES}")
    if mended.files == last.result.files or (_is_only_parts(missed) and not _saves_parts(mended.facts)):
        raise nothing_more
    measured = yield from engine.graph.measure(mended, graph.reference, engine.named("check"), f"{step.attempt}-mend")
    summary: GraphSummary = {
        "rewrites": graph.summary["rewrites"],
        "kept": mended.facts["kept"],
        "share": mended.facts["share"],
        "check": engine.graph.verdict(measured, graph.prepared, graph.reference),
    }
    candidate = Candidate(mended, summary, measured, aim, misses)
    if not last.is_rewritten:
        return candidate
    other = yield from _with_equal_rewrites(engine, graph, candidate)
    if other is None or other.result.files == last.result.files:
        raise nothing_more
    return other


def rewrite(
    engine: EngineTasks, graph: Checked, last: Candidate, gpu: str, measured: contracts.Measured
) -> Recipe[Candidate | None]:
    """The candidate after `last`, whose engine is wrong and can't be mended. None if there is nothing to try.

    Any mending so far was for a fault that it could not cure, so it is dropped, with the misses that it added.
    """
    if last.is_rewritten:
        return None
    miss = last.misses[0] if last.misses else miss_of(engine, graph, last, gpu, measured)
    if miss is None:
        miss = {"build": _build_digest(engine, graph, last), "gpu": gpu, "values": {}}
        miss["problem"] = tolerances.misses(engine.model, engine.precision, measured)[0]
    candidate = _published(graph)._replace(misses=[{**miss, "rewritten": True}])
    return (yield from _with_equal_rewrites(engine, graph, candidate))


def _published(graph: Checked) -> Candidate:
    return Candidate(graph.result, graph.summary, graph.measured, aim=None, misses=[])


def _with_equal_rewrites(engine: EngineTasks, graph: Checked, candidate: Candidate) -> Recipe[Candidate | None]:
    """The candidate with its graph rewritten. None if no rewrite applies, or if the result misses on the CPU."""
    miss = candidate.misses[0]
    attempt = f"{candidate.attempt}-rewrite"
    params: contracts.AdaptParams = {"refused": {"nodes": [], "operators": []}, "after_miss": True}
    reason = f"on {miss['gpu']}, {_describe(engine, miss)}"
    adapted = yield from adaptations.adapt(engine, candidate.result, params, attempt, reason)
    if adapted is None:
        return None
    try:
        measured = yield from engine.graph.measure(adapted, graph.reference, engine.named("check"), attempt)
        check = engine.graph.verdict(measured, graph.prepared, graph.reference)
    except StepError:
        return None
    summary = candidate.summary.copy()
    adaptations.add_to(summary, adapted.facts, engine.precision, check)
    return candidate._replace(result=adapted, summary=summary, measured=measured)


def _aim(engine: EngineTasks, last: Candidate, missed: list[Figure]) -> Limits:
    """The limits to mend to. Raises NotMended if mending can't help."""
    if engine.precision == UNCONVERTED:
        raise NotMended("")
    if engine.graph.locked:
        raise NotMended(_FROM_ONNX)
    if not last.measured or "errors" not in last.measured:
        raise NotMended(f"The graph was not measured on the CPU, so it can't be mended. {_KEEP_NODES}")
    if sum(not miss.get("rewritten") for miss in last.misses) >= MAX_ROUNDS:
        raise NotMended(f"It was mended and built again {MAX_ROUNDS} times. {_KEEP_NODES}")
    spec = tolerances.limits(engine.model, engine.precision, last.measured)
    from enginebuild.plan import aiming

    aim = aiming.tighter(spec, last.aim or spec, last.measured, missed)
    if aim == (last.aim or spec):
        raise NotMended(f"The CPU shows no loss that mending could shrink. {_KEEP_NODES}")
    return aim


def _still_missing(engine: EngineTasks, miss: GpuMiss) -> list[Figure]:
    """The figures of a miss that do not hold by the spec as it is now."""
    values = miss["values"]
    limits = tolerances.limits_of(engine.model, engine.precision, errors=values, outputs=values)
    figures = [
        Figure(output, metric, value, limits.bound(output, metric))
        for output, by_metric in values.items()
        for metric, value in by_metric.items()
    ]
    return [figure for figure in figures if not figure.holds]


def _describe(engine: EngineTasks, miss: GpuMiss) -> str:
    figures = _still_missing(engine, miss)
    if not figures:
        return miss.get("problem", "")
    figure = figures[0]
    value = bounds.number(figure.value, figure.bound)
    return f"{figure.metric} of {figure.output!r} is {value}, and must be {bounds.describe(figure.bound)}"


def _build_digest(engine: EngineTasks, graph: Checked, candidate: Candidate) -> str:
    """It stands for the engines of a candidate, of which no two have the same bytes."""
    params = engine.build_params(graph, candidate.result)
    return digests.of_json([candidate.result.files, params, engine.builder.tools])


def _attempt(misses: list[GpuMiss]) -> str:
    if _is_rewritten(misses):
        return f"rewritten-{len(misses)}"
    return f"after-miss-{len(misses)}" if misses else ""


def _is_rewritten(misses: list[GpuMiss]) -> bool:
    return any(miss.get("rewritten") for miss in misses)


def _is_only_parts(missed: list[Figure]) -> bool:
    return all(figure.metric == bounds.PART_L2 for figure in missed)


def _saves_parts(facts: contracts.MendFacts) -> bool:
    return "failed" not in facts and not facts.get("gave_up_parts")


def _parts(measured: contracts.Measured | None) -> dict[str, contracts.PartError]:
    return measured.get("parts", {}) if measured else {}
