"""Keep a run in which an engine failed where builds without that GPU find it.

The key of a verify step names its GPU, so no other machine can look its result up. A run that failed is therefore
stored a second time, under a key without the GPU. The cache and the remote keep it as they keep any result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import gpu
from enginebuild.core.step import Step
from enginebuild.core.task import Recipe
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from typing import TypedDict

    from enginebuild.common.contracts import VerifyFacts
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import EngineTasks

    class FailedRun(TypedDict):
        """The facts of the stored result. Its files are those of the verify step."""

        gpu: str
        facts: VerifyFacts


FORMAT = 1


def keep(engine: EngineTasks, built: Built, identity: str, verified: Result[VerifyFacts]) -> Recipe[None]:
    """Store the result of a verify step, which ran on the GPU with this identity."""
    step = _step(engine, built, built.graph.reference if verified.facts.get("cases") != 0 else None)
    step.computed = Result(verified.files, {"gpu": identity, "facts": verified.facts})
    yield from step.result()


def find(engine: EngineTasks, built: Built) -> Recipe[Result[FailedRun] | None]:
    """A run of this very engine that failed, on any GPU. Its figures may be within the spec's bounds by now."""
    for reference in (None, built.graph.reference) if built.graph.reference else (None,):
        step = _step(engine, built, reference)
        step.cache = "only"
        step.is_advice = True
        if found := (yield from step.result_if_any()):
            return found
    return None


def _step(engine: EngineTasks, built: Built, reference: Result[object] | None) -> Step[FailedRun]:
    """`reference` is None for a run that gave nothing to compare. Such a failure counts whatever the samples are."""
    params: dict[str, object] = {"step": "failed run", "feeds": engine.model_tasks.feeds}
    inputs: dict[str, Result[object]] = {"engine": built.result}
    if reference:
        params["metrics"] = engine.graph.metric_names(built.graph.result)
        params["keep_outputs"] = any(engine.graph.user_code(built.graph.result))
        inputs["reference"] = reference
    plugins = tuple(f"file:{file}" for file in engine.settings.options.get("plugins", []))
    step: Step[FailedRun] = Step("", FORMAT, engine.model_tasks.machine.python(), {}, params, inputs, plugins)
    step.attempt = f"{built.candidate.attempt}-{'missed' if reference else 'did-not-run'}".lstrip("-")
    step.setback = lambda run: f"the engine is on record as wrong on the {gpu.name_in(run['gpu'])}"
    return step
