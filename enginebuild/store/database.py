"""JSON values by name, in diskcache.

All that is here can be worked out again, so a damaged database is set aside and a failed write is dropped: either
costs time, never a result. Values carry a checksum, as SQLite does not notice a flipped bit.

Reading goes straight to diskcache's table. Opening a Cache rewrites its settings, which with the import would be a
quarter of a build that has nothing to do; and this way no value is ever unpickled, whatever its row says.
"""

import json
import sqlite3
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from enginebuild.store import files

T = TypeVar("T")

_PASSING = ("full", "locked", "I/O", "readonly", "unable to open")


class Database:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._reader: sqlite3.Connection | None = None
        self._writer: Any = None
        self._mutex = threading.Lock()
        self._warned = False

    def get(self, name: str) -> Any:
        rows = self._query("SELECT key, value FROM Cache WHERE key = ? AND raw = 1", _key(name))
        return _value(*rows[0]) if rows else None

    def under(self, folder: str) -> dict[str, Any]:
        """The values of all names that start with `folder` and a slash, in one query."""
        rows = self._query("SELECT key, value FROM Cache WHERE key > ?1 || '/' AND key < ?1 || '0'", _key(folder))
        return {key: _value(key, text) for key, text in rows}

    def names(self, prefix: str) -> list[str]:
        return [name for (name,) in self._query("SELECT key FROM Cache WHERE key GLOB ?", f"{prefix}*")]

    def set(self, name: str, value: Any) -> None:
        text = json.dumps(value, separators=(",", ":"))
        self._use(lambda: self._cache().set(_key(name), _checksum(_key(name), text) + text, retry=True))

    def delete(self, name: str) -> None:
        self._use(lambda: self._cache().delete(_key(name), retry=True))

    def close(self) -> None:
        for connection in (self._reader, self._writer):
            if connection is not None:
                connection.close()
        self._reader = self._writer = None

    def _query(self, statement: str, argument: str) -> list[Any]:
        def query() -> list[Any]:
            if self._reader is None:
                if not (path := self._folder / "cache.db").exists():
                    return []
                self._reader = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            return self._reader.execute(statement, (argument,)).fetchall()

        return self._use(query) or []

    def _cache(self) -> Any:
        if self._writer is None:
            import diskcache

            self._writer = diskcache.Cache(str(self._folder), eviction_policy="none", disk_min_file_size=1 << 40)
        return self._writer

    def _use(self, action: Callable[[], T]) -> T | None:
        with self._mutex:
            for _ in range(2):
                try:
                    return action()
                except (sqlite3.Error, OSError, TypeError) as error:
                    if "no such table" in str(error):  # another build is only now making it
                        return None
                    if isinstance(error, OSError) or any(word in str(error) for word in _PASSING):
                        self._warn_once(f"can't use the cache's database in {self._folder}: {error}")
                        return None
                    self._warn_once(f"the cache's database was damaged ({error}), so it starts afresh")
                    self.close()
                    files.remove(self._folder)
        return None

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(message)


def _key(name: str) -> str:
    """A path need not be valid Unicode, and SQLite's text must be."""
    return name.encode(errors="backslashreplace").decode()


def _value(key: str, text: Any) -> Any:
    return json.loads(text[8:]) if isinstance(text, str) and text[:8] == _checksum(key, text[8:]) else None


def _checksum(key: str, text: str) -> str:
    return f"{zlib.crc32((key + text).encode()):08x}"
