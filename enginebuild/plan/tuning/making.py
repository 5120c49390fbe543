"""Make one variant's graph and engine, by the same steps as any precision's.

So a variant that is no more than a precision shares that precision's results in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from enginebuild.common.builders import RTX
from enginebuild.common.precisions import BEST, BEST_IS_HELD_AS, PRECISIONS
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Recipe, Skip
from enginebuild.errors import Error, StepError
from enginebuild.plan import kinds, tolerances
from enginebuild.plan.engine import EngineTasks, OfVariant
from enginebuild.plan.graph import Checked, GraphTasks
from enginebuild.plan.model import Prepared
from enginebuild.plan.tuning import variants
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.outputs.formats import GpuMiss
    from enginebuild.plan.tuning.variants import Variant
    from enginebuild.spec.resolved import Model

Value = TypeVar("Value")


class NoAttention(StepError):
    """The variant has the Attention operator, and the graph has no attention to write that way."""


def held_as_best(model: Model, precision: str) -> Model:
    """`model`, with the bounds of `best` for a precision. The precision's own do not apply."""
    tolerance = {"*": PRECISIONS[BEST_IS_HELD_AS].tolerance, **model.tolerance.get(BEST, {})}
    accuracy = {precision: model.accuracy[BEST]} if BEST in model.accuracy else {}
    return model._replace(tolerance={precision: tolerance}, accuracy=accuracy)


def engine_tasks(
    best: EngineTasks, variant: Variant, published: Checked, label: str, known_misses: Sequence[GpuMiss] = ()
) -> EngineTasks:
    """The tasks of a variant. `label` is for the steps of its engine."""
    settings = best.settings
    model = held_as_best(best.model_tasks.model, variant.precision)
    if variant.placement:
        model = model._replace(convert={**model.convert, "placement": variant.placement})
    if variant.level is not None:
        settings = settings._replace(options={**settings.options, "level": variant.level})
        model = model._replace(builds={**model.builds, best.target: settings})
    graph = GraphTasks(best.model_tasks, variant.precision, None, variant.graph_label, model)
    graph.only_for_rtx = best.builder.name == RTX
    of_variant = OfVariant(variant.name, label, published, list(known_misses))
    return EngineTasks(graph, best.target, best.builder, best.history, best.require_verified, of_variant)


def graph(engine: EngineTasks, variant: Variant, published: Checked, may_miss: bool = False) -> Recipe[Checked]:
    """The variant of the published graph, checked on the CPU and mended if need be. Raises StepError.

    With `may_miss`, a graph that misses is not mended. It is only fit to be timed, so it comes with no `reference`,
    and with only the exact profiles, which build fastest.
    """
    tasks = engine.graph
    prepared = published.prepared
    if variant.attention_operator:
        prepared = yield from _with_attention_operator(tasks, prepared)
    ranges = None
    if PRECISIONS[variant.precision].quantises_activations and not prepared.result.facts.get("quantised"):
        name = Name("calibrate", tasks.model.name, tasks.label)
        ranges = yield from named(tasks.model_tasks.calibrate_graph(prepared), name)
    converted = yield from named(tasks.convert(prepared, ranges), tasks.name)

    check_name = Name("check", tasks.model.name, tasks.label)
    profiles = prepared.profiles[engine.target]
    if may_miss:
        measured = yield from tasks.measure(converted, published.reference, check_name, attempt="before-timing")
        if measured and tolerances.misses(tasks.model, tasks.precision, measured):
            at_opts = prepared._replace(profiles={engine.target: variants.exact_profiles(profiles)})
            return Checked(converted, at_opts, None, {"status": "unchecked"}, measured, ranges)
    try:
        checked = yield from named(tasks.check(converted, prepared, published.reference, ranges), check_name)
    except Skip as skip:
        assert isinstance(skip.value, Checked)
        checked = skip.value
    if not variant.exact_profiles:
        return checked
    return checked._replace(
        prepared=prepared._replace(profiles={engine.target: variants.with_exact_profiles(profiles)})
    )


def named(recipe: Recipe[Value], name: Name, deadline: float | None = None) -> Recipe[Value]:
    """`recipe`, with `name` for each of its steps that has none, and with a deadline for all of them."""
    answer: Any = None
    while True:
        try:
            step = recipe.throw(answer) if isinstance(answer, Error) else recipe.send(answer)
        except StopIteration as stop:
            value: Value = stop.value
            return value
        assert isinstance(step, Step)
        step.name = step.name or name
        step.deadline = step.deadline or deadline
        try:
            answer = yield step
        except Error as error:
            answer = error


def _with_attention_operator(tasks: GraphTasks, prepared: Prepared) -> Recipe[Prepared]:
    params: contracts.NoParams = {}
    step = tasks.model_tasks.step(kinds.FUSE, params, {"model": prepared.result})
    step.name = Name("fuse", tasks.model.name, BEST)
    fused = yield from step.result()
    if not fused.files:
        raise NoAttention("the graph has no attention that is written out")
    return prepared._replace(result=Result(fused.files, prepared.result.facts))
