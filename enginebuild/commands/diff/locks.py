"""Find the lock files that `diff` is given: each is a file, a git revision, or `REVISION:PATH`."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from enginebuild import spec
from enginebuild.errors import Error, UsageError
from enginebuild.outputs.lock import Lock


class Side(NamedTuple):
    """One of the two things that are compared."""

    name: str
    """As messages call it."""
    lock: Lock
    exists: bool = True
    """False for a revision from before the first `lock`. Its lock is empty."""


def read_both(old: str, new: str | None, spec_file: str | None) -> tuple[Side, Side]:
    """Without `new`, that is the spec's own lock file. Raises UsageError, as exit status 1 is for the limits."""
    own = _own_lock(spec_file)
    if new is None and not own.is_file():
        raise UsageError(f"there is no {own} to compare with: name a second lock file, or the spec with -f")
    try:
        before = _read(old, own)
        after = _read(str(own) if new is None else new, own)
    except Error as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"can't read {error.filename}: {error.strerror}") from None
    if not after.exists:
        raise UsageError(f"{after.name} has no {own}: name the spec with -f, or the file as REVISION:PATH")
    return before, after


def _own_lock(spec_file: str | None) -> Path:
    """The spec is not read, and need not be there."""
    path = Path(spec_file or ".").expanduser()
    return (path / spec.NAMES[0] if path.is_dir() else path).with_suffix(".lock")


def _read(given: str, own: Path) -> Side:
    path = Path(given).expanduser()
    if path.exists() and not path.is_dir():  # it may be a pipe
        return Side(given, Lock.parse(path.read_bytes(), path))
    revision, _, named_file = given.partition(":")
    folder = own.parent if own.parent.is_dir() and not named_file else Path()
    found = _git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode != 0:
        raise UsageError(_neither(given, found.stderr.decode(errors="replace")))
    blob = f"{found.stdout.decode().strip()}:{named_file or f'./{own.name}'}"
    if _git(folder, "rev-parse", "--verify", blob).returncode != 0:
        if named_file:
            raise UsageError(f"{revision} has no file {named_file}: git counts that path from the repository's top")
        return Side(given, Lock(own), exists=False)
    content = _git(folder, "cat-file", "blob", blob)
    if content.returncode != 0:
        raise UsageError(f"git can't read {given}: {_first_line(content.stderr.decode(errors='replace'))}")
    return Side(given, Lock.parse(content.stdout, Path(given if named_file else f"{given}:{own.name}")))


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        return subprocess.CompletedProcess(words, 127, b"", b"git is not installed")


def _neither(given: str, complaint: str) -> str:
    """git says nothing of an unknown revision, and complains only if it can't look."""
    start = f"{given} is neither a file nor a git revision"
    if complaint:
        return f"{start} ({_first_line(complaint)})"
    return f"{start}. A shallow clone, as in CI, has other revisions only after `git fetch`"


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].removeprefix("fatal: ")
