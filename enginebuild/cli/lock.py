"""`enginebuild lock`."""

import argparse
from pathlib import Path

from enginebuild import locking, pulling
from enginebuild.cli import flags, text
from enginebuild.deploy import artifact, drift
from enginebuild.session import Session


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_build(parser)
    flag = parser.add_mutually_exclusive_group().add_argument
    flag("--check", dest="gate", action="store_true", help="fail if the lock no longer fits the spec and the inputs")
    flag("--update", action="store_true", help="resolve hub revisions and URLs again")
    flag("--merge", nargs="+", type=Path, metavar="LOCK", help="join other runners' lock files to this one")


def run(args: argparse.Namespace) -> int:
    with flags.session(args, skip_unavailable=args.skip_unavailable or not (args.targets or args.goals)) as session:
        if args.gate:
            return _check(session, args.json)
        if args.merge:
            document, lock = {"version": 1, "ok": True, "steps": []}, locking.merge(session, args.merge)
        else:
            outcome, lock = locking.update(session)
            document = outcome.to_json()
        lacking = [path for path in artifact.expected(session.spec) if path not in lock.artifacts]
    if args.json:
        text.print_json({**document, "unlocked": lacking})
    if not document["ok"]:
        text.say(f"enginebuild: a step failed, so {lock.path.name} is as it was", error=True)
        return 1
    rest = f"; not yet locked: {text.some(lacking)}" if lacking else ""
    text.say(f"{lock.path.name} pins {text.counted(len(lock.artifacts), 'artifact')}{rest}", args.json)
    return 0


def _check(session: Session, as_json: bool) -> int:
    drifts, name = pulling.check(session), session.lock_path.name
    if as_json:
        text.print_json({"version": 1, "ok": not drifts, "drift": drifts})
    if drifts:
        text.say(f"{name} is out of date; `enginebuild lock` renews it:\n{drift.describe(drifts)}", error=True)
    else:
        text.say(f"{name} fits the spec and the inputs", as_json)
    return int(bool(drifts))
