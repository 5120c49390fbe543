"""Find out whether the faster ways to run an engine are right: RTX's specialised kernels, and CUDA graphs.

Each is compared with the source model at the corners of the profiles, and its errors with those of plain launches.
"""

from collections.abc import Callable, Iterator

import numpy as np

from enginebuild.accuracy import cases
from enginebuild.accuracy.cases import Arrays, Case
from enginebuild.accuracy.measure import Measurements
from enginebuild.common.contracts import SpeedupFindings
from enginebuild.errors import StepError
from enginebuild.trt.harness import Harness, raise_if_in_doubt
from enginebuild.trt.runtime.context import ExecutionContext, Speedups
from enginebuild.trt.runtime.replay import CALLS_BEFORE_CAPTURE

# An error is held against `factor * the error of plain launches + margin`.
_WRONG = (2, 0.005)
"""Above this, the user is warned."""
_AS_GOOD = (1.25, 0.0005)
"""Up to this, specialised kernels are used."""


def check_specialised(
    harness: Harness, plain: Measurements, run_corners: Callable[[ExecutionContext], Iterator[tuple[Case, Arrays]]]
) -> SpeedupFindings:
    """Run the corners on RTX's specialised kernels, if the engine has any."""
    if not harness.specialises:
        return {}
    measured = Measurements()
    try:
        with harness.execution_context(Speedups(specialise="EAGER")) as context:
            for case, outputs in run_corners(context):
                measured.add(case, outputs)
    except StepError as failure:
        raise_if_in_doubt(harness.job, failure)
        measured.add_problem(str(failure))
    if fault := _excess(measured, plain, *_WRONG):
        harness.job.warn(
            f"the kernels that {harness.engine.library} specialises to a shape are wrong on this GPU: {fault}. "
            "load_engine leaves them off. In any other runtime, which has them on by default, set "
            "DynamicShapesKernelSpecializationStrategy to NONE"
        )
        return {"specialised": "wrong"}
    if not measured.cases:
        return {}
    if _excess(measured, plain, *_AS_GOOD):
        return {"specialised": "less accurate"}
    return {"specialised": "right", "specialised_errors": measured.errors}


def check_replay(harness: Harness, context: ExecutionContext, plain: Measurements) -> SpeedupFindings:
    """Capture a graph at each opt and min, and replay it on other values than it was captured with."""
    assert context.replays
    measured = Measurements()
    try:
        for arrays in (*harness.seeded_opts, *harness.seeded_mins):
            harness.job.phase("capturing a CUDA graph")
            _replay_at(harness, context, arrays, measured)
    except StepError as failure:
        raise_if_in_doubt(harness.job, failure)
        measured.add_problem(str(failure))
    if fault := _excess(measured, plain, *_WRONG):
        harness.job.warn(f"the engine is wrong as a CUDA graph: {fault}. load_engine launches it plainly")
        return {"cuda_graphs": "wrong"}
    if context.replays.failure and harness.job.context.get("shares_gpu"):
        raise context.replays.failure  # it may succeed with the GPU's memory to itself
    if context.replays.obstacle:
        print(f"it can't be captured as a CUDA graph: {context.replays.obstacle}")
        return {"cuda_graphs": "not captured"}
    return {"cuda_graphs": "right"} if measured.cases else {}


def _replay_at(harness: Harness, context: ExecutionContext, arrays: Arrays, measured: Measurements) -> None:
    """Capture a graph on `arrays`, and add to `measured` its outputs for each corner that has their shapes."""
    values = harness.engine_inputs(arrays)
    launched = [context.run_arrays(values) for _ in range(CALLS_BEFORE_CAPTURE)]
    replayed = [context.run_arrays(values) for _ in range(2)]
    if not context.was_replayed:
        return
    if _vary(launched) and not _vary(replayed):
        measured.add_problem("its random numbers are the same in every call")
    folder = harness.job.inputs.get("corners")
    for case in cases.read(folder) if folder else ():
        if all(case.inputs[name].shape == array.shape for name, array in arrays.items()):
            measured.add(case, context.run_arrays(harness.engine_inputs(case.inputs)))


def _vary(runs: list[Arrays]) -> bool:
    """Whether two runs on the same inputs differ by more than the order of additions can explain."""
    for name, first in runs[0].items():
        one, other = (np.nan_to_num(each.astype(np.float64)) for each in (first, runs[1][name]))
        if np.linalg.norm(one - other) > _WRONG[1] * np.linalg.norm(one):
            return True
    return False


def _excess(measured: Measurements, plain: Measurements, factor: float, margin: float) -> str | None:
    """The first way in which `measured` is worse than `plain` by more than is allowed. None if there is none."""
    if measured.problems:
        return measured.problems[0]
    for name, error in measured.errors.items():
        if error > factor * plain.errors[name] + margin:
            return f"the error of {name!r} is {error:.3g} at {measured.worst[name]}, not {plain.errors[name]:.2g}"
    return None
