"""`enginebuild status`."""

import argparse

from enginebuild import build, survey
from enginebuild.cli import flags, summary, text


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_scope(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with flags.session(args, dry_run=True) as session:
        found = survey.artifacts(build.Make(session))
    if args.json:
        listed = [
            {**(each.entry or {}), "path": each.path, "status": each.status, "reasons": each.reasons} for each in found
        ]
        text.print_json({"version": 1, "artifacts": listed})
        return 0
    rows = []
    for each in found:
        figures = [text.size(each.entry["size"]), summary.accuracy(each.entry)] if each.entry else ["", ""]
        note = text.some(each.reasons, 2) or (summary.verification(each.entry) if each.entry else "")
        rows.append([each.path, each.status, *figures, note.partition("\n")[0]])
    text.say(text.table(["artifact", "status", "size", "error", ""], rows))
    return 0
