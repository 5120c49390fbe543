"""The report's figures, as SVG: the graph of steps, a timeline, and bar plots. Lengths are in pixels."""

from collections import Counter
from collections.abc import Callable, Iterable
from html import escape
from typing import NamedTuple

from enginebuild.commands.report import colours
from enginebuild.commands.report.contents import StepRun
from enginebuild.commands.status import Node, Standing
from enginebuild.core.step import Name
from enginebuild.outputs.artifact import median_ms
from enginebuild.outputs.figures import describe
from enginebuild.outputs.formats import ManifestEntry

_STAGES = ["fetch", "data", "export", "prepare", "convert", "check", "tune", "engine", "verify", "package"]
"""The columns of the graph. A step of any other kind goes under convert."""

_LETTER_WIDTH = 6.6
_BAR_HEIGHT = 20
_GRAPH_ROW_HEIGHT = 26
_COLUMN_GAP = 26
_PLOT_ROW_HEIGHT = 23
_TIMELINE_WIDTH = 760
_PLOT_WIDTH = 130
_VALUE_WIDTH = 70
"""The room after the longest bar, for its value."""


class _Box(NamedTuple):
    """Where a bar, or a step of the graph, is drawn. `x` and `y` are its top left corner."""

    x: float
    y: float
    width: float


def graph(nodes: list[Node]) -> str:
    """A column for each stage, and a band of rows for each model."""
    boxes = _lay_out([node.name for node in nodes])
    shapes = []
    for node in nodes:
        for need in node.needs:
            is_adjacent = _column(node.name) - _column(need) == 1
            if is_adjacent or len(node.needs) == 1:  # other edges would run behind the boxes between
                shapes.append(_edge(boxes[need], boxes[node.name]))
    for node in nodes:
        box = boxes[node.name]
        shapes.append(_bar(box, colours.OF_STATUS[node.status], tooltip=node.status))
        shapes.append(_text(box.x + 7, box.y, node.name.id))
    width = max((box.x + box.width for box in boxes.values()), default=0) + _COLUMN_GAP
    return _svg(width, _next_band(boxes.values()), shapes)


def _column(name: Name) -> int:
    return _STAGES.index(name.kind if name.kind in _STAGES else "convert")


def _lay_out(names: list[Name]) -> dict[Name, _Box]:
    lefts = {}
    widths = {}
    left = 1.0
    for column in sorted({_column(name) for name in names}):
        lefts[column] = left
        widths[column] = 14 + _width_of(name.id for name in names if _column(name) == column)
        left += widths[column] + _COLUMN_GAP

    names_by_model: dict[str, list[Name]] = {}
    for name in names:
        names_by_model.setdefault(name.model, []).append(name)
    boxes: dict[Name, _Box] = {}
    for own_names in names_by_model.values():
        top = _next_band(boxes.values()) + 1
        rows_used: Counter[int] = Counter()
        for name in own_names:
            column = _column(name)
            boxes[name] = _Box(lefts[column], top + rows_used[column] * _GRAPH_ROW_HEIGHT, widths[column])
            rows_used[column] += 1
    return boxes


def _next_band(boxes: Iterable[_Box]) -> float:
    """The `y` at which a band below these boxes starts."""
    return max((box.y + 1.6 * _GRAPH_ROW_HEIGHT for box in boxes), default=0)


def _edge(start: _Box, end: _Box) -> str:
    """A curve from the right side of one box to the left side of another."""
    x1 = start.x + start.width
    y1 = start.y + _BAR_HEIGHT / 2
    x2 = end.x
    y2 = end.y + _BAR_HEIGHT / 2
    path = f"M{x1:.0f} {y1:.0f}C{x1 + 14:.0f} {y1:.0f} {x2 - 14:.0f} {y2:.0f} {x2:.0f} {y2:.0f}"
    return f'<path d="{path}" fill="none" stroke="#8c959f"/>'


def timeline(runs: list[StepRun]) -> str:
    """A bar for each step, from its start to its end. `runs` are in the order in which they started."""
    if not runs:
        return "<p>No step has run in this output folder.</p>"
    start = runs[0].started
    seconds = max(run.started + run.seconds for run in runs) - start
    scale = _TIMELINE_WIDTH / max(seconds, 0.001)
    margin = 10 + _width_of(run.id for run in runs)
    shapes = []
    for row, run in enumerate(runs):
        box = _Box(margin + (run.started - start) * scale, row * _PLOT_ROW_HEIGHT, run.seconds * scale)
        shapes.append(_text(0, box.y, run.id))
        shapes.append(_bar(box, colours.OF_STATUS[run.status], tooltip=f"{run.status}: {'; '.join(run.reasons)}"))
        shapes.append(_text_after(box, f"{run.seconds:.1f} s"))
    figure = _svg(margin + _TIMELINE_WIDTH + _VALUE_WIDTH, len(runs) * _PLOT_ROW_HEIGHT, shapes)
    return f"<p>{len(runs)} steps in {seconds:.1f} s.</p>{figure}"


def plots(artifacts: list[Standing]) -> dict[str, str]:
    """A bar plot of each measure of the engines, by its title."""
    engines = {each.name: each.entry for each in artifacts if each.entry and each.name.kind == "engine"}
    return {
        "Size, MiB": _plot(engines, lambda entry: entry["size"] / 2**20, if_empty="No engine has been built."),
        "Median latency at opt, ms": _plot(engines, median_ms, if_empty="No engine has been run on a GPU."),
        "Share of the allowed loss of accuracy": _accuracy_plot(engines),
    }


def _plot(engines: dict[Name, ManifestEntry], measure: Callable[[ManifestEntry], float | None], if_empty: str) -> str:
    values = {}
    for name, entry in engines.items():
        value = measure(entry)
        if value is not None:
            values[name] = value
    if not values:
        return f"<p>{if_empty}</p>"
    margin = 10 + _width_of(name.goal for name in values)
    largest = max(values.values())
    scale = _PLOT_WIDTH / largest if largest else 0
    shapes = []
    for row, (name, value) in enumerate(values.items()):
        box = _Box(margin, row * _PLOT_ROW_HEIGHT, value * scale)
        shapes.append(_text(0, box.y, name.goal))
        shapes.append(_bar(box, colours.of_precision(name.precision), tooltip=name.goal))
        shapes.append(_text_after(box, f"{value:.3g}"))
    return _svg(margin + _PLOT_WIDTH + _VALUE_WIDTH, len(values) * _PLOT_ROW_HEIGHT, shapes)


def _accuracy_plot(engines: dict[Name, ManifestEntry]) -> str:
    """Metrics differ in scale and direction, so each bar is drawn against its own bound: the grey bar's end."""
    wordings = {name: wording for name, entry in engines.items() if (wording := describe(entry)).figures}
    if not wordings:
        return "<p>No engine has been checked.</p>"
    margin = 10 + _width_of(name.goal for name in wordings)
    shapes = []
    for row, (name, wording) in enumerate(wordings.items()):
        allowed = _Box(margin, row * _PLOT_ROW_HEIGHT, _PLOT_WIDTH)
        shapes.append(_text(0, allowed.y, name.goal))
        if wording.ratio is not None:
            used = allowed._replace(width=wording.ratio * _PLOT_WIDTH)
            shapes.append(_bar(allowed, colours.GREY, tooltip="the bound"))
            shapes.append(_bar(used, colours.of_precision(name.precision), tooltip=f"{wording.ratio:.0%}"))
        shapes.append(_text_after(allowed, wording.headline))
    width = margin + _PLOT_WIDTH + 10 + _width_of(wording.headline for wording in wordings.values())
    return _svg(width, len(wordings) * _PLOT_ROW_HEIGHT, shapes)


def _width_of(labels: Iterable[str]) -> float:
    """About how wide the longest label is."""
    return _LETTER_WIDTH * max(len(label) for label in labels)


def _svg(width: float, height: float, shapes: list[str]) -> str:
    return f'<svg width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" role="img">{"".join(shapes)}</svg>'


def _bar(box: _Box, colour: str, tooltip: str) -> str:
    place = f'x="{box.x:.1f}" y="{box.y:.1f}" width="{max(box.width, 1.5):.1f}" height="{_BAR_HEIGHT}" rx="3"'
    return f'<rect {place} fill="{colour}"><title>{escape(tooltip)}</title></rect>'


def _text(x: float, y: float, words: str) -> str:
    """Text that is level with a bar whose top is at `y`."""
    return f'<text x="{x:.1f}" y="{y + 14:.1f}">{escape(words)}</text>'


def _text_after(box: _Box, words: str) -> str:
    return _text(box.x + box.width + 6, box.y, words)
