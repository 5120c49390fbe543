"""The user gives paths from the current folder, and a spec has them from its own."""

import os
from pathlib import Path

from enginebuild.errors import UsageError


def relative(path: str, folder: Path) -> str | None:
    """`path` written from `folder`, or None if nothing is there. An absolute path to somewhere else stays absolute."""
    path = os.path.expanduser(path.replace("\\", "/"))
    if not os.path.exists(path):
        return None
    if Path(path).absolute().is_relative_to(Path.cwd()):
        path = os.path.relpath(path, folder)
    return Path(path).as_posix()


def existing(path: str, folder: Path) -> str:
    """Like `relative`, for a file that must be there."""
    if found := relative(path, folder):
        return found
    raise UsageError(f"{path} does not exist")
