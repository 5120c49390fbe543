"""`enginebuild validate`. It reads only the spec, so it passes in a checkout that has no checkpoints."""

import argparse
from pathlib import Path

from enginebuild import plan, spec
from enginebuild.cli import flags, text
from enginebuild.errors import UsageError
from enginebuild.spec.resolved import Model, Spec
from enginebuild.urls import is_url


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_spec(parser)
    flags.add_json(parser)
    parser.add_argument("files", nargs="*", metavar="FILE", help="specs to check (default: engines.yaml)")


def run(args: argparse.Namespace) -> int:
    found, problems = [], []
    for file in args.files or [args.file]:
        try:
            found.append((file, spec.load(spec.find(file))))
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(problems))
    goals = []
    for file, valid in found:
        goals += (own := [name.id.removeprefix("engine:") for name in plan.select(valid)])
        for absent in dict.fromkeys(path for model in valid.models.values() for path in _absent(valid, model)):
            text.say(f"warning: {absent} is not here, and `make` will need it", error=True)
        counts = f"{text.counted(len(valid.models), 'model')}, {text.counted(len(own), 'engine')}"
        text.say(f"{Path(file or valid.path.name)} is valid: {counts}", args.json)
    if args.json:
        text.print_json({"version": 1, "ok": True, "goals": goals})
    return 0


def _absent(valid: Spec, model: Model) -> list[str]:
    source, data = model.source, [model.samples or {}, model.calibration or {}]
    named = [model.file["url"]] if model.file else []
    named += [*model.deps, *(pattern for each in data for pattern in each.get("files", ()))]
    code = [
        source.get("factory"),
        model.wrap,
        model.compare,
        *model.graph.get("surgery", ()),
        *(d.get("generator") for d in data),
    ]
    named += [file for reference in code if (file := (reference or "").rpartition(":")[0]).endswith(".py")]
    return [path for path in named if not is_url(path) and not spec.matches(valid.root, path)]
