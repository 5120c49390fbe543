"""The list of commands, and the way from a command line to one of them.

Each command is a module with `configure(parser)` and `run(args)`. Only the module of the chosen command is imported.
"""

import argparse
import importlib
import io
import os
import sys
from typing import NoReturn

from enginebuild import __version__
from enginebuild.cli import failures, text
from enginebuild.common.light import signal
from enginebuild.errors import Error, UsageError

COMMANDS = {
    "make": "build what is stale",
    "explain": "say what is stale, and why",
    "status": "list the artifacts",
    "graph": "print the build graph as Mermaid or DOT",
    "log": "print all that a step printed",
    "clean": "remove published artifacts",
    "cache": "show, verify or shrink the cache, or prune a remote",
    "timing": "list, export, import or clear each GPU's timing data",
    "bench": "time engines on the GPU",
    "diagnose": "shrink a graph that TensorRT refuses",
    "lock": "pin artifacts and their inputs in engines.lock",
    "diff": "say what changed between two lock files, and why",
    "pull": "fetch the pinned artifacts, building nothing",
    "push": "write the pinned engines to a registry, as a container image",
    "inspect": "say what an engine file is, and whether it loads here",
    "init": "write a first spec",
    "validate": "check a spec, building nothing",
    "schema": "print the spec's JSON Schema",
    "doctor": "check this machine",
    "report": "write a page about the last build",
}


def run(words: list[str]) -> int:
    """Run a command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    vars(argparse)["_"] = lambda message: message  # or it imports locale, and looks on disk for each translation
    args = parse(words)
    try:
        for directory in getattr(args, "directories", []):
            _enter(directory)
        return int(args.run(args))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this, Python complains when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, Error, OSError) as error:
        answer = failures.announce(args, error)
        if getattr(args, "json", False):
            text.print_json(answer.document)
        return answer.status


def parse(words: list[str]) -> argparse.Namespace:
    """The flags of a command line, with the command's function as `run`. Exits if they are not valid."""
    if not words or words[0] not in COMMANDS:
        _exit_without_a_command(words)
    name, *rest = words
    command = argparse.ArgumentParser(
        f"enginebuild {name}", description=COMMANDS[name], allow_abbrev=False, formatter_class=_help_formatter
    )
    module = importlib.import_module(f"enginebuild.cli.{name}")
    module.configure(command)
    command.set_defaults(run=module.run)
    if command._subparsers:  # argparse can't mix flags among the positional arguments of such a parser
        return command.parse_args(rest)
    if name == "make":  # its goals are its only positional arguments, so this reads them rightly or leaves some over
        args, left_over = command.parse_known_args(rest)
        if not left_over:
            return args  # parse_intermixed_args would first write out the usage, which is slow
    return command.parse_intermixed_args(rest)


def _exit_without_a_command(words: list[str]) -> NoReturn:
    """Print the help, the version or an error."""
    parser = argparse.ArgumentParser(
        prog="enginebuild", description="Make for TensorRT engines.", formatter_class=_help_formatter
    )
    parser.add_argument("--version", action="version", version=f"enginebuild {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words or ["--help"])
    parser.error("the command comes first")


def _help_formatter(prog: str) -> argparse.HelpFormatter:
    """With no width given, argparse imports three compression libraries on every run, by way of shutil."""
    return argparse.HelpFormatter(prog, width=100, max_help_position=30)


def _enter(directory: str) -> None:
    try:
        os.chdir(directory or ".")
    except OSError as error:
        raise UsageError(f"can't enter {directory}: {error.strerror}") from None
