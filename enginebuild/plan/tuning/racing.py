"""Time two engines in turns, and say which is to be preferred.

The plainer one is, unless the other is faster by more than the noise. So chance never buys a lossier or larger engine.
"""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING

from enginebuild.common.tuples import NamedTuple
from enginebuild.core.task import Recipe
from enginebuild.plan import kinds

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import EngineTasks

LEAST_NOISE = 0.02
"""A smaller gain does not count, however steady the timings are."""


class Entrant(NamedTuple):
    """An engine that can be timed."""

    engine: EngineTasks
    built: Built
    found: contracts.SpeedupFindings


class Comparison(NamedTuple):
    """How a bolder engine did against a plainer one, at each size."""

    ratios: list[float]
    """Its latency over the plainer one's."""
    noise: float
    """The share by which a ratio may be off."""

    @property
    def ratio(self) -> float:
        return statistics.geometric_mean(self.ratios)


def warm_up(entrant: Entrant) -> Recipe[None]:
    """Run an engine beside others, so that RTX does not compile its kernels while a race holds the GPU."""
    engine = entrant.engine
    params: contracts.BenchParams = {**engine.run_params(entrant.built), "seconds": 0, "specialise": False, "found": {}}
    step = engine.run_step(kinds.BENCH, params, entrant.built, {})
    step.name = engine.named("warm-up")
    step.most_on_gpu = engine.most_on_gpu
    yield from step.result()


def race(leader: Entrant, challenger: Entrant, sizes: list[dict[str, int]]) -> Recipe[list[contracts.Turns]]:
    params: contracts.RaceParams = {
        "leader": {**leader.engine.run_params(leader.built), "found": leader.found},
        "challenger": {**challenger.engine.run_params(challenger.built), "found": challenger.found},
        "sizes": sizes,
    }
    engine = challenger.engine
    inputs = {"leader": leader.built.result, "challenger": challenger.built.result}
    plugins = engine.settings.options.get("plugins", [])
    step = engine.step(kinds.RACE, params, challenger.built.graph, inputs, plugins, on_gpu=True)
    step.name = engine.named("race")
    step.context["contestants"] = [each.engine.context(each.built.graph) for each in (leader, challenger)]
    result = yield from step.result()
    return result.facts["turns"]


def compare(bolder: list[list[float]], plainer: list[list[float]]) -> Comparison:
    """Each argument has, for each size, the latency in each turn. The noise is twice the ratio's standard error."""
    ratios = []
    noise = LEAST_NOISE
    for bolder_ms, plainer_ms in zip(bolder, plainer, strict=True):
        by_turn = [max(one, 1e-6) / max(other, 1e-6) for one, other in zip(bolder_ms, plainer_ms, strict=True)]
        ratios.append(statistics.median(by_turn))
        noise = max(noise, 2 * statistics.stdev(map(math.log, by_turn)) / math.sqrt(len(by_turn)))
    return Comparison(ratios, noise)
