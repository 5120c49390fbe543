"""The command line: flags and printing. What a command does is in commands/. Start reading at dispatch.py."""

import gc
import os
import sys


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit status. Without `argv`, it is the program, and may end the process."""
    gc.set_threshold(1_000_000)  # modules and plans are many small objects, and have few cycles to collect
    from enginebuild.cli import dispatch

    try:
        status = dispatch.run(list(sys.argv[1:] if argv is None else argv))
    finally:
        gc.freeze()  # or Python would collect it all, only to exit
    if argv is None and sys.modules.keys().isdisjoint(("atexit", "threading")):
        # No thread or exit handler is waiting, as after a build with nothing to do. Python would only free its modules.
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except (OSError, AttributeError):  # a stream is closed, which Python then deals with
            return status
        os._exit(status)
    return status
