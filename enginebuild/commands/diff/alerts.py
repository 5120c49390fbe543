"""What a reviewer must not miss: a change for the model's callers, or less assurance that it is right."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from enginebuild.commands.diff.measures import measured_on
from enginebuild.commands.diff.reasons import value_of
from enginebuild.common import bounds
from enginebuild.common.precisions import PRECISIONS
from enginebuild.outputs import figures

if TYPE_CHECKING:
    from enginebuild.common.contracts import Bound, OutputInfo, TensorInfo
    from enginebuild.outputs.formats import ArtifactEntry, Record
    from enginebuild.outputs.spec_values import SpecValues

Bounds = dict[tuple[str, str], "Bound"]
"""By output and metric."""

_TOLERANCE = "tolerance"
"""In place of a metric, for an output's error of any kind."""


class Alert(NamedTuple):
    """One thing that stands out."""

    kind: Literal["signature", "bound", "check"]
    text: str


def between(old: Record | None, new: Record, values: SpecValues) -> list[Alert]:
    """Without `old`, the artifact is a new one."""
    after = new["manifest"]
    before = old["manifest"] if old else None
    found = []
    if old and before:
        changes = [*_tensors("input", before["inputs"], after["inputs"])]
        changes += _tensors("output", before["outputs"], after["outputs"])
        changes += _narrower_ranges(before, after)
        found += [Alert("signature", text) for text in changes]
        found += [Alert("bound", text) for text in (*_loosened(old, new, values), *_larger_budget(old, new, values))]
    return found + [Alert("check", text) for text in _weaker_checks(before, after)]


def _tensors(
    role: str, old: Sequence[TensorInfo | OutputInfo], new: Sequence[TensorInfo | OutputInfo]
) -> Iterator[str]:
    before = {tensor["name"]: _type_of(tensor) for tensor in old}
    after = {tensor["name"]: _type_of(tensor) for tensor in new}
    for name in {**before, **after}:
        if name not in after:
            yield f"the {role} {name} is gone"
        elif name not in before:
            yield f"there is a new {role} {name}, {after[name]}"
        elif before[name] != after[name]:
            yield f"the {role} {name} went from {before[name]} to {after[name]}"
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield f"the {role}s are in another order: {', '.join(after)}"


def _type_of(tensor: TensorInfo | OutputInfo) -> str:
    dims = "of unknown rank" if tensor["shape"] is None else ", ".join(map(str, tensor["shape"]))
    return f"{tensor['dtype']}[{dims}]"


def _narrower_ranges(old: ArtifactEntry, new: ArtifactEntry) -> Iterator[str]:
    before = _ranges(old)
    after = _ranges(new)
    for dim in sorted(before.keys() & after.keys()):
        if not all(_is_covered(each, after[dim]) for each in before[dim]):
            shown = (" and ".join(f"{low} to {high}" for low, high in each[dim]) for each in (before, after))
            yield f"it takes fewer sizes of {dim}: {' -> '.join(shown)}"


def _ranges(entry: ArtifactEntry) -> dict[str, list[tuple[int, int]]]:
    """Each dimension's min and max in each profile, sorted."""
    found: dict[str, set[tuple[int, int]]] = {}
    for profile in entry.get("profiles", {}).values():
        for dim, sizes in profile.items():
            found.setdefault(dim, set()).add((min(sizes, default=0), max(sizes, default=0)))
    return {dim: sorted(each) for dim, each in found.items()}


def _is_covered(wanted: tuple[int, int], ranges: list[tuple[int, int]]) -> bool:
    first_missing = wanted[0]
    for low, high in ranges:
        if low <= first_missing <= high:
            first_missing = high + 1
    return first_missing > wanted[1]


def _loosened(old: Record, new: Record, values: SpecValues) -> Iterator[str]:
    """Where both records have the bounds that their figures were held to, those count. Else the spec's values do."""
    before = _applied_bounds(old["manifest"])
    after = _applied_bounds(new["manifest"])
    if before and after:
        outputs = {output["name"] for output in new["manifest"]["outputs"]}
        gone = {output["name"] for output in old["manifest"]["outputs"]} - outputs
        before = {key: bound for key, bound in before.items() if key[0] not in gone}
        yield from _looser(before, after)
        return
    for key in ("tolerance", "accuracy"):
        if old["spec"].get(key) == new["spec"].get(key):
            continue
        was = value_of(old, key, values)
        now = value_of(new, key, values)
        if was is None or now is None:
            if key == "tolerance" or was != {}:
                yield f"the {key} changed, and may have been loosened: one of its values is not recorded"
        elif key == "accuracy":
            yield from _looser(_metric_bounds(was), _metric_bounds(now))
        else:
            names = sorted({"*", *was, *now})
            precision = new["manifest"]["precision"]
            yield from _looser(_tolerances(was, names, precision), _tolerances(now, names, precision))
    if not before:  # naming an output under `accuracy` takes it out of the default tolerance
        unjudged = {key: bound for key, bound in after.items() if key[1] == _TOLERANCE and not bound}
        if old["spec"].get("accuracy") != new["spec"].get("accuracy") and "accuracy" not in old["spec"]:
            yield from (f"the error of {output} is no longer judged" for output, _ in unjudged)


def _larger_budget(old: Record, new: Record, values: SpecValues) -> Iterator[str]:
    """Its reason has the two values."""
    before = value_of(old, "budget", values) or {}
    after = value_of(new, "budget", values) or {}
    for name, limit in before.items():
        if after.get(name, math.inf) > limit:
            yield f"the budget for {name} was {'loosened' if name in after else 'removed'}"


def _applied_bounds(entry: ArtifactEntry) -> Bounds:
    """Empty for an artifact that is unchecked, or from release 91e2b92. A part's bound follows from the tolerance."""
    found = {}
    for measured in (measured_on(entry, "GPU"), measured_on(entry, "CPU")):
        for figure in figures.stored(measured):
            if figure.metric != bounds.PART_L2:
                found[figure.output, _TOLERANCE if figure.metric in bounds.ERRORS else figure.metric] = figure.bound
    return found


def _metric_bounds(accuracy: dict[str, dict[str, Bound]]) -> Bounds:
    return {(output, metric): bound for output, metrics in accuracy.items() for metric, bound in metrics.items()}


def _tolerances(written: dict[str, float], names: list[str], precision: str) -> Bounds:
    """`best`, which is no row of the table, is held to the tolerance of fp16."""
    default = written.get("*", PRECISIONS.get(precision, PRECISIONS["fp16"]).tolerance)
    return {(name, _TOLERANCE): {"max": written.get(name, default)} for name in names}


def _looser(before: Bounds, after: Bounds) -> Iterator[str]:
    for (output, metric), was in before.items():
        now = after.get((output, metric), {})
        is_lower = now.get("min", -math.inf) < was.get("min", -math.inf)
        is_higher = now.get("max", math.inf) > was.get("max", math.inf)
        if not is_lower and not is_higher:
            continue
        of_output = "" if output == "*" else f" of {output}"
        if not now:
            name = "the error" if metric == _TOLERANCE else metric
            yield f"{name}{of_output} is no longer judged; it was {bounds.describe(was)}"
        elif metric == _TOLERANCE:
            yield f"the tolerance{of_output} was loosened from {was['max']:g} to {now['max']:g}"
        else:
            yield f"{metric}{of_output} was loosened from {bounds.describe(was)} to {bounds.describe(now)}"


def _weaker_checks(old: ArtifactEntry | None, new: ArtifactEntry) -> Iterator[str]:
    check = new["check"]
    is_as_before = old is not None and old["sha256"] == new["sha256"] and old["check"]["status"] != "passed"
    if check["status"] != "passed" and not is_as_before:
        yield f"the check was skipped ({check.get('reason', 'no reason is recorded')})"
    if old is None:
        return
    if old.get("verified") and not new.get("verified"):
        yield f"it is no longer verified on a GPU ({new['verification']['reason']})"
    if old["check"].get("inputs") == "real" and check.get("inputs") == "random":
        yield "it is checked on random inputs, and was on real samples"
    elif "samples" in old["check"] and "samples" in check:
        before = old["check"]["samples"]["checked"]
        after = check["samples"]["checked"]
        if after < before:
            yield f"it is checked on fewer samples: {before:,} -> {after:,}"
    if old["check"].get("against") == "source" and check.get("against", "source") != "source":
        yield "it is checked against a changed graph, and was against the source model"
    if "metrics" in old["check"]:  # release 91e2b92 recorded no caveats
        yield from (caveat for caveat in _caveats(new) if caveat not in _caveats(old))


def _caveats(entry: ArtifactEntry) -> list[str]:
    return list(dict.fromkeys([*entry["check"].get("caveats", []), *measured_on(entry, "GPU").get("caveats", [])]))
