"""`enginebuild init`: write a first spec, or add a model to one."""

import argparse

from enginebuild.cli import flags, text
from enginebuild.commands.init import start
from enginebuild.common import words
from enginebuild.errors import UsageError
from enginebuild.spec import reader


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_spec(parser)
    flag = parser.add_argument
    flag("source", nargs="?", metavar="SOURCE", help=start.SOURCE_KINDS)
    flag("--weights", metavar="FILE", help="the checkpoint for a factory, or for a model of timm")
    flag("--key", metavar="NAME", help="which state dict to take, where the checkpoint has several")
    flag("--arg", type=_argument, action="append", default=[], metavar="NAME=VALUE", help="an argument for loading it")
    flag("--subfolder", metavar="PATH", help="where in a repository the model is, such as unet")
    flag("--from-trtexec", metavar="COMMAND", help="a whole trtexec command line, in quotes")
    flag("--name", help="what to call the model")
    flag("--add", action="store_true", help="add the model to the existing spec, keeping its comments")


def run(args: argparse.Namespace) -> int:
    request = start.Request(
        file=args.file,
        name=args.name,
        source=args.source,
        trtexec=args.from_trtexec,
        weights=args.weights,
        key=args.key,
        args=dict(args.arg),
        subfolder=args.subfolder,
        add=args.add,
    )
    written = start.write_spec(request, tell=lambda line: text.say(line, error=True))
    names = words.joined(written.names, "and")
    done = f"wrote {written.path}, with {names}" if written.is_new else f"added {names} to {written.path}"
    make = f"enginebuild make -f {written.path}" if args.file else "enginebuild make"
    text.say("\n".join([done, *written.notes, f"next: look over its sizes, then run `{make}`"]))
    return 0


def _argument(given: str) -> tuple[str, object]:
    """Parse `NAME=VALUE`. The value is read as it would be under `args` in a spec."""
    name, equals, value = given.partition("=")
    if not name.isidentifier() or not equals:
        raise argparse.ArgumentTypeError(f"write it like num_classes=10, not {given!r}")
    try:
        return name, reader.guess_types(reader.read(value.encode(), file=name, shown=name))
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
