"""`enginebuild diff`. It needs only the two lock files."""

import argparse
import math
import re

from enginebuild.cli import diff_summary, flags, text
from enginebuild.commands.diff import changes, limits, locks
from enginebuild.commands.diff.measures import Measure, MeasureKind
from enginebuild.commands.report import markdown

_LIMITS: dict[MeasureKind, str] = {"error": "an error", "latency": "a latency", "size": "a file"}


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("old", metavar="OLD", help="a lock file, a git revision, or REVISION:PATH")
    flag("new", metavar="NEW", nargs="?", help="the same (default: the spec's lock file)")
    flags.add_spec(parser)
    for kind, what in _LIMITS.items():
        about = f"exit with 1 if {what} grew by more than this, such as 10%%"
        flag(f"--max-{kind}", type=_growth, metavar="GROWTH", help=about)
    form = parser.add_mutually_exclusive_group().add_argument
    form("--markdown", action="store_true", help="print a comment for a pull request")
    form("--json", action="store_true", help="print one JSON document on stdout")


def run(args: argparse.Namespace) -> int:
    comparison = changes.compare(*locks.read_both(args.old, args.new, args.file))
    given = {kind: limit for kind in _LIMITS if (limit := getattr(args, f"max_{kind}")) is not None}
    verdict = limits.judge(comparison.artifacts, given)
    summary = diff_summary.summarise(comparison, verdict)
    if args.json:
        text.print_json(_document(comparison, verdict, summary.notes))
    elif args.markdown:
        text.say(markdown.comment(summary))
    else:
        text.say(diff_summary.plain(summary))
    if args.json or args.markdown:  # they usually go to a file, and a job's log should say why it failed
        for breach in summary.breaches:
            text.say(f"enginebuild: {breach}", error=True)
    return 1 if verdict.breaches else 0


def _growth(given: str) -> float:
    """Without its sign, 10 and 0.1 could each mean 10%."""
    found = re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+)\s*(%?)\s*", given, re.ASCII)
    if not found or (not found[2] and float(found[1]) != 0):
        raise argparse.ArgumentTypeError(f"{given!r} is not a growth in percent, such as 10% or 2.5%")
    return float(found[1]) / 100


def _document(comparison: changes.Comparison, verdict: limits.Verdict, notes: list[str]) -> dict[str, object]:
    return {
        "version": 1,
        "ok": not verdict.breaches,
        "changed": bool(comparison.changed),
        "artifacts": [_artifact(each) for each in comparison.artifacts],
        "breaches": [{"path": each.path, **_measure(each.measure), "limit": each.limit} for each in verdict.breaches],
        "notes": notes,
    }


def _artifact(change: changes.ArtifactChange) -> dict[str, object]:
    entry = change.entry
    return {
        "path": change.path,
        "kind": entry["kind"],
        "model": entry["model"],
        "precision": entry["precision"],
        "target": entry["target"],
        "status": change.status,
        "reasons": [
            {"kind": each.kind, "subject": each.subject, "text": each.text, "old": each.old, "new": each.new}
            for each in change.reasons
        ],
        "alerts": [each._asdict() for each in change.alerts],
        "measures": [_measure(each) for each in change.measures],
    }


def _measure(measure: Measure) -> dict[str, object]:
    """JSON has no infinity, which is the growth from zero."""
    numbers = {"old": measure.old, "new": measure.new, "growth": measure.growth}
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in numbers.items()}
    return {"kind": measure.kind, "name": measure.name, **finite}
