"""Put a comparison of two lock files into words, for `diff` and for the report."""

import math
from collections import Counter
from collections.abc import Iterable

from enginebuild.cli import text
from enginebuild.commands.diff.changes import ArtifactChange, Comparison
from enginebuild.commands.diff.limits import Breach, Verdict
from enginebuild.commands.diff.measures import Measure, MeasureKind
from enginebuild.commands.report.changes import CHANGE_COLUMNS, ChangeRow, ChangeSummary
from enginebuild.common import bounds, words

_MOST_OF_A_KIND = 5
"""How many reasons of one kind, or figures, an artifact lists. The JSON has all."""


def summarise(comparison: Comparison, verdict: Verdict | None = None) -> ChangeSummary:
    changed = comparison.changed
    alerts = ((each.path, f"{alert.kind}: {alert.text}") for each in changed for alert in each.alerts)
    breaches = ((each.path, _breach(each)) for each in verdict.breaches) if verdict else ()
    gaps = ((each.path, f"--max-{each.kind} was not applied: {each.cause}") for each in verdict.gaps) if verdict else ()
    return ChangeSummary(
        headline=_headline(comparison),
        breaches=_grouped(breaches),
        alerts=_grouped(alerts),
        rows=[_row(each) for each in changed],
        notes=[*_grouped(gaps), *comparison.notes],
    )


def plain(summary: ChangeSummary) -> str:
    """For a terminal, where what matters most comes last."""
    blocks = []
    for row in summary.rows:
        cells = zip(CHANGE_COLUMNS[2:], (row.why, row.accuracy, row.latency, row.size), strict=True)
        lines = [f"  {'' if index else title:9} {line}" for title, cell in cells for index, line in enumerate(cell)]
        blocks.append("\n".join([f"{row.path}: {row.status}", *lines]))
    closing = [summary.headline, *(f"note: {each}" for each in summary.notes)]
    closing += [f"warning: {each}" for each in summary.alerts]
    closing += [f"FAILED: {each}" for each in summary.breaches]
    return "\n\n".join([*blocks, "\n".join(closing)])


def _headline(comparison: Comparison) -> str:
    sides = f"from {comparison.old_name} to {comparison.new_name}"
    if not comparison.changed:
        return f"No artifact changed {sides}"
    counts: Counter[str] = Counter(each.status for each in comparison.artifacts)
    labels = {"same file": "with the same file"}
    order = ("changed", "added", "removed", "same file", "unchanged")
    parts = [f"{counts[status]} {labels.get(status, status)}" for status in order if counts[status]]
    return f"Artifacts {sides}: {', '.join(parts)}"


def _grouped(sentences: Iterable[tuple[str, str]]) -> list[str]:
    """Each sentence once, with the paths that it is about."""
    paths: dict[str, list[str]] = {}
    for path, sentence in sentences:
        paths.setdefault(sentence, []).append(path)
    return [f"{sentence} [{words.few(each)}]" for sentence, each in paths.items()]


def _breach(breach: Breach) -> str:
    measure = breach.measure
    flag = f"--max-{measure.kind} {breach.limit * 100:g}%"
    if measure.is_lost:
        return f"{measure.name} is no longer measured, so it can't be held to {flag}"
    return f"{measure.name} {_before_and_after(measure)} is past {flag}"


def _row(change: ArtifactChange) -> ChangeRow:
    by_kind: dict[str, list[str]] = {}
    for reason in change.reasons:
        by_kind.setdefault(reason.kind, []).append(reason.text)
    why = []
    for kind, texts in by_kind.items():
        shown = texts if kind == "spec" else _few(texts)
        why += [each if kind == "result" else f"{kind}: {each}" for each in shown]
    accuracy = _cell(change, "error") or ["unchecked"]
    latency = _cell(change, "latency") or ([] if change.entry["kind"] == "onnx" else ["not measured"])
    return ChangeRow(change.path, change.status, why, accuracy, latency, _cell(change, "size"))


def _cell(change: ArtifactChange, kind: MeasureKind) -> list[str]:
    """A line for each measure of one kind, with the one that grew most first."""
    measures = [each for each in change.measures if each.kind == kind]
    measures.sort(key=lambda each: -(each.growth or 0))
    lines = []
    for each in measures:
        if change.status in ("added", "removed"):
            numbers = _number(each, each.new if change.status == "added" else each.old)
        else:
            numbers = _before_and_after(each)
        lines.append(numbers if each.name == kind else f"{each.name.removeprefix('latency of ')}: {numbers}")
    return _few(lines)


def _few(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_OF_A_KIND + 1:
        return lines
    return [*lines[:_MOST_OF_A_KIND], f"and {len(lines) - _MOST_OF_A_KIND} more"]


def _before_and_after(measure: Measure) -> str:
    if measure.old == measure.new:
        return _number(measure, measure.new)
    numbers = f"{_number(measure, measure.old)} -> {_number(measure, measure.new)}"
    if measure.obstacle:
        return f"{numbers} ({measure.obstacle})"
    if not measure.growth:
        return numbers
    if math.isinf(measure.growth):
        return f"{numbers} (worse)"
    percent = measure.growth * 100
    growth = f"{percent:+.0f}%" if abs(percent) >= 100 else f"{percent:+.{1 if abs(percent) >= 1 else 3}f}%"
    return f"{numbers} ({'loss ' if measure.is_score else ''}{growth})"


def _number(measure: Measure, value: float | None) -> str:
    if value is None:
        return "not measured"
    if measure.kind == "size":
        return text.size(value)
    return f"{value:.3g} ms" if measure.kind == "latency" else bounds.number(value, {})
