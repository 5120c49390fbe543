"""Turn an exported or given ONNX file into the graph that every precision and target starts from.

The checks compare that graph with the source model. Where the graph differs from the source on purpose (the spec
edited it, its inputs or outputs changed, or a rewrite guessed what was meant), the step also writes a baseline:
the graph with just those changes, which the checks then use in place of the source.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.contracts import PrepareFacts, PrepareParams
from enginebuild.common.filenames import BASELINE, MODEL
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.graphs import files, nodes, typing
from enginebuild.surgery import detection, dimensions, edits, inference, inputs_outputs, scales, source, structure
from enginebuild.surgery.families import RULES
from enginebuild.surgery.findings import Finding, render
from enginebuild.surgery.rewrite import any_match, matches
from enginebuild.surgery.sweep import Sweep


class _DeclaredOutput(NamedTuple):
    """What the file says of an output, before inference replaces it. None stands for unknown."""

    dtype: np.dtype[Any] | None
    shape: nodes.Shape | None


def run(job: Job[PrepareParams]) -> PrepareFacts:
    spec_inputs = job.params["inputs"]
    allowed = _allowed_rewrites(job.params["graph"].get("allow", []))
    graph, edited = _load_and_edit(job)
    repairs = inputs_outputs.repair(graph, job.warn)
    # An edit may have changed the outputs' shapes, so then the declared ones can't be trusted.
    declared = [_DeclaredOutput(nodes.dtype(tensor), None if edited else tensor.shape) for tensor in graph.outputs]
    renames = dimensions.bind(graph, spec_inputs, job.params["fixed"])
    inference.forget(graph)

    job.phase("folding and repairing")
    rules = [rule for rule in RULES if rule.rewrite.when == "always" or rule.rewrite.name in allowed]
    guessing_rules = [rule for rule in rules if rule.rewrite.guesses]
    sweep = Sweep(graph, check=scales.check)
    sweep.applied.update(repairs)
    if edited or repairs or guessing_rules:
        # The baseline is written before the other rewrites run, so that the checks still prove those.
        sweep.run(guessing_rules)
        if edited or sweep.applied:
            files.write(graph, job.out / BASELINE)
    guesses_in_baseline = _count_guesses(sweep)
    sweep.run(rules)

    # Without these rewrites the graph would fail obscurely later, or be silently wrong.
    if findings := _needing_consent(graph, allowed, "warn"):
        job.warn(render(findings))
    if findings := _needing_consent(graph, allowed, "fail"):
        raise StepError(render(findings))
    if findings := list(dimensions.shared_by_mistake(graph, spec_inputs)):
        job.warn(render(findings))

    _complete_outputs(graph, declared, renames)
    unpacked = inputs_outputs.unpack_sequences(graph, job.warn)
    sweep.applied.update(unpacked)
    if unpacked or _count_guesses(sweep) > guesses_in_baseline:
        # These changes became possible only once other nodes were rewritten, so the baseline lacks them.
        files.write(graph, job.out / BASELINE)

    if "detect" in job.params:  # it is in no baseline: the reference step has an implementation of its own
        sweep.applied.update(detection.apply(graph, job.params["detect"]))

    files.write(graph, job.out / MODEL)
    signature = typing.signature(graph)
    return {
        "inputs": signature["inputs"],
        "outputs": signature["outputs"],
        "rewrites": sweep.report(),
        "weights": sum(math.prod(constant.shape) for constant in files.constants(graph)),
        "adaptable": any_match(graph, [rule for rule in RULES if rule.rewrite.when == "refused"]),
        "quantised": nodes.is_quantised(graph),
    }


def _allowed_rewrites(names: Sequence[str]) -> set[str]:
    """The names in `graph.allow`. Raises if one of them is unknown."""
    known = sorted({rule.rewrite.name for rule in RULES if rule.rewrite.when != "always"})
    for name in names:
        if name not in known:
            raise StepError(f"`graph.allow` names no rewrite {name!r}. It takes: {', '.join(known)}")
    return set(names)


def _load_and_edit(job: Job[PrepareParams]) -> tuple[gs.Graph, bool]:
    """The source graph after the spec's edits, and whether it now differs so that the checks need a baseline."""
    settings = job.params["graph"]
    spec_inputs = job.params["inputs"]
    graph = source.of_job(job)
    structure.check_connected(graph)
    original_inputs = {tensor.name for tensor in graph.inputs}

    graph = edits.apply(graph, settings)
    removed_inputs = original_inputs - {tensor.name for tensor in graph.inputs}
    dimensions.check(graph, {name: entry for name, entry in spec_inputs.items() if name not in removed_inputs})
    if job.params.get("outputs") and not settings.get("cut"):
        edits.pick_outputs(graph, job.params["outputs"])

    has_edits = any([settings.get("freeze"), settings.get("cut"), settings.get("surgery")])
    # The user's own ONNX file can't be run at other sizes than those that it fixes.
    widened = bool(job.params.get("path")) and dimensions.widens(graph, spec_inputs)
    inputs_changed = len(graph.inputs) != len(original_inputs)
    return graph, has_edits or widened or inputs_changed


def _needing_consent(graph: gs.Graph, allowed: set[str], otherwise: Literal["warn", "fail"]) -> list[Finding]:
    """A finding for each node that needs a rewrite with this `otherwise`, which `graph.allow` does not name."""
    rules = [rule for rule in RULES if rule.rewrite.otherwise == otherwise and rule.rewrite.name not in allowed]
    matched = list(matches(graph, rules))
    needed = allowed | {rewrite.name for _, rewrite in matched}
    return [Finding(node, rewrite.problem, rewrite.advice(needed)) for node, rewrite in matched]


def _count_guesses(sweep: Sweep) -> int:
    return sum(count for rewrite, count in sweep.applied.items() if rewrite.guesses)


def _complete_outputs(graph: gs.Graph, declared: list[_DeclaredOutput], renames: dimensions.Renames) -> None:
    """Give each output the type that the file declared, and a number or a name for each of its dimensions."""
    for index, (dtype, shape) in enumerate(declared):
        output = graph.outputs[index]
        if nodes.is_sequence(output):
            continue
        if output.dtype is None:
            raise StepError(f"the type of output {output.name!r} is unknown: set its dtype in `graph.surgery`")
        if dtype is not None and nodes.dtype(output) != dtype:
            inputs_outputs.cast_output(graph, index, dtype)  # this replaces the output with a new tensor
        dimensions.complete_shape(graph.outputs[index], shape, renames)
