"""JSON values by name, in diskcache.

All that is here can be worked out again, so a damaged database is set aside and a failed write is dropped:
either costs time, never a result. Values carry a checksum, as SQLite does not notice a flipped bit.
"""

import json
import sqlite3
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import diskcache

from enginebuild.store import files

T = TypeVar("T")


class _TextOnly(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles, whatever the database says: a cache must not be able to run code."""

    def get(self, key: Any, raw: bool) -> Any:
        return key if isinstance(key, str) else ""

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        return value if isinstance(value, str) else None


class Database:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._cache: diskcache.Cache | None = None
        self._opening = threading.Lock()
        self._warned = False

    def get(self, name: str) -> Any:
        text = self._use(lambda cache: cache.get(name, retry=True))
        return json.loads(text[8:]) if text and text[:8] == _checksum(name, text[8:]) else None

    def set(self, name: str, value: Any) -> None:
        text = json.dumps(value, separators=(",", ":"))
        self._use(lambda cache: cache.set(name, _checksum(name, text) + text, retry=True))

    def delete(self, name: str) -> None:
        self._use(lambda cache: cache.delete(name, retry=True))

    def names(self, prefix: str) -> list[str]:
        return self._use(lambda cache: [name for name in cache if name.startswith(prefix)]) or []

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def _use(self, action: Callable[[diskcache.Cache], T]) -> T | None:
        for _ in range(2):
            try:
                return action(self._open())
            except (sqlite3.Error, OSError, UnicodeError, TypeError) as error:
                passing = ("full", "locked", "I/O", "readonly", "unable to open")
                if isinstance(error, OSError) or any(word in str(error) for word in passing):
                    self._warn_once(f"can't use the cache's database in {self._folder}: {error}")
                    return None
                self._warn_once(f"the cache's database was damaged ({error}), so it starts afresh")
                self._reset()
        return None

    def _open(self) -> diskcache.Cache:
        with self._opening:
            if self._cache is None:
                settings = {"eviction_policy": "none", "disk_min_file_size": 1 << 40}
                self._cache = diskcache.Cache(str(self._folder), disk=_TextOnly, **settings)
            return self._cache

    def _reset(self) -> None:
        with self._opening:
            self.close()
            self._cache = None
            files.remove(self._folder)

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(message)


def _checksum(name: str, text: str) -> str:
    return f"{zlib.crc32((name + text).encode(errors='surrogateescape')):08x}"
