"""Mend a graph again for one engine, which missed on a GPU although the graph had passed on the CPU.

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
from enginebuild.plan import tolerances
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


class NotMended(StepError):
    """There is no further graph to try. The message says why, and what to do."""


class Candidate(NamedTuple):
    """A graph to build an engine from: the published one, or one that was mended for this engine."""

    result: GraphResult
    summary: GraphSummary
    measured: contracts.Measured | None
    """On the CPU."""
    aim: Limits | None
    """What it was mended to, if that is tighter than the spec."""
    misses: list[GpuMiss]
    """Those of the candidates before it."""

    @property
    def attempt(self) -> str:
        """The `attempt` of its steps. It is the same whether a miss was measured or was on record."""
        return _attempt(self.misses)


def past_recorded_misses(engine: EngineTasks, graph: Checked) -> Recipe[Candidate]:
    """The first candidate whose engine is not known to miss. Raises an error if it can't be had."""
    candidate = Candidate(graph.result, graph.summary, graph.measured, aim=None, misses=[])
    builder = engine.builder
    can_measure = bool(builder.gpus) and not builder.foreign and not engine.model_tasks.check_idle
    on_record = engine.history.gpu_misses(engine.path, can_measure)
    if engine.variant:
        on_record = on_record + engine.variant.known_misses
    while on_record:
        build = _build_digest(engine, graph, candidate)
        miss = next((each for each in on_record if each["build"] == build), None)
        if miss is None or not _still_missing(engine, miss):
            break
        known = f"the engine of this graph is known to miss on {miss['gpu']}: {_describe(engine, miss)}"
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
    if mended.files == last.result.files or (_is_only_parts(missed) and not _saves_parts(mended.facts)):
        raise NotMended(f"Mending finds nothing more to keep. {_KEEP_NODES}")
    measured = yield from engine.graph.measure(mended, graph.reference, engine.named("check"), f"{step.attempt}-mend")
    summary: GraphSummary = {
        "rewrites": graph.summary["rewrites"],
        "kept": mended.facts["kept"],
        "share": mended.facts["share"],
        "check": engine.graph.verdict(measured, graph.prepared, graph.reference),
    }
    return Candidate(mended, summary, measured, aim, misses)


def _aim(engine: EngineTasks, last: Candidate, missed: list[Figure]) -> Limits:
    """The limits to mend to. Raises NotMended if mending can't help."""
    if engine.precision == UNCONVERTED:
        raise NotMended("")
    if engine.graph.locked:
        raise NotMended(_FROM_ONNX)
    if not last.measured or "errors" not in last.measured:
        raise NotMended(f"The graph was not measured on the CPU, so it can't be mended. {_KEEP_NODES}")
    if len(last.misses) >= MAX_ROUNDS:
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
    figure = _still_missing(engine, miss)[0]
    value = bounds.number(figure.value, figure.bound)
    return f"{figure.metric} of {figure.output!r} is {value}, and must be {bounds.describe(figure.bound)}"


def _build_digest(engine: EngineTasks, graph: Checked, candidate: Candidate) -> str:
    """It stands for the engines of a candidate, of which no two have the same bytes."""
    params = engine.build_params(graph, candidate.result)
    return digests.of_json([candidate.result.files, params, engine.builder.tools])


def _attempt(misses: list[GpuMiss]) -> str:
    return f"after-miss-{len(misses)}" if misses else ""


def _is_only_parts(missed: list[Figure]) -> bool:
    return all(figure.metric == bounds.PART_L2 for figure in missed)


def _saves_parts(facts: contracts.MendFacts) -> bool:
    return "failed" not in facts and not facts.get("gave_up_parts")


def _parts(measured: contracts.Measured | None) -> dict[str, contracts.PartError]:
    return measured.get("parts", {}) if measured else {}
