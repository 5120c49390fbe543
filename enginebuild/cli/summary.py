"""What a build came to, in words. A build with nothing to do imports this, so the table is imported late."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.cli import text
from enginebuild.common import words
from enginebuild.core.step import Name
from enginebuild.outputs import artifact

if TYPE_CHECKING:
    from enginebuild.commands.make import Outcome
    from enginebuild.core.report import Report
    from enginebuild.outputs.formats import ManifestEntry


def caveats(artifacts: list[artifact.Artifact]) -> list[str]:
    return [f"caveat: {caveat}" for caveat in artifact.caveats(artifacts)]


def to_be_restored(report: Report) -> str:
    """What to add to the line of a stale step, if its result can be had without running it."""
    return f" (to be restored from {report.source})" if report.source else ""


def dry_run(outcome: Outcome) -> str:
    """What `make -n` prints: each step that would run or fail, and why."""
    lines = []
    for report in outcome.having("stale"):
        lines.append(f"{report.name.id}: {text.some(report.reasons, 8)}{to_be_restored(report)}")
    for report in outcome.having("failed"):
        lines.append(f"{report.name.id} would fail: {report.error}")
    if not lines:
        return "\n".join([*outcome.notes, up_to_date(outcome)])
    return "\n".join([*lines, *outcome.notes])


def up_to_date(outcome: Outcome) -> str:
    """The line for a build that has nothing to do."""
    engines = [made for made in outcome.artifacts if made.kind == "engine"]
    what = words.counted(len(engines), "engine") if engines else words.counted(len(outcome.artifacts), "ONNX file")
    unverified = [engine for engine in engines if not engine.details["verified"]]
    skipped = [report for report in outcome.having("skipped") if report.name.kind == "engine"]
    remarks = []
    if unverified:
        remarks.append(f"{len(unverified)} not verified")
    if skipped:
        remarks.append(f"{len(skipped)} skipped")
    line = f"nothing to do: {what} up to date"
    return f"{line} ({', '.join(remarks)})" if remarks else line


def build(outcome: Outcome, entries: dict[str, ManifestEntry], seconds: float) -> str:
    """What `make` prints at its end: the artifacts of each model that changed, remarks, and a count of the steps."""
    if not outcome.having("built", "restored", "failed"):
        return "\n".join([*caveats(outcome.artifacts), *outcome.notes, up_to_date(outcome)])
    from enginebuild.cli import summary_table
    from enginebuild.commands.status import Standing

    reports = {report.name: report for report in outcome.reports}
    changed_models = {report.name.model for report in outcome.having("built", "restored")}
    changed = []
    remarks = []
    for made in outcome.artifacts:
        if made.name.model in changed_models:
            report = reports[made.name]
            entry = entries[made.path]
            changed.append(Standing(made.name, str(report.path), report.shown_status, [], entry))
            remarks += _remarks(entry)
    if outcome.ok:  # after a failure, that failure is why most are skipped
        skipped = [report for report in outcome.having("skipped") if report.path]
        remarks += [f"skipped {report.name.id}: {report.reasons[0]}" for report in skipped]

    lines = [summary_table.render(changed)] if changed else []
    lines += [summary_table.tried(entries[made.path]) for made in outcome.artifacts if _has_new_choice(made, reports)]
    lines += caveats(outcome.artifacts)
    lines += dict.fromkeys(remarks)
    lines += outcome.notes
    lines.append(f"steps: {_counts(outcome)}, in {seconds:.1f} s")
    return "\n".join(lines)


def _has_new_choice(made: artifact.Artifact, reports: dict[Name, Report]) -> bool:
    """Whether this is an engine of `best`, and this build has made or restored its choice."""
    tune = reports.get(Name("tune", made.name.model, made.name.precision, made.name.target))
    return made.kind == "engine" and tune is not None and tune.status in ("built", "restored")


def _counts(outcome: Outcome) -> str:
    """`3 built, 1 failed`."""
    shown = [report.shown_status for report in outcome.reports]
    counts = {status: shown.count(status) for status in ("built", "restored", "fresh", "skipped", "failed")}
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count)


def _remarks(entry: ManifestEntry) -> list[str]:
    """The repairs that an artifact's graph had, and the nodes that were not converted."""
    model = entry["model"]
    remarks = []
    if method := entry.get("export"):
        remarks.append(f"{model}: exported with {', '.join([method['exporter'], *method['adjustments']])}")
    for rewrite in entry["rewrites"]:
        remarks.append(f"{model}: repaired with {rewrite['name']} (x{rewrite['count']}): {rewrite['summary']}")
    is_best = entry["kind"] == "engine" and "chosen" in entry  # its graph is its own
    if (entry["kind"] == "onnx" or is_best) and entry["kept"] and entry["share"] is not None:
        precision = entry["chosen"]["precision"] if is_best else entry["precision"]
        share = f"{entry['share']:.0%} of the weights are {precision}"
        kept = f"nodes kept in higher precision: {words.few(entry['kept'])}"
        remarks.append(f"{model}:{entry['precision']}: {share}; {kept}")
    return remarks
