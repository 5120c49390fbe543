"""Time two engines of one model in turns, so that a change in the GPU's clock or temperature bears on both alike.

The job's inputs are the two engines: `leader` and `challenger`.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from enginebuild.common.contracts import Contestant, Context, RaceFacts, RaceParams, Turns
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.trt.harness import Harness, WrongGpu, default_speedups, start
from enginebuild.trt.latency import Stopwatch
from enginebuild.trt.runtime.context import ExecutionContext

_TURNS = 8
_SECONDS_PER_TURN = 0.04


class _Started(NamedTuple):
    """An engine that is ready to run."""

    harness: Harness
    context: ExecutionContext

    def stopwatch(self, sizes: dict[str, int]) -> Stopwatch:
        return Stopwatch(self.context, self.harness.engine_inputs(self.harness.seeded_inputs(sizes)))


def run(job: Job[RaceParams]) -> RaceFacts:
    params = job.params
    leader_context, challenger_context = job.context["contestants"]
    try:
        with (
            _started(job, "leader", params["leader"], leader_context) as leader,
            _started(job, "challenger", params["challenger"], challenger_context) as challenger,
        ):
            job.phase("timing in turns")
            return {"turns": [_take_turns(leader.stopwatch(at), challenger.stopwatch(at)) for at in params["sizes"]]}
    except WrongGpu as reason:
        raise StepError(str(reason)) from None


@contextmanager
def _started(job: Job[RaceParams], name: str, contestant: Contestant, context: Context) -> Iterator[_Started]:
    own_job: Job[Contestant] = Job(contestant, {"engine": job.inputs[name]}, job.out, job.scratch)
    own_job = replace(own_job, context={**job.context, **context}, phase=job.phase, warn=job.warn, retire=job.retire)
    with start(own_job) as harness, harness.execution_context(default_speedups(contestant["found"])) as started:
        yield _Started(harness, started)


def _take_turns(leader: Stopwatch, challenger: Stopwatch) -> Turns:
    medians: dict[Stopwatch, list[float]] = {leader: [], challenger: []}
    order = [leader, challenger]
    for _ in range(_TURNS):
        for stopwatch in order:
            medians[stopwatch].append(round(statistics.median(stopwatch.sample(_SECONDS_PER_TURN)), 5))
        order.reverse()  # so that neither always goes first
    return {"leader_ms": medians[leader], "challenger_ms": medians[challenger]}
