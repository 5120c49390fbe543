"""What a model's `tolerance` and `accuracy` come to in one precision, and what they make of some measurements.

The parent judges, so a changed bound measures nothing again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from enginebuild.common import bounds
from enginebuild.common.bounds import Limits
from enginebuild.common.precisions import PRECISIONS
from enginebuild.errors import StepError

if TYPE_CHECKING:
    from enginebuild.common.contracts import Measured, MetricBounds, MetricNames, OutputInfo, ReferenceFacts
    from enginebuild.outputs.formats import Figures, StoredFigure
    from enginebuild.spec.resolved import Model


def metric_names(model: Model, precision: str, outputs: list[OutputInfo]) -> MetricNames:
    """The metrics to measure of a graph with these outputs. Raises StepError if `accuracy` names one that it lacks."""
    names = [output["name"] for output in outputs]
    for pattern in model.accuracy.get(precision, {}):
        if not any(_matching([pattern], name) for name in names):
            raise StepError(f"`accuracy` names {pattern!r}, and the outputs are {', '.join(names)}")
    return {name: sorted(metrics) for name, metrics in _accuracy(model, precision, names).items()}


def own_metrics(names: MetricNames) -> list[str]:
    """The `file.py:name` references among some metrics."""
    return sorted({metric for metrics in names.values() for metric in metrics if metric not in bounds.METRICS})


def limits(model: Model, precision: str, measured: Measured) -> Limits:
    """The limits for each name that was measured. Raises StepError if `tolerance` names another."""
    names = measured["errors"]
    for pattern in sorted(model.tolerance.get(precision, {})):
        if names and not any(_matching([pattern], name) for name in names):
            raise StepError(f"`tolerance` names {pattern!r}, and what is measured is {', '.join(names)}")
    return limits_of(model, precision, names, measured.get("metrics", {}))


def limits_of(model: Model, precision: str, errors: Iterable[str], outputs: Iterable[str]) -> Limits:
    """The limits for the errors of these names, and for the metrics of these outputs."""
    written = model.tolerance.get(precision, {})
    patterns = {"*": PRECISIONS[precision].tolerance, **written}
    tolerance = {"*": patterns["*"]}
    for name in errors:
        tolerance[name] = patterns[_matching(patterns, name)[-1]]

    accuracy = _accuracy(model, precision, outputs)
    covered = set(accuracy)
    has_box_metric = any("boxes" in metrics for metrics in accuracy.values())
    if has_box_metric:  # detections may come in another order
        covered.update(bounds.DETECTION_OUTPUTS)
    if model.detect:
        from enginebuild.common.detection import UNMATCHED, unmatched_tolerance

        if UNMATCHED in tolerance and not _matching(written, UNMATCHED):
            tolerance[UNMATCHED] = unmatched_tolerance(tolerance[UNMATCHED])
        if has_box_metric:
            covered.add(UNMATCHED)
    unjudged = [] if model.compare else sorted(name for name in covered if not _matching(written, name))
    return Limits(tolerance, accuracy, unjudged, has_compare=bool(model.compare))


def misses(model: Model, precision: str, measured: Measured) -> list[str]:
    """Each way in which the measurements fail. There is none if nothing was measured."""
    if "errors" not in measured:
        return []
    return limits(model, precision, measured).misses(measured)


def sample_note(measured: Measured, reference: ReferenceFacts | None) -> list[str]:
    """The line of a failure that says what the figures were measured on. There is none if that was not recorded."""
    if reference and "samples" in reference and "rows" in measured:
        return [f"checked on {measured['rows']:,} of {reference['samples']['total']:,} samples"]
    if reference and reference.get("inputs") == "random":
        return ["checked on random inputs"]
    return []


def part_warnings(model: Model, precision: str, measured: Measured | None) -> list[str]:
    """A warning for each output that has a destroyed part. That starts a mend, and fails nothing if it remains."""
    if not measured or "errors" not in measured:
        return []
    return [_part_warning(figure) for figure in limits(model, precision, measured).destroyed_parts(measured)]


def _part_warning(figure: bounds.Figure) -> str:
    return (
        f"{figure.describe_miss(rows=0)}. Mending can't cure that, so it is published as it is. "
        f"To know whether it matters, gate {figure.output!r} on `accuracy`"
    )


def figures(model: Model, precision: str, measured: Measured, reference: ReferenceFacts | None) -> Figures:
    """What the manifest says of measurements that passed."""
    metrics: dict[str, dict[str, StoredFigure]] = {}
    caveats = list(measured.get("caveats", []))
    for figure in limits(model, precision, measured).figures(measured):
        bound = figure.bound if figure.holds else {}  # a destroyed part was let through, so it was held to nothing
        metrics.setdefault(figure.output, {})[figure.metric] = {"value": figure.value, **bound}
        if not figure.holds:
            caveats.append(_part_warning(figure))
        elif figure.metric == bounds.PART_L2 and not figure.bound and figure.value > bounds.PART_TOLERANCE:
            caveats.append(f"in {figure.output!r}, {figure.where} have an error of {figure.value:.3g}, unjudged")
    found: Figures = {"errors": measured["errors"], "metrics": metrics}
    if reference and "samples" in reference and "rows" in measured:
        found["samples"] = {"checked": measured["rows"], "total": reference["samples"]["total"]}
    elif reference and reference.get("inputs") == "random":
        found["samples"] = {"checked": 0, "total": 0}
    if caveats:
        found["caveats"] = caveats
    return found


def _accuracy(model: Model, precision: str, outputs: Iterable[str]) -> MetricBounds:
    """The bounds for each of the outputs that has any."""
    by_pattern = model.accuracy.get(precision, {})
    found: MetricBounds = {}
    for name in outputs:
        for pattern in _matching(by_pattern, name):
            found.setdefault(name, {}).update(by_pattern[pattern])
    return found


def _matching(patterns: Collection[str], name: str) -> list[str]:
    """The patterns that match a name, with the one that wins last: the name itself, or else the longest glob."""
    matching = [pattern for pattern in patterns if pattern == name or fnmatchcase(name, pattern)]
    matching.reverse()  # so that of two globs of one length, the first wins
    return sorted(matching, key=lambda pattern: (pattern == name, len(pattern)))
