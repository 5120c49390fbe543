"""How long an engine takes on the GPU alone: by CUDA events, warmed up, with its inputs already there."""

import statistics
from collections.abc import Sequence
from typing import Any

from enginebuild.common.contracts import Latency
from enginebuild.trt.runtime.context import ExecutionContext
from enginebuild.trt.runtime.replay import CALLS_BEFORE_CAPTURE

_WARM_UP_SHARE = 0.25
_MIN_RUNS = 3
_MAX_RUNS = 20_000


class Stopwatch:
    """Times one call of an engine again and again, as `load_engine` runs it once its shape has been repeated."""

    def __init__(self, context: ExecutionContext, values: Sequence[Any]) -> None:
        """Nothing else may be run on `context` while this is in use."""
        self._context = context
        for _ in range(CALLS_BEFORE_CAPTURE + 1):
            context.run_arrays(values)  # it leaves the shapes, addresses and inputs in place for `enqueue`
        self._estimate_ms = statistics.median(self._times(_MIN_RUNS))

    def sample(self, seconds: float) -> list[float]:
        """The milliseconds of each run in about `seconds`, after warming up for a quarter of that."""
        runs_that_fit = round(1000 * seconds / max(self._estimate_ms, 0.01))
        runs = min(_MAX_RUNS, max(_MIN_RUNS, runs_that_fit))
        self._times(round(runs * _WARM_UP_SHARE))
        return self._times(runs)

    def _times(self, runs: int) -> list[float]:
        context = self._context
        with context.engine.device:
            return context.engine.device.time(context.enqueue, context.numpy_memory.stream, runs)


def measure(context: ExecutionContext, values: Sequence[Any], sizes: dict[str, int], seconds: float) -> Latency:
    """Time the engine on `values` for about `seconds`.

    `sizes` are those of the named dimensions in `values`. They only label the figures.
    """
    times_ms = sorted(Stopwatch(context, values).sample(seconds))
    runs = len(times_ms)
    return {
        "sizes": sizes,
        "median_ms": round(statistics.median(times_ms), 4),
        "p99_ms": round(times_ms[int(0.99 * runs)], 4),
        "per_second": round(1000 * runs / max(sum(times_ms), 1e-6), 1),
        "runs": runs,
        "memory": context.engine.gpu_memory(context.engine.choose_profile(context.sizes(values))),
    }
