"""Write files so that a kill at any moment leaves the old content or the new, and lock them."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.errors import Error

if TYPE_CHECKING:
    from filelock import BaseFileLock

# Linux's constants for a reflink, and for renameat2.
_FICLONE = 0x40049409
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

_JSON_WIDTH = 100


def write(path: Path, data: bytes) -> None:
    """Create or replace `path`, by renaming a temporary file. Its folders are made too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Remove what killed calls of `write` left beside `path`. The caller holds a lock that every writer of it takes."""
    for name in os.listdir(path.parent):
        if re.fullmatch(rf"\.{re.escape(path.name)}\.[0-9a-f]{{12}}\.partial", name):
            (path.parent / name).unlink(missing_ok=True)


def read_json(path: Path, version: int) -> dict[str, Any] | None:
    """A JSON object with a `version`; None if it is missing or damaged.

    Raises Error if its version is above `version`, so that a newer release's file is never overwritten.
    """
    try:
        return parse_json(path.read_bytes(), path, version)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_json(data: bytes, path: Path, version: int) -> dict[str, Any] | None:
    """As `read_json`, for the content of a file that has been read."""
    try:
        document = json.loads(data)
        found = int(document["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    require_format(found, path, version)
    return dict(document)


def require_format(found: int, path: Path, version: int) -> None:
    if found > version:
        raise Error(f"{path} has format {found}, and this release reads up to {version}: upgrade enginebuild")


def readable_json(document: Any) -> bytes:
    """JSON for people and diffs: what fits on a line stays on one."""
    return f"{_format_json(document, '')}\n".encode()


def _format_json(value: Any, indent: str) -> str:
    one_line = json.dumps(value)
    if not isinstance(value, dict | list) or not value:
        return one_line
    is_top_level = not indent
    if not is_top_level and len(indent + one_line) <= _JSON_WIDTH:
        return one_line
    inner = indent + "  "
    if isinstance(value, list):
        lines = [inner + _format_json(item, inner) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    lines = [f"{inner}{json.dumps(key)}: {_format_json(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def copy(source: Path, target: Path) -> None:
    """Copy by reflink where the disk can, and never by hard link: an edit must not reach the source."""
    import shutil

    if not reflink(source, target):
        shutil.copyfile(source, target)


def reflink(source: Path, target: Path) -> bool:
    """Make a copy that shares the source's blocks until either is edited. Returns False where the disk can't."""
    if sys.platform != "linux":
        return False
    import fcntl

    with contextlib.suppress(OSError), source.open("rb") as old, target.open("wb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    target.unlink(missing_ok=True)  # ext4 takes writing over a file for an edit, and flushes it on closing
    return False


def link_read_only(source: Path, target: Path) -> bool:
    """Give a file a second name, and take away the right to write to it, as that would change it under both.

    Returns False where that can't be done. Windows would not let a read-only file be replaced.
    """
    if sys.platform == "win32":
        return False
    try:
        os.link(source, target)
        target.chmod(target.stat().st_mode & 0o555)
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True


def swap_in(partial: Path, path: Path) -> None:
    """Rename `partial` to `path`, atomically, but without waiting for the disk.

    ext4 writes a file out before it lets it replace another, which is most of the time of a restore. So this is for
    files that the next build checks: after a power cut, one may be short.
    """
    if path.is_file() and exchange(partial, path):
        partial.unlink()
    else:
        partial.replace(path)


def exchange(one: Path, other: Path) -> bool:
    """Swap two files or folders in one step. Returns False where the system or the file system can't."""
    if sys.platform != "linux":
        return False
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


def remove(path: Path) -> None:
    """Remove a file or a folder if it is there, read-only files too."""
    import shutil

    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
        return
    with contextlib.suppress(FileNotFoundError):
        if sys.platform == "win32":
            path.chmod(0o666)
        path.unlink()


@contextlib.contextmanager
def first_free(paths: list[Path], waiting: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Hold one of the OS's locks on `paths`, and give its index. The OS frees it if this process dies.

    `waiting` is called between tries, and may raise to give up.
    """
    import filelock

    locks = [_file_lock(path) for path in paths]
    while True:
        for index, lock in enumerate(locks):
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                continue
            try:
                yield index
            finally:
                lock.release()
            return
        waiting()
        time.sleep(0.05)


def is_locked(path: Path) -> bool:
    """Whether anyone holds the lock on `path` right now."""
    import filelock

    try:
        with _file_lock(path).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True


def mode_for(path: Path) -> int:
    """The permissions that open a file to all who may use its folder.

    Our folders are made under the umask, so this follows the umask, which threads can't safely read.
    """
    return path.parent.stat().st_mode & 0o666


def _file_lock(path: Path) -> "BaseFileLock":
    """filelock sets the mode whatever the umask, and its default would shut out the rest of a group."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path, mode=mode_for(path), thread_local=False)
