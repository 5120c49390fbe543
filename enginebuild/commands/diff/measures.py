"""An artifact's accuracy, latency and size, before and after."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from enginebuild.common import bounds
from enginebuild.outputs import figures

if TYPE_CHECKING:
    from enginebuild.common.contracts import Latency
    from enginebuild.outputs.formats import ArtifactEntry, Check, LockRecord, Verification

MeasureKind = Literal["error", "latency", "size"]
Device = Literal["CPU", "GPU"]

_ROUNDING = 1e-5
"""A loss of accuracy up to this is the rounding of float32, and has not grown however small it was before."""


class Measure(NamedTuple):
    """One number of an artifact. A side that did not measure it has None."""

    kind: MeasureKind
    name: str
    """Such as `top1 of logits on the GPU`."""
    old: float | None
    new: float | None
    growth: float | None = None
    """How much worse it is, as a share: 0.1 is 10%. None if the two can't be compared."""
    obstacle: str = ""
    """Why they can't, although both were measured."""
    is_lost: bool = False
    """Whether the new artifact was not measured in this way at all, while the old one was."""
    is_score: bool = False
    """Whether more is better, as for `top1`. Then `growth` is that of its distance from a perfect score."""


def between(old: LockRecord | None, new: LockRecord | None) -> list[Measure]:
    old_size, new_size = (size_of(record) if record else None for record in (old, new))
    size = Measure("size", "size", old_size, new_size, _growth(old_size, new_size))
    before, after = (record["manifest"] if record else None for record in (old, new))
    return [*_accuracy(before, after, "GPU"), *_accuracy(before, after, "CPU"), *_latency(before, after), size]


def size_of(record: LockRecord) -> int | None:
    """In bytes. A graph's includes its weights, and is None if they are in a file whose size is not recorded."""
    entry = record["manifest"]
    if entry["kind"] != "onnx" or not entry["beside"]:
        return entry["size"]
    return entry["size"] + record["weights_size"] if "weights_size" in record else None


def measured_on(entry: ArtifactEntry | None, device: Device) -> Check | Verification:
    """On the CPU, an engine has the figures of its graph."""
    if entry is None:
        return {}
    return entry["check"] if device == "CPU" else entry.get("verification", {})


def _accuracy(old: ArtifactEntry | None, new: ArtifactEntry | None, device: Device) -> Iterator[Measure]:
    before = _figures(measured_on(old, device))
    after = _figures(measured_on(new, device))
    for key in {**after, **before}:
        was = before.get(key)
        now = after.get(key)
        figure = now if now and now.metric != figures.UNNAMED_ERROR else was or now
        assert figure
        name = f"{figures.name_of(figure)} on the {device}"
        measure = Measure("error", name, was.value if was else None, now.value if now else None)
        if not was or not now:
            yield measure._replace(is_lost=new is not None and not after)
        elif was.metric != now.metric and figures.UNNAMED_ERROR not in (was.metric, now.metric):
            yield measure._replace(obstacle="it is measured in another way")
        else:
            yield measure._replace(growth=_growth_of_loss(was, now), is_score=_is_score(now))


def _figures(measured: Check | Verification) -> dict[tuple[str, str], bounds.Figure]:
    """By output and metric. An output's error is under one name, as release 91e2b92 did not say which kind it is."""
    found = {}
    for output, error in measured.get("errors", {}).items():
        found[output, figures.UNNAMED_ERROR] = bounds.Figure(output, figures.UNNAMED_ERROR, error, {})
    for figure in figures.stored(measured):
        if figure.metric not in (bounds.L2, bounds.MISMATCH, bounds.COMPARE):
            found[figure.output, figure.metric] = figure
        else:
            found[figure.output, figures.UNNAMED_ERROR] = figure
    return found


def _growth_of_loss(old: bounds.Figure, new: bounds.Figure) -> float | None:
    before = _loss(old)
    after = _loss(new)
    if before is not None and after is not None and max(before, after) <= _ROUNDING:
        return 0.0
    return _growth(before, after)


def _is_score(figure: bounds.Figure) -> bool:
    return figure.metric in bounds.METRICS and bounds.METRICS[figure.metric].side == "min"


def _loss(figure: bounds.Figure) -> float | None:
    """How far a figure is from perfect. None for the user's own metric: nothing says what value of that is perfect."""
    if figure.metric == "psnr":
        return float(10 ** (-max(figure.value, 0) / 20))
    if _is_score(figure):
        return max(1 - figure.value, 0)
    is_a_loss = figure.metric in (figures.UNNAMED_ERROR, *bounds.ERRORS, *bounds.METRICS)
    return max(figure.value, 0) if is_a_loss else None


def _latency(old: ArtifactEntry | None, new: ArtifactEntry | None) -> Iterator[Measure]:
    old_gpu, before = _timings(old)
    new_gpu, after = _timings(new)
    unmatched = dict(before)
    for profile, now in after.items():
        renamed = (name for name, each in unmatched.items() if name not in after and _has_same_sizes(each, now))
        was = unmatched.pop(profile if profile in before else next(renamed, profile), None)
        measure = Measure("latency", _latency_name(profile), was["median_ms"] if was else None, now["median_ms"])
        if not was:
            yield measure
        elif old_gpu != new_gpu:
            yield measure._replace(obstacle=f"it was timed on {old_gpu}, and now on {new_gpu}")
        elif not _has_same_sizes(was, now):
            yield measure._replace(obstacle="it was timed at other sizes")
        else:
            yield measure._replace(growth=_growth(measure.old, measure.new))
    for profile, was in unmatched.items():
        is_still_built = new is not None and (profile in new["profiles"] or not after)
        yield Measure("latency", _latency_name(profile), was["median_ms"], None, is_lost=is_still_built)


def _timings(entry: ArtifactEntry | None) -> tuple[str | None, dict[str, Latency]]:
    """The GPU, and the latency at the opt of each profile."""
    verification = entry.get("verification", {}) if entry else {}
    return verification.get("gpu"), verification.get("latency") or {}


def _has_same_sizes(one: Latency, other: Latency) -> bool:
    return one.get("sizes") == other.get("sizes")


def _latency_name(profile: str) -> str:
    return f"latency of {profile}" if profile else "latency"


def _growth(old: float | None, new: float | None) -> float | None:
    if old is None or new is None:
        return None
    if old == new:
        return 0.0
    growth = (new - old) / old if old > 0 else math.inf
    return math.inf if math.isnan(growth) else growth
