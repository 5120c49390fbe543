"""Give TensorRT-RTX the fp32 form of a graph whose quantised layers are typed fp16.

RTX casts a layer's sums of products to the layer's float type before it scales them, and they overflow fp16. Other
builders take the published graph as it is. A graph that only RTX builds is converted to suit it in the first place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common.builders import RTX
from enginebuild.core.task import Recipe
from enginebuild.errors import StepError
from enginebuild.plan import kinds, tolerances

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.outputs.formats import GraphSummary
    from enginebuild.plan.engine import EngineTasks
    from enginebuild.plan.graph import Checked, GraphResult
    from enginebuild.plan.remending import Candidate

_FROM_ONNX = (
    f"That is the graph's fp32 form, which {RTX} needs, and under `--from onnx` it can't be mended. "
    f"Build without that flag, or give the model's targets `builder: {RTX}` and lock the graph again."
)


def for_builder(engine: EngineTasks, graph: GraphResult, attempt: str = "") -> Recipe[GraphResult]:
    """`graph` in the form that the engine's builder needs. It may be `graph` itself."""
    if engine.builder.name != RTX or not graph.facts.get("fp16_layers"):
        return graph
    params: contracts.WidenParams = {}
    step = engine.model_tasks.step(kinds.WIDEN, params, {"model": graph})
    step.name = engine.named("widen")
    step.attempt = attempt
    return (yield from step.result())


def checked_for_builder(
    engine: EngineTasks, graph: Checked, candidate: Candidate
) -> Recipe[tuple[GraphResult, GraphSummary]]:
    """A candidate in the form that its builder needs, which has passed a check of its own, and that form's summary.

    Another form rounds differently, so it may miss a bound that the candidate only just met. It is then mended.
    """
    summary = candidate.summary.copy()
    widened = yield from for_builder(engine, candidate.result, candidate.attempt)
    if widened is candidate.result:
        return widened, summary

    attempt = f"{candidate.attempt}-widened".lstrip("-")
    measured = yield from engine.graph.measure(widened, graph.reference, engine.named("check"), attempt)
    if measured and (misses := tolerances.misses(engine.model, engine.precision, measured)):
        if engine.graph.locked:
            raise StepError("\n".join(["the ONNX graph does not match the source model:", *misses, _FROM_ONNX]))
        limits = candidate.aim or tolerances.limits(engine.model, engine.precision, measured)
        step = engine.graph.mend_step(graph, limits, for_rtx=True)
        step.name = engine.named("mend")
        step.attempt = attempt
        step.first_reason = misses[0]
        widened = yield from step.result()
        summary["kept"] = widened.facts["kept"]
        summary["share"] = widened.facts["share"]
        measured = yield from engine.graph.measure(widened, graph.reference, engine.named("check"), f"{attempt}-mend")
    summary["check"] = engine.graph.verdict(measured, graph.prepared, graph.reference)
    return widened, summary
