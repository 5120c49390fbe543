"""The recipe of a verify task: run an engine on a GPU, and hold its outputs against the source model's.

After a miss, the graph is mended for this engine, which is then built and run again.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

from enginebuild.common.filenames import KERNELS
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.journal import entry_id
from enginebuild.core.task import Recipe, Skip
from enginebuild.errors import StepError
from enginebuild.plan import building, failed_runs, kinds, remending, tolerances
from enginebuild.plan.graph import Checked, Inaccurate
from enginebuild.plan.model import NO_CHECK
from enginebuild.spec import sizes
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.outputs.formats import Verification
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import EngineTasks

NO_GPU = "no GPU here"
_FOR_THE_MANIFEST = "for-the-manifest"
"""The `attempt` of the step that times a variant, which the command `bench` must not overwrite in the journal."""
_SLOW_ON_CPU = 10_000_000
"""With more weights than this, running the source model at its largest sizes is worth holding a GPU for."""


class Verified(NamedTuple):
    """The value of a verify task: an engine that is fit to publish."""

    built: Built
    verification: Verification
    files: dict[str, str]
    """What the verify step made."""
    warnings: list[str]


class GpuRun(NamedTuple):
    """What a GPU found of an engine."""

    gpu: str
    facts: contracts.VerifyFacts
    files: dict[str, str]


def verify(engine: EngineTasks, built: Built) -> Recipe[Verified]:
    has_gpu = bool(engine.builder.gpus)
    built, run = yield from _first_fit(engine, built)
    if run is None:
        raise _unverified(engine, built, NO_CHECK if has_gpu else NO_GPU)
    if reason := run.facts.get("skipped") or run.facts.get("unchecked"):
        raise _unverified(engine, built, reason)
    if run.facts.get("compared_nothing"):
        raise _unverified(engine, built, run.facts["caveats"][0])
    reference = built.graph.reference
    figures = tolerances.figures(engine.model, engine.precision, run.facts, reference.facts if reference else None)
    verification = cast("Verification", figures)
    verification["gpu"] = run.gpu
    verification["latency"] = run.facts["latency"]
    _add_speedups(engine, verification, run.facts)
    verified = Verified(
        built, verification, run.files, tolerances.part_warnings(engine.model, engine.precision, run.facts)
    )
    if not has_gpu:
        raise Skip(f"{NO_GPU}; verified earlier on {run.gpu}", verified)
    return verified


def timed(engine: EngineTasks, verified: Verified) -> Recipe[Verified]:
    """A variant's engine, which was verified without being timed, with its latency. Without a GPU, that is recalled."""
    if "reason" in verified.verification:
        return verified
    built = verified.built
    name = engine.named("bench")
    if engine.builder.gpus:
        found = speedups_of(verified.verification)
        params: contracts.BenchParams = {
            **engine.run_params(built),
            "seconds": 0.2,
            "specialise": False,
            "found": found,
        }
        step = engine.run_step(kinds.BENCH, params, built, {})
        step.name = name
        step.attempt = _FOR_THE_MANIFEST
        step.cache = engine.model_tasks.check_cache
        result = yield from step.result_if_any()
        latency = result.facts.get("latency", {}) if result else {}
    else:
        entry = engine.history.recall(entry_id(name.id, 1, _FOR_THE_MANIFEST))
        is_same_engine = entry is not None and entry["record"]["inputs"]["engine"] == built.result.files
        latency = entry["result"]["facts"].get("latency", {}) if entry and is_same_engine else {}
    verification = verified.verification.copy()
    verification["latency"] = latency
    return verified._replace(verification=verification)


def speedups_of(verification: Verification) -> contracts.SpeedupFindings:
    """For a step that is to run an engine as `load_engine` will."""
    found = {key: value for key, value in verification.items() if key in ("cuda_graphs", "specialised")}
    return cast("contracts.SpeedupFindings", found)


def _add_speedups(engine: EngineTasks, verification: Verification, facts: contracts.VerifyFacts) -> None:
    """Specialised kernels count as right only if their errors are within the tolerance too."""
    found = facts.get("speedups", {})
    if "cuda_graphs" in found:
        verification["cuda_graphs"] = found["cuda_graphs"]
    if "specialised" in found:
        verification["specialised"] = found["specialised"]
    if "specialised_errors" in found and not engine.model.compare:
        with_them = facts.copy()
        with_them["errors"] = facts["errors"] | found["specialised_errors"]
        if tolerances.misses(engine.model, engine.precision, with_them):
            verification["specialised"] = "less accurate"


def _first_fit(engine: EngineTasks, built: Built) -> Recipe[tuple[Built, GpuRun | None]]:
    """The first engine that does not miss, with its run if it had one. Raises StepError if there is none.

    If no engine saves a hidden part, it is the first that misses nothing else.
    """
    tolerable = None
    while True:
        run = yield from _run_or_recall(engine, built)
        if run is None:
            return tolerable or (built, None)
        misses = tolerances.misses(engine.model, engine.precision, run.facts)
        noise = built.graph.reference.facts.get("noise") if built.graph.reference else None
        if misses and noise and not run.facts.get("problems"):
            reason = f"the engine runs and gives no NaN, but it draws its own random numbers ({', '.join(noise)})"
            return built, run._replace(facts={"unchecked": reason})
        miss = remending.miss_of(engine, built.graph, built.candidate, run.gpu, run.facts)
        if not misses and not miss:
            return built, run
        if not misses and not tolerable:
            tolerable = (built, run)
        advice = ""
        if miss:
            try:
                candidate = yield from remending.mend(engine, built.graph, built.candidate, miss)
            except remending.NotMended as error:
                advice = str(error)
            else:
                built = yield from building.build_candidate(engine, built.graph, candidate)
                continue
        if tolerable:
            return tolerable
        if other := (yield from remending.rewrite(engine, built.graph, built.candidate, run.gpu, run.facts)):
            built = yield from building.build_candidate(engine, built.graph, other)
            continue
        if built.candidate.is_rewritten:
            advice = f"It was wrong before its graph was written with other operators too. {advice}"
        raise _wrong(built, run, misses, advice)


def _wrong(built: Built, run: GpuRun, misses: list[str], advice: str) -> StepError:
    lines = [f"the engine is wrong on {run.gpu}, so it is not published:", *misses]
    if run.facts.get("cases") == 0:
        lines.append(f"{advice}This result is cached. If the machine was the cause, build with -B on that GPU.")
        return StepError("\n".join(lines))
    reference = built.graph.reference
    lines += [*tolerances.sample_note(run.facts, reference.facts if reference else None), advice]
    return Inaccurate("\n".join(lines).rstrip(), run.facts, on_gpu=True)


def _unverified(engine: EngineTasks, built: Built, reason: str) -> StepError | Skip:
    if engine.require_verified:
        return StepError(f"not verified ({reason}), and --require-verified was given")
    return Skip(f"not verified: {reason}", Verified(built, {"reason": reason}, {}, []))


def _run_or_recall(engine: EngineTasks, built: Built) -> Recipe[GpuRun | None]:
    """Run the engine on the GPU. With no GPU, or under `--no-check`, an earlier run that missed still counts."""
    has_gpu = bool(engine.builder.gpus)
    run = (yield from _run(engine, built)) if has_gpu else _earlier_run(engine, built)
    if run and "skipped" not in run.facts:
        return run
    if has_gpu and (earlier := _earlier_run(engine, built)) and _has_missed(engine, earlier):
        return earlier
    return (yield from _failed_elsewhere(engine, built)) or run


def _has_missed(engine: EngineTasks, run: GpuRun) -> bool:
    return bool(tolerances.misses(engine.model, engine.precision, run.facts))


def _failed_elsewhere(engine: EngineTasks, built: Built) -> Recipe[GpuRun | None]:
    """A run in another output folder or on another machine, if it misses by the spec as it is now."""
    found = yield from failed_runs.find(engine, built)
    if found is None:
        return None
    verified = Result(found.files, found.facts["facts"])
    facts = yield from _measured(engine, built, verified, f"{built.candidate.attempt}-elsewhere".lstrip("-"))
    run = GpuRun(found.facts["gpu"], facts, found.files)
    return run if _has_missed(engine, run) else None


def _run(engine: EngineTasks, built: Built) -> Recipe[GpuRun | None]:
    """Returns None under `--no-check`, unless the cache has the measurements."""
    graph = engine.variant.published if engine.variant else built.graph
    references = yield from references_for(engine, graph, built.candidate.attempt)
    metrics = engine.graph.metric_names(built.graph.result)
    user_code = engine.graph.user_code(built.graph.result)
    params = cast("contracts.VerifyParams", engine.run_params(built))  # mypy can't widen a TypedDict
    params["keep_outputs"] = any(user_code) and bool(references)
    if metrics and not params["keep_outputs"]:
        params["metrics"] = metrics
    if graph.reference and graph.reference.facts.get("separate_rows"):
        params["separate_rows"] = True
    if engine.variant:
        params["untimed"] = True
    step = engine.run_step(kinds.VERIFY, params, built, references)
    step.times_alone = not engine.variant
    # Windows has no lock for taking turns. A worker with a plugin ends after its step, during another's timing.
    if not step.times_alone or not (sys.platform == "win32" or step.isolated):
        step.most_on_gpu = engine.most_on_gpu
    step.cache = engine.model_tasks.check_cache
    step.attempt = built.candidate.attempt
    result = yield from step.result_if_any()
    if result is None:
        return None
    facts = yield from _measured(engine, built, result, built.candidate.attempt)
    run = GpuRun(engine.builder.gpus[0].identity, facts, result.files)
    if _has_missed(engine, run):
        yield from failed_runs.keep(engine, built, run.gpu, result)
    return run


def _measured(
    engine: EngineTasks, built: Built, verified: Result[contracts.VerifyFacts], attempt: str
) -> Recipe[contracts.VerifyFacts]:
    """The facts of a verify step. If it left its outputs for the user's functions to measure, with their figures."""
    user_code = engine.graph.user_code(built.graph.result)
    has_outputs = bool(verified.files.keys() - {KERNELS})
    if not any(user_code) or not has_outputs:
        return verified.facts
    step = engine.model_tasks.step(kinds.COMPARE, _compare_params(engine, built), {"outputs": verified}, (), user_code)
    step.attempt = attempt
    compared = yield from step.result()
    return {**verified.facts, **compared.facts}


def _compare_params(engine: EngineTasks, built: Built) -> contracts.CompareParams:
    params: contracts.CompareParams = {"compare": engine.model.compare}
    if metrics := engine.graph.metric_names(built.graph.result):
        params["metrics"] = metrics
    return params


def references_for(engine: EngineTasks, graph: Checked, attempt: str) -> Recipe[dict[str, Result[object]]]:
    """The source model's outputs to verify against: those of the CPU check, and those at each min, opt and max."""
    found = {"reference": graph.reference}
    if graph.reference and "unchecked" not in graph.reference.facts:
        at = sizes.corners(engine.profiles(graph).values())
        step = engine.model_tasks.reference_step(graph.prepared, at, with_samples=False)
        step.name = engine.named("reference")
        step.attempt = attempt
        is_large = graph.prepared.result.facts.get("weights", 0) > _SLOW_ON_CPU
        if is_large and engine.model_tasks.source.is_pytorch and not engine.builder.python.node:
            step.gpus = tuple(card.uuid for card in engine.builder.gpus)
            step.most_on_gpu = engine.most_on_gpu
            step.context["use_gpu"] = True
        found["corners"] = yield from step.result_if_any()
    return {name: result for name, result in found.items() if result and result.files}


def _earlier_run(engine: EngineTasks, built: Built) -> GpuRun | None:
    """What a GPU found of this very engine, if this output folder was last built on a machine with one."""
    entry = engine.history.recall(entry_id(engine.task.name.id, 1, built.candidate.attempt))
    if not entry:
        return None
    record = entry["record"]
    reference = built.graph.reference
    is_same_engine = record["inputs"]["engine"] == built.result.files
    is_same_reference = record["inputs"].get("reference") == (reference.files if reference else None)
    if not is_same_engine or not is_same_reference:
        return None
    run = GpuRun(record["tools"]["gpu"], entry["result"]["facts"], entry["result"]["files"])
    if any(engine.graph.user_code(built.graph.result)):
        return _earlier_miss_by_user_code(engine, built, run)
    if record["params"]["keep_outputs"]:
        return None
    if record["params"].get("metrics", {}) != engine.graph.metric_names(built.graph.result):
        return None
    return run


def _earlier_miss_by_user_code(engine: EngineTasks, built: Built, run: GpuRun) -> GpuRun | None:
    """`run` with what the user's functions made of its outputs, if that was a miss and they have not changed since.

    A pass is not recalled: the engine's record would vouch for it without listing what those functions read.
    """
    entry = engine.history.recall(entry_id(engine.task.name.id, 2, built.candidate.attempt))
    if not entry or entry["record"]["inputs"].get("outputs") != run.files:
        return None
    if entry["record"]["params"] != _compare_params(engine, built):
        return None
    if not engine.history.has_same_inputs(entry, engine.model_tasks.machine.python(engine.model.python)):
        return None
    facts = cast("contracts.VerifyFacts", {**run.facts, **entry["result"]["facts"]})
    run = run._replace(facts=facts)
    return run if _has_missed(engine, run) else None
