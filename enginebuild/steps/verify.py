"""Run an engine on the GPU, against the source model's outputs. Built does not mean right.

RTX starts on kernels that take any shape, and swaps in ones compiled for each shape that it meets. A user
gets both, so both are run.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from enginebuild.core.job import Facts, Job
from enginebuild.data import cases, inputs
from enginebuild.data.cases import Arrays, Case
from enginebuild.data.measure import Measurements
from enginebuild.errors import StepError
from enginebuild.trt.session import Session
from enginebuild.trt.trial import Elsewhere, Trial, start

KERNELS = "runtime.cache"
_TIMING_SECONDS = 0.1


def run(job: Job) -> Facts:
    try:
        with start(job) as trial:
            facts = _verify(job, trial)
    except Elsewhere as reason:
        return {"skipped": str(reason)}
    if trial.kernels:
        (job.out / KERNELS).write_bytes(trial.kernels)
    return facts


def _verify(job: Job, trial: Trial) -> Facts:
    measurements, count = Measurements(), 0

    def count_in(results: Iterator[tuple[Case, Arrays]]) -> None:
        nonlocal count
        for case, outputs in results:
            if job.params.get("keep_outputs"):  # the user's measure may import torch, so it runs elsewhere
                cases.write(replace(case, inputs={}), job.out, 2 * count)
                cases.write(replace(case, inputs={}, outputs=outputs), job.out, 2 * count + 1)
            else:
                measurements.add(case, outputs)
            count += 1

    with trial.session("NONE") as session:
        count_in(_results(job, trial, session, "reference"))
        count_in(_corners(job, trial, session))
        if not trial.specialises:
            latency = trial.latency(session, _TIMING_SECONDS)
    if trial.specialises:
        with trial.session("EAGER") as session:
            count_in(_corners(job, trial, session))
            latency = trial.latency(session, _TIMING_SECONDS)
    if not count:
        reason = "the engine runs and gives no NaN, but the source model can't be run to compare with"
        return {"unchecked": reason, "latency": latency}
    return {**({} if job.params.get("keep_outputs") else measurements.facts()), "latency": latency}


def _results(job: Job, trial: Trial, session: Session, source: str) -> Iterator[tuple[Case, Arrays]]:
    """Each case of a reference step, with the engine's outputs. Only a sample may fit no profile."""
    for case in cases.read(job.inputs[source]) if source in job.inputs else ():
        fits = False
        for label, outputs in trial.run(session, case.label, case.inputs):
            fits = True
            yield replace(case, label=label), outputs
        if not fits and source == "corners":
            raise StepError(f"the engine has no profile for {case.label}, although the spec does")
        if not fits:
            print(f"{case.label} fits no profile, so it was not run")


def _corners(job: Job, trial: Trial, session: Session) -> Iterator[tuple[Case, Arrays]]:
    """Min, opt and max of every profile. With nothing to compare with, they must at least be numbers."""
    if "corners" in job.inputs and any(job.inputs["corners"].glob("*.case")):
        yield from _results(job, trial, session, "corners")
        return
    for profile in range(len(trial.profiles)):
        for corner in range(3):
            sizes, arrays = trial.seeded(profile, corner)
            for label, outputs in trial.run(session, inputs.label(sizes), arrays):
                for name, output in outputs.items():
                    if np.isnan(output).any():
                        raise StepError(f"the engine's output {name!r} has NaN at {label}, on seeded inputs")
