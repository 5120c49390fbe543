"""Hold the growth of each measure against `--max-error`, `--max-latency` and `--max-size`."""

from collections.abc import Mapping
from typing import NamedTuple

from enginebuild.commands.diff.changes import ArtifactChange
from enginebuild.commands.diff.measures import Measure, MeasureKind

_SLACK = 1e-9
"""So that 1.0 to 1.1 is within 10%, although floats make it a little more."""


class Breach(NamedTuple):
    """A measure that grew past its limit, or that was not taken again: skipping a check must not pass the gate."""

    path: str
    measure: Measure
    limit: float


class Gap(NamedTuple):
    """An artifact that changed, and has nothing to hold against a limit. That is no breach."""

    path: str
    kind: MeasureKind
    cause: str


class Verdict(NamedTuple):
    """What some limits make of a comparison."""

    breaches: list[Breach]
    gaps: list[Gap]


def judge(changes: list[ArtifactChange], limits: Mapping[MeasureKind, float]) -> Verdict:
    """An artifact that was added or removed has not grown."""
    verdict = Verdict([], [])
    for change in changes:
        if change.status not in ("changed", "same file"):
            continue
        for kind, limit in limits.items():
            if kind == "latency" and change.entry["kind"] == "onnx":
                continue
            measures = [each for each in change.measures if each.kind == kind]
            past = [each for each in measures if each.is_lost or (each.growth or 0) > limit + _SLACK]
            verdict.breaches.extend(Breach(change.path, each, limit) for each in past)
            causes = [each.obstacle for each in measures if each.obstacle]
            if not causes and not past and all(each.growth is None for each in measures):
                causes = ["it was not measured both before and after"]
            verdict.gaps.extend(Gap(change.path, kind, cause) for cause in dict.fromkeys(causes))
    return verdict
