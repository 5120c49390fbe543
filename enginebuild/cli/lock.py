"""`enginebuild lock`."""

import argparse
from pathlib import Path

from enginebuild.cli import flags, specs, text
from enginebuild.cli.answers import Answer
from enginebuild.commands import lock, unchecked
from enginebuild.commands.session import Options
from enginebuild.common import words
from enginebuild.errors import UsageError
from enginebuild.outputs import artifact, judge


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_build(parser)
    parser.add_argument("--require-checked", action="store_true", help="fail if an artifact was never checked")
    about = "upload every step's result, and not only what `pull` and `--from onnx` need"
    parser.add_argument("--upload-all", action="store_true", help=about)
    flag = parser.add_mutually_exclusive_group().add_argument
    about = "fail if the lock no longer fits the spec and the inputs"
    flag("--check", dest="check_lock", action="store_true", help=about)  # `check` is the option of --no-check
    flag("--update", action="store_true", help="resolve hub revisions and URLs again")
    flag("--merge", nargs="+", type=Path, metavar="LOCK", help="join other runners' lock files to this one")


def run(args: argparse.Namespace) -> int:
    if args.merge and len(args.files) > 1:
        raise UsageError("--merge joins the lock files of one spec, and -f names several: run it once for each")
    options = flags.options(args)._replace(locking=True)
    if not options.goals and not options.targets:  # each runner locks what it can build
        options = options._replace(skip_unavailable=True)
    if args.check_lock:
        return specs.for_each(args, options, _check)
    return specs.for_each(args, options, _write, stop_at_failure=not options.keep_going)


def _write(args: argparse.Namespace, file: str | None, options: Options) -> Answer:
    with flags.open_session(file, options) as session:
        locked = lock.merge_files(session, args.merge) if args.merge else lock.update(session)
    name = session.lock_path.name
    outcome = locked.outcome
    unlocked = [path for path in artifact.expected(session.spec) if path not in locked.lock.artifacts]
    document = {**outcome.to_json(), "unlocked": unlocked, "unpullable": locked.unpullable}
    document["unchecked"] = artifact.never_checked(record["manifest"] for record in locked.lock.artifacts.values())
    if not outcome.ok:
        text.say("\n".join([*outcome.notes, f"enginebuild: a step failed, so {name} is as it was"]), error=True)
        return Answer(1, document)
    headline = f"{name} pins {words.counted(len(locked.lock.artifacts), 'artifact')}"
    if unlocked:
        headline += f"; not yet locked: {text.some(unlocked)}"
    unchosen = [report for report in outcome.having("skipped") if report.name.kind == "tune"]
    why = [f"skipped {report.name.goal}: {report.reasons[0]}" for report in unchosen]
    text.say("\n".join([headline, *why, *outcome.notes]), error=args.json)
    return Answer(0, document)


def _check(args: argparse.Namespace, file: str | None, options: Options) -> Answer:
    with flags.open_session(file, options) as session:
        stale = lock.check(session)
        never_checked = lock.never_checked(session)
    is_refused = bool(never_checked) and options.require_checked
    drift = {path: [cause.text for cause in causes] for path, causes in stale.items()}
    document = {"version": 1, "ok": not stale and not is_refused, "drift": drift, "unchecked": never_checked}
    if never_checked:
        prefix = "enginebuild" if is_refused else "warning"
        text.say(f"{prefix}: {unchecked.complaint(never_checked, is_refused)}", error=True)
    if stale:
        text.say(judge.complaint(session.lock, stale), error=True)
    if stale or is_refused:
        return Answer(1, document)
    text.say(f"{session.lock_path.name} fits the spec and the inputs", error=args.json)
    return Answer(0, document)
