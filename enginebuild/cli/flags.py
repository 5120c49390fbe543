"""Flags that several commands share, and the session that they describe."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from enginebuild.cli.progress import Progress
from enginebuild.commands.session import Options, Session


class _OnlySpec(argparse.Action):
    """The `-f` of a command that takes one spec. argparse itself would silently drop all but the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if namespace.file is not None:
            parser.error(f"this command takes one spec, and -f names both {namespace.file} and {value}")
        namespace.file = value


def add_spec(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Add -f and -C. The spec is `args.file`; with `several`, the specs are `args.files`, for specs.for_each."""
    flag = parser.add_argument
    if several:
        about = "the spec (default: engines.yaml); repeat it to handle several, in order"
        flag("-f", "--file", dest="files", action="append", default=[], metavar="FILE", help=about)
    else:
        flag("-f", "--file", action=_OnlySpec, help="the spec (default: engines.yaml)")
    about = "change to this folder first; each further -C is relative to the last"
    flag("-C", "--directory", dest="directories", action="append", default=[], metavar="DIR", help=about)


def add_goals(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Add the flags that choose the spec, or `several` specs, and some of the engines."""
    add_spec(parser, several)
    parser.add_argument("goals", nargs="*", metavar="GOAL", help="model[:precision[:target]], each part a glob")
    parser.add_argument(
        "--target", dest="targets", action="append", default=[], metavar="NAME", help="only this target"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")


def add_remote(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remote", metavar="URL", help="a shared cache: a folder, or an S3, HTTP or OCI URL")
    parser.add_argument("--remote-read-only", dest="read_only", action="store_true", help="upload nothing")


def add_scope(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Add the flags that decide which steps a build has."""
    add_goals(parser, several)
    flag = parser.add_argument
    flag("--until", choices=["onnx"], help="stop before engines; needs no TensorRT")
    flag("--from", dest="start", choices=["onnx"], help="take ONNX from the lock and the remote; needs no torch")
    flag("--no-check", dest="check", action="store_false", help="skip the numerical checks")
    flag("--skip-unavailable", action="store_true", help="skip engines that this machine can't build")


def add_build(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a command that builds."""
    add_scope(parser, several=True)
    add_remote(parser)
    add_json(parser)
    flag = parser.add_argument
    flag("-j", "--jobs", type=_positive, metavar="N", help="steps at once (default: the cores, up to 8)")
    flag("-k", "--keep-going", action="store_true", help="after a failure, build all that does not depend on it")
    flag("-B", "--always-make", dest="force", action="store_true", help="run every step again")
    flag("--require-verified", action="store_true", help="fail unless each engine was run on a GPU and passed")
    flag("--ray", metavar="ADDRESS", help="build and verify engines on this Ray cluster")


def options(args: argparse.Namespace) -> Options:
    """The options that a command's flags give. A flag sets the option that its `dest` names."""
    return Options(**{name: value for name, value in vars(args).items() if name in Options._fields})


@contextlib.contextmanager
def open_session(file: str | None, chosen: Options) -> Iterator[Session]:
    """A session on one spec, with progress on stderr."""
    with Progress(live=sys.stderr.isatty()) as listener, Session(file, chosen, listener) as opened:
        yield opened


def session(args: argparse.Namespace) -> contextlib.AbstractContextManager[Session]:
    """The session of a command that takes one spec, with its options just as the flags give them."""
    return open_session(args.file, options(args))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
