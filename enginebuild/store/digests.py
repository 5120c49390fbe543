"""SHA-256 of files and values. A file is read again only when its stamp has changed."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.store import stamps

if TYPE_CHECKING:
    from enginebuild.store.database import Database

Rename = Callable[[Path, Path], None]

_LARGE_BYTES = 1 << 22
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def of_json(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def of_file(path: str | Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def is_digest(value: object) -> bool:
    return isinstance(value, str) and len(value) == 64 and not value.strip("0123456789abcdef")


class Digests:
    def __init__(self, database: "Database") -> None:
        self._database = database
        self._recalled: dict[str, Any] = {}

    def recall(self, folder: Path) -> None:
        """Read at once all that is known of a folder's files, before asking for each."""
        self._recalled |= self._database.under(f"digest/{folder}")

    def of(self, path: str | Path) -> str | None:
        """The digest of the file at an absolute path; None if there is none."""
        stamp = stamps.of(path)
        if stamp is None:
            return None
        known = self._recalled.pop(f"digest/{path}", None) or self._database.get(f"digest/{path}")
        if known and known[:-1] == stamp:
            return str(known[-1])
        trusted = stamps.unsettled_ns(stamp) <= 0
        try:
            digest = of_file(path)
        except (FileNotFoundError, IsADirectoryError):
            return None
        if trusted and stamps.of(path) == stamp:
            self._remember(path, stamp, digest)
        return digest

    def is_slow(self, path: str) -> bool:
        """Whether `of` would have much to read, and keep what it finds."""
        stamp = stamps.of(path)
        if stamp is None or stamp[0] < _LARGE_BYTES or not stamps.HAS_CHANGE_TIME:
            return False
        return (self._database.get(f"digest/{path}") or [])[:-1] != stamp and bool(stamps.settled(path))

    def install(self, partial: Path, path: Path, digest: str, rename: Rename = os.replace) -> None:
        """Rename a file of known content into place, so that it need not be read to be trusted.

        Its mtime is set back a tick: a write in this very tick then still changes the stamp.
        """
        earlier = time.time_ns() - stamps.FINE_TICK_NS
        os.utime(partial, ns=(earlier, earlier))
        before = stamps.of(partial)
        rename(partial, path)
        stamp = stamps.of(path)
        if stamp and before and stamp[:3] == before[:3] and not stamps.is_coarse(stamp):
            self._remember(path, stamp, digest)

    def forget_missing(self) -> None:
        for name in self._database.names("digest/"):
            if not os.path.exists(name.removeprefix("digest/")):
                self._database.delete(name)

    def _remember(self, path: str | Path, stamp: stamps.Stamp, digest: str) -> None:
        if stamps.HAS_CHANGE_TIME and stamp[1]:
            self._database.set(f"digest/{path}", [*stamp, digest])
