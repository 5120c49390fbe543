"""Take the adapt step for one engine, and note what it changed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import adapting
from enginebuild.common.precisions import UNCONVERTED
from enginebuild.core.task import Recipe
from enginebuild.errors import StepError
from enginebuild.plan import kinds

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.core.step import Step
    from enginebuild.outputs.formats import Check, GraphSummary
    from enginebuild.plan.engine import EngineTasks
    from enginebuild.plan.graph import GraphResult
    from enginebuild.store.result import Result


def adapt(
    engine: EngineTasks, model: GraphResult, params: contracts.AdaptParams, attempt: str, reason: str = ""
) -> Recipe[Result[contracts.AdaptFacts] | None]:
    """The adapted graph, or None if there is nothing to try. `reason` is shown when the step first runs."""
    try:
        step = _step(engine, model, params, attempt)
        if reason:
            step.first_reason = reason
        step.setback = lambda facts: None if facts["rewrites"] else "no rewrite applies"
        adapted = yield from step.result()
    except StepError:
        return None
    return adapted if adapted.files else None


def split_products(engine: EngineTasks, model: GraphResult, attempt: str) -> Recipe[Result[contracts.AdaptFacts]]:
    """Carry out `tf32: false` for a builder that ignores it.

    The result has no files if `model` will do. Its warnings name the products that can't be split.
    """
    return _step(engine, model, adapting.splitting_params(), attempt).result()


def _step(
    engine: EngineTasks, model: GraphResult, params: contracts.AdaptParams, attempt: str
) -> Step[contracts.AdaptFacts]:
    step = engine.model_tasks.step(kinds.ADAPT, params, {"model": model})
    step.name = engine.named("adapt")
    step.attempt = attempt
    return step


def add_to(summary: GraphSummary, adapted: contracts.AdaptFacts, precision: str, check: Check) -> None:
    """Add what one round did to `summary`. Its lists are replaced, since other engines of the graph share them."""
    rewrites = {(each["name"], each["summary"]): each.copy() for each in summary["rewrites"]}
    for each in adapted["rewrites"]:
        merged = rewrites.setdefault((each["name"], each["summary"]), {**each, "count": 0})
        merged["count"] += each["count"]
    summary["rewrites"] = list(rewrites.values())
    summary["kept"] = list(dict.fromkeys([*summary["kept"], *adapted.get("kept", [])]))
    summary["check"] = check
    if "share" in adapted and precision != UNCONVERTED:
        summary["share"] = adapted["share"]
