"""The plot of a search for `best`: each variant's error against its latency, as SVG. Lengths are in pixels."""

import math
import statistics
from collections.abc import Callable
from html import escape

from enginebuild.commands.report import colours
from enginebuild.outputs.formats import Tried

_LEFT = 60
_TOP = 14
_WIDTH = 420
_HEIGHT = 220
_LABEL_ROOM = 200
_LINE_HEIGHT = 13
_LEAST = 1e-7
"""Both axes are logarithmic, so an error of 0 is drawn as this."""


def plot(tried: list[Tried]) -> str:
    """With several profiles, the latency is their geometric mean. The chosen variant has a ring."""
    points = [
        (
            each,
            statistics.geometric_mean(max(ms, _LEAST) for ms in each["latency_ms"].values()),
            max(each["error"], _LEAST),
        )
        for each in tried
        if each.get("latency_ms") and "error" in each
    ]
    if not points:
        return "<p>No variant was timed.</p>"
    latencies = [latency for _, latency, _ in points]
    errors = [error for _, _, error in points]
    x_of = _scale(latencies, _LEFT, _WIDTH)
    y_of = _scale(errors, _TOP + _HEIGHT, -_HEIGHT)
    bottom = _TOP + _HEIGHT
    shapes = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{_LEFT + _WIDTH}" fill="none" stroke="#8c959f"/>',
        _text(_LEFT + _WIDTH / 2, bottom + 34, "latency, ms", "middle"),
        _text(_LEFT - 6, _TOP, "error", "end"),
        *(_text(x_of(each), bottom + 16, f"{each:.3g}", "middle") for each in {min(latencies), max(latencies)}),
        *(_text(_LEFT - 6, y_of(each) + 4, f"{each:.2g}", "end") for each in {min(errors), max(errors)}),
    ]
    label_y = 0.0
    for each, latency, error in sorted(points, key=lambda point: -point[2]):
        x = x_of(latency)
        y = y_of(error)
        label_y = max(y, label_y + _LINE_HEIGHT)  # the labels are a column, so that those of close points stay apart
        ring = ' stroke="#1c2128" stroke-width="2.5"' if each["verdict"] == "chosen" else ""
        shapes.append(f'<path d="M{x:.1f} {y:.1f}L{_LEFT + _WIDTH + 6} {label_y:.1f}" stroke="{colours.GREY}"/>')
        shapes.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colours.of_precision(each["precision"])}"{ring}/>'
        )
        shapes.append(_text(_LEFT + _WIDTH + 10, label_y + 4, each["name"], "start"))
    width = _LEFT + _WIDTH + _LABEL_ROOM
    height = max(bottom + 40, label_y + _LINE_HEIGHT)
    shapes.sort(key=lambda shape: not shape.startswith("<path"))  # lines go under the points
    return f'<svg width="{width}" viewBox="0 0 {width} {height:.0f}" role="img">{"".join(shapes)}</svg>'


def _scale(values: list[float], start: float, length: float) -> Callable[[float], float]:
    """The place of a value on a logarithmic axis that holds `values`, with some room at each end."""
    low = math.log(min(values))
    span = math.log(max(values)) - low
    room = max(0.1 * span, 0.1)
    return lambda value: start + length * (math.log(value) - low + room) / (span + 2 * room)


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
