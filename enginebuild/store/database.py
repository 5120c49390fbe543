"""JSON values by name, in diskcache's SQLite database.

All that is here can be worked out again, so a failed read is a miss and a failed write is dropped: either costs time,
never a result. Only a corrupt database is replaced, and it is renamed, not removed. Values carry a checksum, as SQLite
does not notice a flipped bit.

Writes use diskcache's API. Reads do not: they query its PRIVATE table `Cache` (the columns `key`, `raw` and `value`,
in the file cache.db), which diskcache is free to change. No other module does so. Before allowing a new major version
of diskcache, run tests/store/test_database.py with it.

There are two reasons to read this way. Opening a diskcache.Cache rewrites its settings, which with the import would be
a quarter of a build that has nothing to do. And no value is ever unpickled, whatever its row says.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from enginebuild.common.light import Lock

if TYPE_CHECKING:
    import sqlite3
else:
    import _sqlite3 as sqlite3  # all of sqlite3 but its adapters for dates, which are slow to import

T = TypeVar("T")
Access = Literal["read", "write"]

# All that we assume of diskcache's private layout.
_FILE = "cache.db"
_SELECT_ONE = "SELECT key, value FROM Cache WHERE key = ? AND raw = 1"
_SELECT_UNDER = "SELECT key, value FROM Cache WHERE key > ?1 || '/' AND key < ?1 || '0'"  # '0' comes right after '/'
_SELECT_NAMES = "SELECT key FROM Cache WHERE key GLOB ?"

_CORRUPT_CODES = (11, 26)
"""SQLITE_CORRUPT and SQLITE_NOTADB."""
_CORRUPT_WORDS = ("malformed", "not a database", "Could not decode to UTF-8")
"""For errors without a code: all on Python 3.10, and Python's own for text that has been garbled."""

_BUSY_SECONDS = 60
"""How long to wait for another build's transaction."""
_SLOW_FAILURE_SECONDS = 5
"""After a failure that took this long, the same kind of access is not tried again."""

_CHECKSUM_LENGTH = 8


class Database:
    """A table of JSON values that threads and processes share. It warns of a failure once, and never raises."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.has_failed = False
        """Whether an access has failed, so that a value may be there although it was not found."""
        self._folder = folder
        self._warn = warn
        self._reader: sqlite3.Connection | None = None
        self._writer: Any = None
        """A diskcache.Cache, opened by the first write."""
        self._opened_inode: int | None = None
        """Tells the file that was opened from one that another build has put in its place."""
        self._given_up: set[Access] = set()
        self._mutex = Lock()
        self._warned = False

    def get(self, name: str) -> Any:
        """The value; None if it is missing or damaged."""
        rows = self._query(_SELECT_ONE, _key(name))
        return _decode(*rows[0]) if rows else None

    def under(self, folder: str) -> dict[str, Any]:
        """The values of all names that start with `folder` and a slash, in one query."""
        return {key: _decode(key, stored) for key, stored in self._query(_SELECT_UNDER, _key(folder))}

    def names(self, prefix: str) -> list[str]:
        """The names that start with `prefix`, which must hold no wildcard."""
        return [name for (name,) in self._query(_SELECT_NAMES, f"{prefix}*")]

    def set(self, name: str, value: Any) -> None:
        key = _key(name)
        stored = _encode(key, value)
        # With retry=True, diskcache would try for ever after any error, even on a read-only database.
        self._attempt("write", lambda: self._open_writer().set(key, stored))

    def delete(self, name: str) -> None:
        self._attempt("write", lambda: self._open_writer().delete(_key(name)))

    def close(self) -> None:
        for connection in (self._reader, self._writer):
            if connection is not None:
                connection.close()
        self._reader = None
        self._writer = None
        self._opened_inode = None

    def _query(self, statement: str, argument: str) -> list[Any]:
        def query() -> list[Any]:
            if self._reader is None:
                path = self._folder / _FILE
                if not path.exists():
                    return []
                self._opened_inode = self._opened_inode or path.stat().st_ino
                self._reader = sqlite3.connect(
                    path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
                )
            return self._reader.execute(statement, (argument,)).fetchall()

        return self._attempt("read", query) or []

    def _open_writer(self) -> Any:
        if self._writer is None:
            import diskcache

            # diskcache and SQLite would make these 755 and 644 whatever the umask. The -wal and -shm copy the mode.
            path = self._folder / _FILE
            self._folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
            self._opened_inode = self._opened_inode or path.stat().st_ino
            # diskcache would put a large value in a file of its own, where our queries would not find it.
            self._writer = diskcache.Cache(
                str(self._folder), _BUSY_SECONDS, eviction_policy="none", disk_min_file_size=1 << 40
            )
        return self._writer

    def _attempt(self, access: Access, action: Callable[[], T]) -> T | None:
        """What `action` returns, or None if it fails. A corrupt database is set aside, and `action` is tried again."""
        with self._mutex:
            if access in self._given_up:
                return None
            started = time.monotonic()
            try:
                try:
                    return action()
                except sqlite3.Error as error:
                    if not _is_corruption(error):
                        raise
                    self._set_aside(error)
                    return action()
            except Exception as error:
                if "no such table" in str(error):  # another build is only now making it
                    return None
                self.has_failed = True
                if time.monotonic() - started > _SLOW_FAILURE_SECONDS:
                    self._given_up.add(access)
                cause = str(error) or error.__context__  # diskcache hides SQLite's error behind an empty Timeout
                self._warn_once(f"can't use the cache's database in {self._folder} ({cause}), so steps may run again")
                return None

    def _set_aside(self, error: sqlite3.Error) -> None:
        """Rename the folder, so that the database leaves together with its -wal and -shm."""
        corrupt_inode = self._opened_inode
        self.close()
        aside = self._folder.with_name(f"{self._folder.name}.corrupt-{os.urandom(4).hex()}")
        with contextlib.suppress(FileNotFoundError):  # another build may have set it aside already
            if (self._folder / _FILE).stat().st_ino == corrupt_inode:
                self._folder.rename(aside)
                self._warn_once(f"the cache's database was damaged ({error}), so it starts afresh; it is now {aside}")

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(message)


def _is_corruption(error: sqlite3.Error) -> bool:
    code: int | None = getattr(error, "sqlite_errorcode", None)
    if code is None:
        return any(words in str(error) for words in _CORRUPT_WORDS)
    return code & 0xFF in _CORRUPT_CODES  # the upper bytes only refine the code


def _key(name: str) -> str:
    """A name as SQLite can hold it: a path need not be valid Unicode, and SQLite's text must be."""
    return name.encode(errors="backslashreplace").decode()


def _encode(key: str, value: Any) -> str:
    """A checksum, followed by the value's JSON."""
    text = json.dumps(value, separators=(",", ":"))
    return _checksum(key, text) + text


def _decode(key: str, stored: object) -> Any:
    """The value in a row; None unless its checksum holds."""
    if not isinstance(stored, str):
        return None
    text = stored[_CHECKSUM_LENGTH:]
    if stored[:_CHECKSUM_LENGTH] != _checksum(key, text):
        return None
    return json.loads(text)


def _checksum(key: str, text: str) -> str:
    return f"{zlib.crc32((key + text).encode()):08x}"
