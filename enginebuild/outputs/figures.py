"""Word the accuracy figures of a manifest entry, the same way wherever they are shown."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.common import bounds, detection

if TYPE_CHECKING:
    from collections.abc import Mapping

    from enginebuild.outputs.formats import ArtifactEntry, Check, Verification

UNNAMED_ERROR = "error"
"""In place of a metric, for an error of release 91e2b92, which did not record which kind it is."""

_ERROR_NAMES = {
    bounds.L2: "L2 error",
    bounds.MISMATCH: "share that differs",
    bounds.COMPARE: "compare",
    bounds.PART_L2: "L2 error of the small values",
}


class Wording(NamedTuple):
    """How accurate an artifact is, in words."""

    headline: str
    """The figure that is nearest to its bound, with the samples. Or `unchecked`."""
    figures: list[str]
    """Each figure, such as `top1 of logits 0.992 (at least 0.99)`. The headline's is the first."""
    samples: str
    """What the figures were measured on, such as `256 of 5,000 samples`."""
    on_gpu: bool
    """Whether they are the engine's own. Otherwise they are those of its graph, on the CPU."""
    ratio: float | None
    """The share of the allowed loss that the headline's figure uses, if that is known."""


def describe(entry: ArtifactEntry) -> Wording:
    """As measured on the GPU if the artifact ran there, and else on the CPU."""
    check = entry["check"]
    verification = entry.get("verification", {})
    on_gpu = "errors" in verification
    measured = verification if on_gpu else check
    nearest_first = sorted(stored(measured), key=_distance_from_bound)
    figures = [_word(figure) for figure in nearest_first] or _errors_of_earlier_release(measured)
    if not figures:
        return Wording("unchecked", [], "", on_gpu=False, ratio=None)
    samples = _samples(measured, check)
    headline = f"{figures[0]} on {samples}"
    if entry["kind"] != "onnx" and not on_gpu:
        headline = f"its ONNX graph: {headline}"
    return Wording(headline, figures, samples, on_gpu, _ratio(nearest_first[0]) if nearest_first else None)


def describe_once(entries: Mapping[str, ArtifactEntry]) -> dict[str, Wording]:
    """By the same keys, but without the artifacts that only repeat an earlier one's figures.

    An engine that is not verified has those of its graph, and a Triton model has those of its engine.
    """
    seen = set()
    wordings = {}
    for key, entry in entries.items():
        wording = describe(entry)
        target = entry["target"] if wording.on_gpu else None
        measurement = (entry["model"], entry["precision"], target, wording.samples, *wording.figures)
        if measurement not in seen:
            seen.add(measurement)
            wordings[key] = wording
    return wordings


def stored(measured: Check | Verification) -> list[bounds.Figure]:
    """Each figure with its bound. Release 91e2b92 stored none."""
    figures = []
    for output, by_metric in measured.get("metrics", {}).items():
        for metric, each in by_metric.items():
            figure = bounds.Figure(output, metric, each["value"], {})
            if "min" in each:
                figure.bound["min"] = each["min"]
            if "max" in each:
                figure.bound["max"] = each["max"]
            figures.append(figure)
    return figures


def _ratio(figure: bounds.Figure) -> float | None:
    """None without a bound, and for the user's own metric: nothing says what value of that is no loss."""
    is_known = figure.metric in bounds.ERRORS or figure.metric in bounds.METRICS
    return figure.ratio if figure.bound and is_known else None


def _distance_from_bound(figure: bounds.Figure) -> tuple[float, bool]:
    """A key to sort by. The user's own metric may be at its bound, so it leads. In a tie, errors follow metrics."""
    is_error = figure.metric in bounds.ERRORS
    if not figure.bound:
        return math.inf, is_error
    ratio = _ratio(figure)
    return 0.0 if ratio is None else 1 - ratio, is_error


def _errors_of_earlier_release(measured: Check | Verification) -> list[str]:
    """It kept neither the measure nor the bound, so the largest error leads."""
    errors = measured.get("errors", {})
    names = sorted(errors, key=lambda name: -errors[name])
    return [f"error of {name} {errors[name]:.3g} (bound unrecorded)" for name in names]


def name_of(figure: bounds.Figure) -> str:
    """Such as `top1 of logits`."""
    if (figure.output, figure.metric) == (detection.UNMATCHED, bounds.MISMATCH):
        return "share of unmatched detections"
    name = _ERROR_NAMES.get(figure.metric, figure.metric)
    if figure.output == name:  # a `compare` that returns one number
        return name
    return f"{name} of {figure.output}"


def _word(figure: bounds.Figure) -> str:
    name = name_of(figure)
    unit = " dB" if figure.metric == "psnr" else ""
    return f"{name} {bounds.number(figure.value, figure.bound)}{unit} ({bounds.describe(figure.bound) or 'not judged'})"


def _samples(measured: Check | Verification, check: Check) -> str:
    if "samples" in measured and measured["samples"]["total"]:
        return f"{measured['samples']['checked']:,} of {measured['samples']['total']:,} samples"
    if "samples" in measured or check.get("inputs") == "random":
        return "random inputs"
    return "real samples" if check.get("inputs") == "real" else "unrecorded inputs"
