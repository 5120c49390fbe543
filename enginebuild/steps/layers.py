"""Time each layer of an engine, at the opt of each of its profiles. The engine must have been built as `detailed`.

TensorRT's profiler does not see into a CUDA graph, so these are plain launches, and add up to more than the latency.
"""

import statistics
from collections import defaultdict
from typing import Any

from enginebuild.common.contracts import LayersFacts, LayersParams, LayerTime
from enginebuild.core.job import Job
from enginebuild.trt import layers
from enginebuild.trt.harness import Harness, WrongGpu, start
from enginebuild.trt.runtime.context import Speedups

_RUNS = 21


def run(job: Job[LayersParams]) -> LayersFacts:
    try:
        with start(job) as harness:
            found: dict[str, list[LayerTime]] = {}
            timed = []
            for name, opt in harness.opts().items():
                if opt not in timed:  # an exact profile repeats an opt
                    timed.append(opt)
                    job.phase(f"timing the layers of profile {name}")
                    found[name] = _time_layers(harness, opt, job.params["specialise"])
            return {"layers": found}
    except WrongGpu as reason:
        return {"skipped": str(reason)}


def _time_layers(harness: Harness, sizes: dict[str, int], specialise: bool) -> list[LayerTime]:
    trt = harness.engine.library.trt
    values = harness.engine_inputs(harness.seeded_inputs(sizes))
    runs: list[dict[str, float]] = []
    profiler = _profiler(trt, runs)
    with harness.execution_context(Speedups(specialise="EAGER" if specialise else "NONE")) as context:
        context.run_arrays(values)
        trt_context = context.launcher.trt_context
        trt_context.profiler = profiler
        for _ in range(_RUNS):
            runs.append(defaultdict(float))
            with harness.engine.device:
                context.enqueue()  # the inputs are there already, so their copying is no part of the first layer
                harness.engine.device.wait(context.numpy_memory.stream)
        with harness.engine.device:
            inspector = harness.engine.trt_engine.create_engine_inspector()
            inspector.execution_context = trt_context
            information = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        del inspector, trt_context  # so that the context is freed before its activations are
    print(information)
    times = {name: round(statistics.median(run[name] for run in runs), 5) for name in runs[-1]}
    return layers.describe(information, times)


def _profiler(trt: Any, runs: list[dict[str, float]]) -> Any:
    """The class is made here because its base comes from whichever TensorRT package was loaded."""

    class Profiler(trt.IProfiler):  # type: ignore[misc]
        """Adds each layer's time to the last of `runs`. A layer in a loop is reported several times."""

        def report_layer_time(self, name: str, ms: float) -> None:
            runs[-1][name] += ms

    return Profiler()
