"""Hold an engine against its `budget`. The parent does that, so the budget is in no engine's key."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import words
from enginebuild.core.task import Recipe, Skip
from enginebuild.errors import StepError
from enginebuild.plan import verifying
from enginebuild.plan.verifying import Verified

if TYPE_CHECKING:
    from enginebuild.plan.building import Built
    from enginebuild.plan.engine import EngineTasks


def verify_within_budget(engine: EngineTasks, built: Built) -> Recipe[Verified]:
    """As `verifying.verify`. It also raises StepError if the engine costs too much."""
    skipped = None
    try:
        verified = yield from verifying.verify(engine, built)
    except Skip as skip:
        assert isinstance(skip.value, Verified)
        verified = skip.value
        skipped = str(skip)
    if engine.variant:
        verified = yield from verifying.timed(engine, verified)
    if skipped:
        raise Skip(skipped, _held(engine, verified))
    return _held(engine, verified)


def excesses(engine: EngineTasks, verified: Verified) -> list[str]:
    """Each way in which an engine is known to be over its budget."""
    budget = engine.settings.budget
    found = []
    if "size" in budget and (size := engine.history.size_of(verified.built.digest)) > budget["size"]:
        found.append(f"its size is {_over(size, budget['size'])}")
    for profile, latency in verified.verification.get("latency", {}).items():
        where = f" in the profile {profile}" if latency["sizes"] else ""
        if latency["memory"] > budget.get("memory", latency["memory"]):
            found.append(f"its GPU memory{where} is {_over(latency['memory'], budget['memory'])}")
        if latency["median_ms"] > budget.get("latency", latency["median_ms"]) and not _is_timed_elsewhere(engine):
            found.append(f"its latency{where} is {latency['median_ms']:g} ms, and may be {budget['latency']:g} ms")
    return found


def _held(engine: EngineTasks, verified: Verified) -> Verified:
    """`verified`, with a warning for each part of the budget that could not be measured."""
    budget = engine.settings.budget
    if over := excesses(engine, verified):
        raise StepError("\n".join(["the engine is over its `budget`, so it is not published:", *over]))
    timed = verified.verification.get("latency", {})
    if "reason" in verified.verification:
        why = verified.verification["reason"]
    elif len(timed) < max(len(engine.profiles(verified.built.graph)), 1):
        why = "a profile could not be timed"
    elif _is_timed_elsewhere(engine) and "latency" in budget:
        return _unchecked(engine, verified, ["latency"], "this GPU is not the target's")
    else:
        return verified
    return _unchecked(engine, verified, [key for key in ("latency", "memory") if key in budget], why)


def _is_timed_elsewhere(engine: EngineTasks) -> bool:
    """Whether this machine's GPU is another than the target names, so that a latency says nothing of the target."""
    return bool(engine.builder.gpus) and engine.builder.foreign


def _unchecked(engine: EngineTasks, verified: Verified, keys: list[str], why: str) -> Verified:
    if not keys:
        return verified
    message = f"its {' and '.join(keys)} could not be held against the `budget`: {why}"
    if engine.require_verified:
        raise StepError(f"{message}, and --require-verified was given")
    return verified._replace(warnings=[*verified.warnings, message])


def _over(count: int, limit: int) -> str:
    if words.size(count) == words.size(limit):
        return f"{count:,} bytes, and may be {limit:,}"
    return f"{words.size(count)}, and may be {words.size(limit)}"
