"""Measure, verify and shrink the local cache. All of it is safe beside a running build.

A build leases each blob before it looks at it, and leased blobs stay. Should one go all the same, the build
finds it lost and makes it again.
"""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginebuild.store import digests, files, threads
from enginebuild.store.local import Store


@dataclass(frozen=True)
class Removed:
    files: int
    size: int


def sizes(store: Store) -> dict[str, int]:
    """The size of each blob."""
    found = {}
    for path in (store.folder / "blobs").glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            found[path.name] = path.stat().st_size
    return found


def info(store: Store) -> dict[str, Any]:
    blobs = sizes(store)
    steps, pins = store.database.names("step/"), list((store.folder / "pins").glob("*.json"))
    return {
        "folder": str(store.folder),
        "files": len(blobs),
        "size": sum(blobs.values()),
        "steps": len(steps),
        "pins": len(pins),
    }


def verify(store: Store) -> tuple[int, list[str]]:
    """Read every blob, whatever its stamp says, and remove the damaged. Returns the count, and those."""

    def is_damaged(digest: str) -> bool:
        try:
            return digests.of_file(store.blob(digest)) != digest
        except FileNotFoundError:
            return False

    blobs = list(sizes(store))
    damaged = [digest for digest, bad in zip(blobs, threads.each(is_damaged, blobs), strict=True) if bad]
    for digest in damaged:
        files.remove(store.blob(digest))
    return len(blobs), damaged


def collect(store: Store, max_size: int | None, max_age: float | None, dry: bool = False) -> Removed:
    """Drop what no record names, then what is older than `max_age`, then the oldest until `max_size` is met."""
    blobs, running = sizes(store), store.sweep()
    records = {name[5:]: store.record(name[5:]) for name in store.database.names("step/")}
    used = {
        pinned: path.stat().st_mtime
        for path in (store.folder / "pins").glob("*.json")
        for pinned in _pinned(store, path)
    }
    for record in records.values():
        for digest in _named(record):
            used[digest] = max(used.get(digest, 0), record["used"])
    oldest = time.time() - max_age if max_age is not None else 0
    total, gone = sum(blobs.values()), set()
    for digest in sorted(blobs, key=lambda digest: used.get(digest, -1)):
        wanted = used.get(digest, -1) >= oldest and (max_size is None or total <= max_size)
        if not wanted and not _is_leased(digest, running):
            total -= blobs[digest]
            gone.add(digest)
            if not dry:
                files.remove(store.blob(digest))
    if not dry:
        _drop_records(store, records, gone, oldest)
    return Removed(len(gone), sum(blobs[digest] for digest in gone))


def _drop_records(store: Store, records: dict[str, Any], gone: set[str], oldest: float) -> None:
    for key, record in records.items():
        if record["used"] < oldest or (_named(record) and gone >= _named(record)):
            with store.lock("records"):
                if store.record(key) == record:
                    store.database.delete(f"step/{key}")
    day_ago = time.time() - 86400
    for log in (store.folder / "logs").glob("*.log"):
        with contextlib.suppress(FileNotFoundError):
            if log.stat().st_mtime < day_ago and not store.results(log.stem):
                files.remove(log)
    store.digests.forget_missing()


def _named(record: dict[str, Any]) -> set[str]:
    return {digest for result in record["results"] for digest in result["files"].values()}


def _pinned(store: Store, path: Path) -> list[str]:
    pin = store.pinned(path.stem)
    return list(pin.files.values()) if pin else []


def _is_leased(digest: str, running: list[Path]) -> bool:
    for folder in running:
        with contextlib.suppress(FileNotFoundError):
            if digest in (folder / "leases").read_text():
                return True
    return False
