"""SHA-256 of files and values. A file is read again only when its stamp (see stamps.py) has changed."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.common import light
from enginebuild.store import stamps

if TYPE_CHECKING:
    from enginebuild.store.database import Database

Rename = Callable[[Path, Path], None]

_PREFIX = "digest/"
"""In the database, this and a file's path name a list: the numbers of the file's stamp, and then its digest."""
_LARGE_BYTES = 1 << 22
_SHORT_BYTES = 1 << 16
"""Up to this, importing hashlib would take far longer than it saves."""
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def of_json(value: Any) -> str:
    """The same for any order of a dict's keys."""
    return of_bytes(_canonical_json(value).encode())


def of_bytes(data: bytes) -> str:
    if len(data) <= _SHORT_BYTES:
        return light.sha256(data).hexdigest()
    import hashlib

    return hashlib.sha256(data).hexdigest()


def of_file(path: str | Path) -> str:
    """Always reads the file. `Digests.of` remembers."""
    import hashlib

    digest = hashlib.sha256()
    buffer = memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def is_digest(value: object) -> bool:
    return isinstance(value, str) and len(value) == 64 and not value.strip("0123456789abcdef")


class Digests:
    """The digests of files, each remembered in the database for as long as the file keeps its stamp."""

    def __init__(self, database: "Database") -> None:
        self._database = database
        self._recalled: dict[str, Any] = {}
        """Values that `recall` has read from the database. Each is used once."""

    def recall(self, folder: Path) -> None:
        """Read all that is known of a folder's files in one query, before asking for each."""
        self._recalled |= self._database.under(f"{_PREFIX}{folder}")

    def of(self, path: str | Path) -> str | None:
        """The digest of the file at an absolute path; None if there is no such file."""
        stamp = stamps.of(path)
        if stamp is None:
            return None
        name = f"{_PREFIX}{path}"
        known = self._recalled.pop(name, None) or self._database.get(name)
        if known and known[:-1] == stamp:
            return str(known[-1])
        was_settled = stamps.unsettled_ns(stamp) <= 0
        try:
            digest = of_file(path)
        except (FileNotFoundError, IsADirectoryError):
            return None
        if was_settled and stamps.of(path) == stamp:
            self._remember(path, stamp, digest)
        return digest

    def is_slow(self, path: str) -> bool:
        """Whether `of` would have much to read, and would remember the digest. It waits for a new file to settle."""
        stamp = stamps.of(path)
        if stamp is None or stamp[stamps.SIZE] < _LARGE_BYTES or not stamps.HAS_CHANGE_TIME:
            return False
        known = self._database.get(f"{_PREFIX}{path}")
        if known and known[:-1] == stamp:
            return False
        return stamps.settled(path) is not None

    def install(self, partial: Path, path: Path, digest: str, rename: Rename = os.replace) -> None:
        """Rename a file of known content into place, so that it need not be read to be trusted."""
        before = stamps.backdated(partial)
        rename(partial, path)
        self.confirm(path, before, digest)

    def confirm(self, path: Path, before: stamps.Stamp | None, digest: str) -> None:
        """Remember a file's digest, if it has only been renamed or linked since it had the stamp `before`."""
        after = stamps.of(path)
        if before and after and stamps.same_but_for_rename(before, after) and not stamps.is_coarse(after):
            self._remember(path, after, digest)

    def forget_missing(self) -> None:
        """Drop the digests of files that no longer exist."""
        for name in self._database.names(_PREFIX):
            if not os.path.exists(name.removeprefix(_PREFIX)):
                self._database.delete(name)

    def _remember(self, path: str | Path, stamp: stamps.Stamp, digest: str) -> None:
        # Without a change time or an inode, a stamp does not prove that a file is untouched.
        if stamps.HAS_CHANGE_TIME and stamp[stamps.INODE] != 0:
            self._database.set(f"{_PREFIX}{path}", [*stamp, digest])
