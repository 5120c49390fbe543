"""The search for `best`: rounds of variants that are built side by side, and then raced against the leader.

The first round has the last winner and each precision. Later rounds change one more thing at a time.
Mending is slow, so a quantised graph that misses on the CPU is first timed as it is. It is mended only if it would win.
"""

from __future__ import annotations

import statistics
import time
from typing import TYPE_CHECKING

from enginebuild.common import shapes
from enginebuild.common.precisions import PRECISIONS
from enginebuild.common.settings import DEFAULT_TUNE_MINUTES
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.task import Recipe, Skip
from enginebuild.core.trials import Trials
from enginebuild.errors import Error, StepError
from enginebuild.plan import budget, building, tolerances, verifying
from enginebuild.plan.graph import Checked, Inaccurate
from enginebuild.plan.tuning import making, racing, variants
from enginebuild.plan.tuning.racing import Entrant
from enginebuild.plan.tuning.variants import Variant

if TYPE_CHECKING:
    from enginebuild.common.contracts import Measured
    from enginebuild.outputs.formats import Choice, Tried, Verdict
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import EngineTasks
    from enginebuild.plan.verifying import Verified

_WITHIN_REACH = 1.25
"""A variant that is slower than the leader by more than this factor is not tried with other Q/DQ."""

FORMAT = 1
"""The version of a stored choice. It is in the choice's key, so raising it makes every search run again."""


class Contender(NamedTuple):
    """A variant whose engine has been built."""

    variant: Variant
    entrant: Entrant
    verified: Verified | None
    """None if its graph misses on the CPU, and has not been mended."""


class Placing(NamedTuple):
    """How a race ended."""

    winner: Contender
    loser: Contender
    verdict: Verdict
    reason: str
    """`verdict` and `reason` say why the loser lost."""


def attempt(
    best: EngineTasks, variant: Variant, published: Checked, may_miss: bool, deadline: float | None = None
) -> Recipe[Contender]:
    """The recipe of a trial: build and verify a variant. `may_miss` is as for `making.graph`."""
    engine = making.engine_tasks(best, variant, published, variant.label)

    def steps() -> Recipe[Contender]:
        graph = yield from making.graph(engine, variant, published, may_miss)
        built = yield from building.build(engine, graph)
        if graph.reference is None:
            entrant = Entrant(engine, built, {})
            yield from racing.warm_up(entrant)
            return Contender(variant, entrant, None)
        try:
            verified = yield from verifying.verify(engine, built)
        except Skip as skip:
            raise StepError(str(skip)) from None
        if {"latency", "memory"} & engine.settings.budget.keys():
            verified = yield from verifying.timed(engine, verified)
        found = verifying.speedups_of(verified.verification)
        return Contender(variant, Entrant(engine, verified.built, found), verified)

    return making.named(steps(), engine.named("verify"), deadline)


def _first_miss(engine: EngineTasks, unmended: Built) -> str:
    assert unmended.graph.measured
    return tolerances.misses(engine.model, engine.precision, unmended.graph.measured)[0]


class Search:
    """One search for one model and target, on a machine that has the target's GPU."""

    def __init__(self, best: EngineTasks, published: Checked, last_winner: Variant | None) -> None:
        self._best = best
        self._model = best.model_tasks.model
        self._published = published
        profiles = best.profiles(published)
        self._opts = {name: shapes.corners(profile)[1] for name, profile in (profiles or {"default": {}}).items()}
        self._can_be_exact = variants.with_exact_profiles(profiles) != profiles
        self._tune = best.settings.tune
        can_calibrate = bool(self._model.calibration) and not published.prepared.result.facts.get("quantised")
        self._precisions = variants.usable_precisions(self._tune, best.builder, can_calibrate)
        self._last_winner = last_winner if last_winner and self._suits(last_winner) else None
        self._deadline = time.monotonic() + 60 * self._tune.get("minutes", DEFAULT_TUNE_MINUTES)
        self._always: set[Variant] = set()
        """The variants that the deadline does not apply to."""
        self._leader: Contender | None = None
        self._tried: dict[Variant, Tried] = {}
        self._first_with: dict[str, Variant] = {}
        """By the digest of an engine, the variant that first came to it."""

    def run(self) -> Recipe[Choice]:
        """Raises StepError, with what became of each variant, if none is fit to publish."""
        if not self._precisions:
            raise StepError(f"the {self._best.builder.gpus[0].name} has none of the precisions under `tune`")
        is_listed = "precisions" in self._tune
        fallbacks = [each for each in self._precisions if each in variants.FALLBACKS and not is_listed]
        first = [each for each in self._precisions if each not in fallbacks]
        plainest = Variant(min(first, key=lambda each: (each != "fp16", Variant(each).daring)))
        self._plainest = plainest
        self._always = {plainest, self._last_winner or plainest}
        likely = [Variant(precision, self._can_be_exact) for precision in first]
        if "fp16" in first:
            likely.insert(first.index("fp16") + 1, Variant("fp16", self._can_be_exact, attention_operator=True))
        if "level" not in self._best.settings.options:
            likely.append(likely[0]._replace(level=variants.HIGHEST_LEVEL))
        yield from self._round([self._last_winner or plainest, plainest, *likely])

        if self._tried[plainest]["verdict"] in ("inaccurate", "failed"):
            safer = [Variant(precision, self._can_be_exact) for precision in fallbacks]
            self._always.update(() if self._leader else safer)
            yield from self._round(safer)
        yield from self._round(self._refinements())
        return self._choice()

    def _suits(self, variant: Variant) -> bool:
        """Whether a variant that won under another spec may be tried under this one."""
        overrides_level = variant.level is not None and "level" in self._best.settings.options
        overrides_placement = variant.placement is not None and "placement" in self._model.convert
        lacks_profiles = variant.exact_profiles and not self._can_be_exact
        return variant.precision in self._precisions and not (overrides_level or overrides_placement or lacks_profiles)

    def _refinements(self) -> list[Variant]:
        """The leader with what helped another variant, and the other placement of Q/DQ where that could decide."""
        if self._leader is None:
            return []
        leader = self._leader.variant
        timed = {
            variant: statistics.geometric_mean(tried["latency_ms"].values())
            for variant, tried in self._tried.items()
            if "latency_ms" in tried
        }
        found = []
        for variant, latency in timed.items():
            is_close = latency <= _WITHIN_REACH * timed.get(leader, 0)
            if (
                PRECISIONS[variant.precision].quantises_activations
                and is_close
                and "placement" not in self._model.convert
            ):
                found.append(variant._replace(placement=None if variant.placement else "layers"))
            sibling = timed.get(variant._replace(attention_operator=False, level=None), 0)
            if latency >= (1 - racing.LEAST_NOISE) * sibling:
                continue
            if variant.attention_operator and leader.precision != "fp32":  # builders have no fp32 kernel for it
                found.append(leader._replace(attention_operator=True))
            if variant.level:
                found.append(leader._replace(level=variant.level))
        return found

    def _round(self, proposed: list[Variant]) -> Recipe[None]:
        new = [variant for variant in dict.fromkeys(proposed) if variant not in self._tried]
        contenders = yield from self._build(new, is_mending=False)
        for contender in contenders:
            if contender.verified:
                yield from self._challenge(contender)
        promising = []
        for contender in contenders:
            if not contender.verified and (yield from self._would_win(contender)):
                promising.append(contender.variant)
        for contender in (yield from self._build(promising, is_mending=True)):
            yield from self._challenge(contender)

    def _build(self, new: list[Variant], is_mending: bool) -> Recipe[list[Contender]]:
        """Build and verify variants side by side. Returns those that may be raced, the plainest first."""
        if not new:
            return []
        recipes: list[Recipe[Contender | None]] = []
        for variant in new:
            may_miss = PRECISIONS[variant.precision].quantises_weights and not is_mending
            deadline = None if variant in self._always else self._deadline
            recipes.append(attempt(self._best, variant, self._published, may_miss, deadline))
        contenders = []
        *endings, _ = yield from Trials([*recipes, self._run_source_early()]).endings()
        for variant, ending in zip(new, endings, strict=True):
            assert ending is not None
            if isinstance(ending, Error):
                self._note_failure(variant, ending)
            elif self._note_built(ending):
                contenders.append(ending)
        contenders.sort(key=lambda contender: contender.variant.daring)
        return [contender for contender in contenders if not self._is_repeat(contender)]

    def _run_source_early(self) -> Recipe[None]:
        """Every verification needs the source model's outputs at the corners. They are made while engines build."""
        yield from verifying.references_for(self._best, self._published, attempt="before-the-search")

    def _is_repeat(self, contender: Contender) -> bool:
        """A setting may change nothing for this model or this builder. Such an engine is not raced against itself."""
        first = self._first_with.setdefault(contender.entrant.built.digest, contender.variant)
        if first != contender.variant:
            self._note(contender.variant, "tie", f"the same engine as {first.name}")
        return first != contender.variant

    def _note_failure(self, variant: Variant, error: Error) -> None:
        if isinstance(error, making.NoAttention):
            return
        reason = " ".join(str(error).split("\n")[:2]).strip()
        if isinstance(error, Inaccurate):
            self._note(variant, "inaccurate", reason)
            self._note_error(variant, error.measured, error.on_gpu)
        elif variant not in self._always and time.monotonic() >= self._deadline:
            self._note(variant, "out of time", "`tune.minutes` had passed")
        else:
            self._note(variant, "failed", reason)

    def _note_built(self, contender: Contender) -> bool:
        """Returns whether it may be raced."""
        variant = contender.variant
        engine = contender.entrant.engine
        verified = contender.verified
        built = contender.entrant.built
        if verified is None:
            assert built.graph.measured
            self._note(variant, "inaccurate", _first_miss(engine, built))
            self._note_error(variant, built.graph.measured, on_gpu=False)
            return True
        excesses = budget.excesses(engine, verified)
        self._note(variant, "over budget" if excesses else "chosen", "; ".join(excesses))
        self._note_error(variant, {"errors": verified.verification["errors"]}, on_gpu=True)
        latencies = verified.verification["latency"]
        tried = self._tried[variant]
        tried["size"] = engine.history.size_of(built.digest)
        if self._opts.keys() <= latencies.keys():
            tried["latency_ms"] = {name: latencies[name]["median_ms"] for name in self._opts}
        return not excesses

    def _challenge(self, challenger: Contender) -> Recipe[None]:
        """Race a verified engine against the leader. The winner leads from then on."""
        if self._leader is None:
            self._leader = challenger
            return
        if placing := (yield from self._race(self._leader, challenger)):
            self._leader = placing.winner
            self._note(placing.loser.variant, placing.verdict, placing.reason)

    def _would_win(self, unmended: Contender) -> Recipe[bool]:
        """Mending only makes an engine slower, so one that loses as it is need not be mended."""
        if self._leader is None:
            return True
        placing = yield from self._race(self._leader, unmended)
        if placing and placing.loser is unmended:
            self._tried[unmended.variant]["reason"] += f". It was not mended, as it is {placing.reason}"
        return placing is not None and placing.winner is unmended

    def _race(self, leader: Contender, challenger: Contender) -> Recipe[Placing | None]:
        """None if the challenger could not be timed."""
        recipe = racing.race(leader.entrant, challenger.entrant, list(self._opts.values()))
        (turns,) = yield from Trials([recipe]).endings()
        if isinstance(turns, Error):
            self._note(challenger.variant, "failed", f"it could not be timed: {str(turns).splitlines()[0]}")
            return None
        times = {
            leader.variant: [each["leader_ms"] for each in turns],
            challenger.variant: [each["challenger_ms"] for each in turns],
        }
        for variant, by_size in times.items():
            medians = (round(statistics.median(each), 4) for each in by_size)
            self._tried[variant]["latency_ms"] = dict(zip(self._opts, medians, strict=True))
        plainer, bolder = sorted((leader, challenger), key=lambda contender: contender.variant.daring)
        comparison = racing.compare(times[bolder.variant], times[plainer.variant])
        if comparison.ratio >= 1 - comparison.noise:
            return Placing(plainer, bolder, *_why_no_faster(plainer.variant, comparison))
        if slowdown := self._slowdown_from_plainest(bolder.variant, comparison.noise):
            return Placing(plainer, bolder, "slower", slowdown)
        return Placing(bolder, plainer, "slower", f"{1 / comparison.ratio:.2f} times as slow as {bolder.variant.name}")

    def _slowdown_from_plainest(self, variant: Variant, noise: float) -> str | None:
        """A gain in one profile may outweigh a loss in another, unless it is then slower than the plainest."""
        plainest = self._tried[self._plainest]
        if plainest["verdict"] not in ("chosen", "slower", "tie"):
            return None
        for profile, limit in plainest.get("latency_ms", {}).items():
            ratio = self._tried[variant]["latency_ms"][profile] / max(limit, 1e-6)
            if ratio > 1 + noise:
                return f"{ratio:.2f} times as slow as {plainest['name']} in the profile {profile}"
        return None

    def _note(self, variant: Variant, verdict: Verdict, reason: str) -> None:
        tried: Tried = {"name": variant.name, "precision": variant.precision, "verdict": verdict, "reason": reason}
        self._tried[variant] = {**self._tried.get(variant, tried), **tried}

    def _note_error(self, variant: Variant, measured: Measured, on_gpu: bool) -> None:
        if errors := measured.get("errors"):
            self._tried[variant]["error"] = max(errors.values())
            self._tried[variant]["error_on"] = "GPU" if on_gpu else "CPU"

    def _choice(self) -> Choice:
        tried = list(self._tried.values())
        if self._leader is None:
            lines = [f"{each['name']}: {each['verdict']}: {each['reason']}" for each in tried]
            raise StepError("\n".join(["no variant of the model is fit to publish:", *lines]))
        self._note(self._leader.variant, "chosen", "")
        return {
            "version": FORMAT,
            "chosen": self._leader.variant.chosen_on(self._best.builder.gpus[0].identity),
            "tried": list(self._tried.values()),
            "gpu_misses": self._leader.entrant.built.candidate.misses,
        }


def _why_no_faster(plainer: Variant, comparison: racing.Comparison) -> tuple[Verdict, str]:
    if comparison.ratio > 1 + comparison.noise:
        return "slower", f"{comparison.ratio:.2f} times as slow as {plainer.name}"
    return "tie", f"no faster than {plainer.name} by more than the noise, {comparison.noise:.0%}"
