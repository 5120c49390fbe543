"""`bench`: time engines on the GPU. All the goals are built first, so that no build disturbs a timing."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypedDict

from enginebuild.commands.make import Make
from enginebuild.common.contracts import (
    BenchFacts,
    BenchParams,
    Latency,
    LayersFacts,
    LayersParams,
    LayerTime,
    SampleCounts,
)
from enginebuild.core.task import Recipe, Task
from enginebuild.errors import Unavailable
from enginebuild.plan import kinds, verifying
from enginebuild.plan.engine import EngineTasks

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.outputs.formats import ManifestEntry, StoredFigure
    from enginebuild.plan.verifying import Verified


class Row(Latency):
    """The speed of one engine at one profile. It is an item of `results` in `bench --json`."""

    model: str
    precision: str
    target: str
    path: str
    size: int
    gpu: str
    error: float | None
    """The largest error that was found when the engine was verified."""
    metrics: dict[str, dict[str, StoredFigure]]
    samples: SampleCounts | None
    """These two are as in the manifest's `verification`."""
    profile: str
    position: int
    """The profile's place among the engine's profiles."""


class Layers(TypedDict):
    """Where one engine's time goes at one profile. It is an item of `layers` in `bench --layers --json`."""

    goal: str
    path: str
    profile: str
    layers: list[LayerTime]


class Benchmark(NamedTuple):
    """What `bench` came to."""

    ok: bool
    """Whether no step failed, and at least one engine was timed."""
    rows: list[Row]
    """The precisions of one model, target and profile are next to each other."""
    skipped: dict[str, str]
    """Why an engine was not timed, by its path."""
    entries: list[ManifestEntry]
    """Of the engines that were timed."""
    layers: list[Layers]


def run(session: Session, seconds: float, specialise: bool, by_layer: bool = False) -> Benchmark:
    """Build the goals, and time each profile of each engine that was built for about `seconds`."""
    make = Make(session)
    if not session.machine.gpus:
        raise Unavailable("bench runs engines, so it needs an NVIDIA GPU, and none is visible")
    ok = make.run().ok
    tasks = {}
    for output in make.outputs:
        if isinstance(output, EngineTasks) and make.scheduler.is_done(output.task):
            tasks[output] = _task(output.resolved, make.scheduler.value(output.task), seconds, specialise)
    scheduler = session.scheduler()
    scheduler.run(list(tasks.values()))

    rows = []
    skipped = {}
    for engine, task in tasks.items():
        if not scheduler.is_done(task):
            ok = False
            continue
        facts = scheduler.value(task)
        rows += _rows(engine, session.folder.entries[engine.path], facts)
        if "skipped" in facts:
            skipped[engine.path] = facts["skipped"]
    rows.sort(key=lambda row: (row["model"], row["target"], row["position"]))
    entries = [session.folder.entries[path] for path in dict.fromkeys(row["path"] for row in rows)]
    layers: list[Layers] = []
    if by_layer:
        timed = [engine for engine in tasks if engine.path in {row["path"] for row in rows}]
        layer_tasks = [_layers_task(each.resolved, make.scheduler.value(each.task), specialise) for each in timed]
        scheduler.run(list(layer_tasks))
        for engine, layer_task in zip(timed, layer_tasks, strict=True):
            if not scheduler.is_done(layer_task):
                ok = False
                continue
            for profile, times in scheduler.value(layer_task).get("layers", {}).items():
                layers.append({"goal": engine.name.goal, "path": engine.path, "profile": profile, "layers": times})
    return Benchmark(ok and bool(rows), rows, skipped, entries, layers)


def _layers_task(engine: EngineTasks, verified: Verified, specialise: bool) -> Task[LayersFacts]:
    """A published engine does not describe its layers, so a twin is built that does. It is only kept in the cache."""

    def recipe() -> Recipe[LayersFacts]:
        built = verified.built
        build_params = engine.build_params(built.graph, built.model)
        build_params["detailed"] = True
        build_step = engine.build_step(kinds.ENGINE, build_params, built.graph, built.model)
        build_step.first_reason = "an engine that describes its layers is needed"
        twin = built._replace(result=(yield from build_step.result()))
        is_specialised = specialise or verified.verification.get("specialised") == "right"
        params: LayersParams = {**engine.run_params(twin), "specialise": is_specialised}
        step = engine.run_step(kinds.LAYERS, params, twin, {})
        step.cache = "never"
        result = yield from step.result()
        return result.facts

    return Task(engine.named("layers"), (), recipe)


def _task(engine: EngineTasks, verified: Verified, seconds: float, specialise: bool) -> Task[BenchFacts]:
    def recipe() -> Recipe[BenchFacts]:
        built = verified.built
        found = verifying.speedups_of(verified.verification)
        params: BenchParams = {**engine.run_params(built), "seconds": seconds, "specialise": specialise, "found": found}
        step = engine.run_step(kinds.BENCH, params, built, {})
        step.cache = "never"
        result = yield from step.result()
        return result.facts

    return Task(engine.named("bench"), (), recipe)


def _rows(engine: EngineTasks, entry: ManifestEntry, facts: BenchFacts) -> list[Row]:
    errors = entry["verification"].get("errors")
    rows: list[Row] = []
    for position, (profile, latency) in enumerate(facts.get("latency", {}).items()):
        rows.append(
            {
                "model": engine.model.name,
                "precision": engine.label,
                "target": engine.target,
                "path": engine.path,
                "size": entry["size"],
                "gpu": engine.builder.gpus[0].identity,
                "error": max(errors.values()) if errors else None,
                "metrics": entry["verification"].get("metrics", {}),
                "samples": entry["verification"].get("samples"),
                "profile": profile,
                "position": position,
                **latency,
            }
        )
    return rows
