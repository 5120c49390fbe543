"""Run an engine on the GPU, and measure its outputs against the source model's. Built does not mean right.

The figures are those of plain launches, and for RTX of its general kernels. The faster ways to run an engine are then
held against those figures: see trt/speedups.py. `load_engine` uses only those that pass, so a fault there is a warning.

An engine that does not load or run is a result too, with a problem among its facts, so that it is remembered.

Beside `engine`, the job may have two inputs from reference steps: `reference`, with the cases that the graph was
checked on, and `corners`, with a case at the min, opt and max of every profile.
"""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np

from enginebuild.accuracy import batching, cases, inputs
from enginebuild.accuracy.cases import Arrays, Case
from enginebuild.accuracy.measure import Measurements
from enginebuild.common import shapes
from enginebuild.common.contracts import SpeedupFindings, VerifyFacts, VerifyParams
from enginebuild.common.filenames import KERNELS
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.trt import repeating, speedups
from enginebuild.trt.harness import EngineFault, Harness, WrongGpu, default_speedups, start
from enginebuild.trt.runtime.context import ExecutionContext

_TIMING_SECONDS = 0.1

_CaseOutputs = Iterator[tuple[Case, Arrays]]
"""Cases, each with the engine's outputs for it. A case comes once for each profile that fits it."""


def run(job: Job[VerifyParams]) -> VerifyFacts:
    try:
        with start(job) as harness:
            facts = _verify(job, harness)
    except WrongGpu as reason:
        return {"skipped": str(reason)}
    except StepError as error:
        fault = _engine_fault(error)
        if fault is None:
            raise
        traceback.print_exc()
        for path in job.out.iterdir():
            path.unlink()
        return {"errors": {}, "worst": {}, "problems": [str(fault)], "cases": 0, "latency": {}}
    if harness.runtime_cache:
        (job.out / KERNELS).write_bytes(harness.runtime_cache)
    return facts


def _engine_fault(error: BaseException | None) -> EngineFault | None:
    """The EngineFault that `error` is, or that came before it. Closing an engine that has crashed may fail too."""
    while error is not None and not isinstance(error, EngineFault):
        error = error.__context__
    return error


def _verify(job: Job[VerifyParams], harness: Harness) -> VerifyFacts:
    keep_outputs = job.params["keep_outputs"]
    # The user's measure or metric may import torch, so the compare step runs it.
    measured = Measurements(metric_names=None if keep_outputs else job.params.get("metrics"))
    at_corners = Measurements()
    with harness.execution_context() as context:
        for case, outputs in chain(_run_reference(job, harness, context), _counting(harness, context, at_corners)):
            if keep_outputs:
                _write_for_compare(job.out, case, outputs)
            measured.add(case, outputs)

    facts: VerifyFacts = {}
    if not measured.problems:  # the engine has failed already
        found = speedups.check_specialised(harness, at_corners, partial(_run_corners, harness))
        facts = _replay_and_time(harness, found, at_corners, is_timed=not job.params.get("untimed"))
    facts.setdefault("latency", {})

    if not measured.cases:
        facts["unchecked"] = "the engine runs and gives no NaN, but the source model can't be run to compare with"
    elif not keep_outputs:
        facts.update(cast(VerifyFacts, measured.facts()))  # mypy can't widen a TypedDict to one with more optional keys
    return facts


def _replay_and_time(harness: Harness, found: SpeedupFindings, at_corners: Measurements, is_timed: bool) -> VerifyFacts:
    """Check the engine as CUDA graphs, and time it as `load_engine` will run it."""
    with harness.execution_context(default_speedups(found)) as context:
        found = found | speedups.check_replay(harness, context, at_corners)
        if not is_timed:
            return {"speedups": found}
        if found.get("cuda_graphs") != "wrong":
            return {"speedups": found, "latency": harness.measure_latency(context, _TIMING_SECONDS)}
    with harness.execution_context() as context:
        return {"speedups": found, "latency": harness.measure_latency(context, _TIMING_SECONDS)}


def _counting(harness: Harness, context: ExecutionContext, at_corners: Measurements) -> _CaseOutputs:
    """As `_run_corners`. Each case is added to `at_corners` too."""
    for case, outputs in _run_corners(harness, context):
        at_corners.add(case, outputs)
        yield case, outputs


def _write_for_compare(folder: Path, case: Case, outputs: Arrays) -> None:
    """Write the pair of cases that the compare step reads: the source model's outputs, and then the engine's."""
    cases.write(replace(case, inputs={}), folder)
    cases.write(replace(case, inputs={}, outputs=outputs), folder)


def _run_reference(job: Job[VerifyParams], harness: Harness, context: ExecutionContext) -> _CaseOutputs:
    folder = job.inputs.get("reference")
    batch = batching.batch_dimension(job.params["inputs"]) if job.params.get("separate_rows") else None
    if folder is not None:
        yield from _run_cases(harness, context, folder, must_fit=False, batch=batch)  # a sample may be of any size


def _run_corners(harness: Harness, context: ExecutionContext) -> _CaseOutputs:
    """Run the min, opt and max of every profile. If there is nothing to compare with, only check for NaN."""
    folder = harness.job.inputs.get("corners")
    if folder is not None and cases.any_in(folder):
        for case, outputs in _run_cases(harness, context, folder, must_fit=True):
            yield case, outputs
            yield from repeating.other_outputs(harness, context, case, outputs)
    else:
        _check_for_nan(harness, context)


def _run_cases(
    harness: Harness, context: ExecutionContext, folder: Path, must_fit: bool, batch: str | None = None
) -> _CaseOutputs:
    """Run each case in the folder of a reference step. With `must_fit`, a case that fits no profile is an error.

    Each profile has its own value of a metric, over the whole set. For a sample that does not fit the profile, the
    first profile that it fits stands in.
    """
    profiles = range(len(harness.engine.profiles))
    rows_not_run = 0
    for case in cases.read(folder):
        runs = {profile: run for profile in profiles if (run := _run_case(harness, context, case, profile, batch))}
        unfit = tuple(profile for profile in profiles if profile not in runs)
        for profile, (label, outputs) in runs.items():
            counts_towards = (profile, *unfit) if profile == min(runs) else (profile,)
            yield replace(case, label=label, profiles=counts_towards), outputs
        if runs:
            continue
        if must_fit:
            raise EngineFault(f"the engine has no profile for {case.label}, although the spec does")
        print(f"{case.label} fits no profile, so it was not run")
        rows_not_run += case.rows
    if rows_not_run:
        harness.job.warn(f"the engine was not run on {rows_not_run} of the samples, as they fit no profile")


def _run_case(
    harness: Harness, context: ExecutionContext, case: Case, profile: int, batch: str | None
) -> tuple[str, Arrays] | None:
    """The case's label in one profile, and the engine's outputs. None if the profile can't take the case.

    `batch` is the dimension along which a sample may be split or filled up, to a size that the profile takes.
    """
    label = case.label

    def run(arrays: Arrays) -> Arrays | None:
        nonlocal label
        label, outputs = next(harness.run(context, case.label, arrays, only=profile), (case.label, None))
        return outputs

    outputs = run(case.inputs)
    if outputs is None and case.rows and batch:
        fewest, _, most = harness.profiles[profile][batch]
        outputs = batching.run_in_batches(run, case.inputs, fewest, most)
    return None if outputs is None else (label, outputs)


def _check_for_nan(harness: Harness, context: ExecutionContext) -> None:
    """Run seeded inputs at the min, opt and max of every profile, and raise EngineFault if an output has NaN."""
    corners = [sizes for profile in harness.profiles for sizes in shapes.corners(profile)]
    for sizes in corners:
        for label, outputs in harness.run(context, inputs.label(sizes), harness.seeded_inputs(sizes)):
            for name, output in outputs.items():
                if np.isnan(output).any():
                    raise EngineFault(f"the engine's output {name!r} has NaN at {label}, on seeded inputs")
