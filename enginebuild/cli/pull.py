"""`enginebuild pull`. It needs the spec, the lock file and the remote, and neither torch nor TensorRT."""

import argparse

from enginebuild.cli import flags, specs, text
from enginebuild.cli.answers import Answer
from enginebuild.commands.pull import pull
from enginebuild.commands.session import Options
from enginebuild.common import words


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_goals(parser, several=True)
    flags.add_remote(parser)
    flags.add_json(parser)
    parser.add_argument("--onnx", action="store_true", help="the ONNX files too")
    about = "only the engines that this machine's GPUs can run, or that GPU: a name such as L4, or sm89"
    parser.add_argument("--for-gpu", nargs="?", const="", metavar="NAME", help=about)
    parser.add_argument("--require-verified", action="store_true", help="refuse engines that were never run on a GPU")
    parser.add_argument("--require-checked", action="store_true", help="refuse artifacts that were never checked")


def run(args: argparse.Namespace) -> int:
    return specs.for_each(args, flags.options(args), _pull)


def _pull(args: argparse.Namespace, file: str | None, options: Options) -> Answer:
    with flags.open_session(file, options) as session:
        outcome = pull(session, with_graphs=args.onnx, for_gpu=args.for_gpu)
    lines = [f"pulled {report.path}" for report in outcome.having("restored")]
    lines += outcome.notes
    if not lines:
        lines.append(f"nothing to do: {words.counted(len(outcome.artifacts), 'artifact')} as pinned")
    text.say("\n".join(lines), error=args.json)
    return Answer(0, outcome.to_json())
