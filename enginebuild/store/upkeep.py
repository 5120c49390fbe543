"""Measure, verify and shrink the local cache. All of it is safe beside a running build.

A build leases each blob before it looks at it, and leased blobs stay. Should one go all the same, the build
finds it lost and makes it again.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from enginebuild.errors import Error
from enginebuild.store import digests, files, threads
from enginebuild.store.local import LEASES, Store

if TYPE_CHECKING:
    from enginebuild.store.local import CacheRecord

_NEVER_USED = -1.0
"""The time of last use of a blob that no record or pin names. It is before any cutoff."""
_LOG_SECONDS = 24 * 60 * 60
"""How long the log of a step with no result is kept. Such a step failed, or is still running."""


@dataclass(frozen=True)
class Removed:
    """How many blobs were removed, and their bytes."""

    files: int
    size: int


class CacheInfo(TypedDict):
    """What `enginebuild cache info --json` prints."""

    folder: str
    files: int
    size: int
    steps: int
    pins: int


def blob_sizes(store: Store) -> dict[str, int]:
    """The size of each blob, by digest. A file that is not named and placed as a blob is someone else's."""
    sizes = {}
    for path in (store.folder / "blobs").glob("*/*"):
        if digests.is_digest(path.name) and path == store.blob(path.name) and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
    return sizes


def info(store: Store) -> CacheInfo:
    sizes = blob_sizes(store)
    return {
        "folder": str(store.folder),
        "files": len(sizes),
        "size": sum(sizes.values()),
        "steps": len(store.recorded_keys()),
        "pins": len(store.pin_files()),
    }


def verify(store: Store) -> tuple[int, list[str]]:
    """Read every blob, whatever its stamp says, and remove the damaged ones.

    Returns how many blobs were read, and the digests of those that were removed.
    """

    def is_damaged(digest: str) -> bool:
        try:
            return digests.of_file(store.blob(digest)) != digest
        except FileNotFoundError:
            return False

    blobs = list(blob_sizes(store))
    verdicts = threads.each(is_damaged, blobs)
    damaged = [digest for digest, is_bad in zip(blobs, verdicts, strict=True) if is_bad]
    for digest in damaged:
        files.remove(store.blob(digest))
    return len(blobs), damaged


def collect(store: Store, max_size: int | None, max_age: float | None, dry: bool = False) -> Removed:
    """gc: drop what no record names, then what is older than `max_age`, then the oldest until `max_size` is met."""
    sizes = blob_sizes(store)
    running_builds = store.sweep()
    records = {key: store.record(key) for key in store.recorded_keys()}
    if store.database.has_failed:
        raise Error("the cache's records can't be read, so every file would seem unused: nothing was removed")
    last_used = _last_used(store, records)
    cutoff = 0.0 if max_age is None else time.time() - max_age

    total_size = sum(sizes.values())
    removed = set()
    for digest in sorted(sizes, key=lambda digest: last_used.get(digest, _NEVER_USED)):
        too_old = last_used.get(digest, _NEVER_USED) < cutoff
        too_full = max_size is not None and total_size > max_size
        if (too_old or too_full) and not _is_leased(digest, running_builds):
            total_size -= sizes[digest]
            removed.add(digest)
            if not dry:
                files.remove(store.blob(digest))

    if not dry:
        _drop_records(store, records, removed, cutoff)
        _drop_logs(store)
        store.digests.forget_missing()
    return Removed(len(removed), sum(sizes[digest] for digest in removed))


def hand_over(store: Store, placed: set[str]) -> None:
    """Remove blobs that an output folder now has. A step's own result stays, and so does what the remote lacks."""
    remote = store.remote
    present = {digest for digest in placed if store.blob(digest).exists()}
    if not present or not remote:
        return
    in_use = _last_used(store, {key: store.record(key) for key in store.recorded_keys()})
    if store.database.has_failed:
        return
    other_builds = store.other_builds()
    for digest in present - in_use.keys():
        if remote.has(digest) and not _is_leased(digest, other_builds):
            with contextlib.suppress(OSError):  # it may be another user's
                store.hand_over(digest)


def _last_used(store: Store, records: dict[str, CacheRecord]) -> dict[str, float]:
    """For each blob that a pin or a record names, when it was last used."""
    last_used = {}
    for path in store.pin_files():
        if pin := store.pinned(path.stem):
            for digest in pin.files.values():
                last_used[digest] = path.stat().st_mtime
    for record in records.values():
        for digest in _blobs_of(record):
            last_used[digest] = max(last_used.get(digest, 0), record["used"])
    return last_used


def _is_leased(digest: str, running_builds: list[Path]) -> bool:
    """The leases are read afresh for each blob, as the builds go on adding to them."""
    for work_folder in running_builds:
        with contextlib.suppress(FileNotFoundError):
            if digest in (work_folder / LEASES).read_text():
                return True
    return False


def _drop_records(store: Store, records: dict[str, CacheRecord], removed: set[str], cutoff: float) -> None:
    """Drop each record that is too old, or whose blobs have all been removed."""
    for key, record in records.items():
        blobs = _blobs_of(record)
        if record["used"] < cutoff or (blobs and blobs <= removed):
            store.drop_record(key, record)


def _drop_logs(store: Store) -> None:
    cutoff = time.time() - _LOG_SECONDS
    for log in (store.folder / "logs").glob("*.log"):
        if not digests.is_digest(log.stem) or not log.is_file():
            continue
        with contextlib.suppress(FileNotFoundError):
            if log.stat().st_mtime < cutoff and not store.results(log.stem):
                files.remove(log)


def _blobs_of(record: CacheRecord) -> set[str]:
    return {digest for result in record["results"] for digest in result["files"].values()}
