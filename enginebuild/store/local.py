"""The cache on this machine.

    blobs/ab/abcd...   files, named by SHA-256 and written by rename
    records-v1/        the database: each key's results, and the digests of files
    pins/              what hub revisions and URLs resolved to; plain files, which gc leaves alone
    timing/            see timing.py; gc leaves these alone too
    logs/KEY.log       all that a step printed when it last ran here
    locks/             the files that the OS's locks are taken on
    work/ID/           one for each running build: its scratch folders, and its leases (the blobs that gc must leave)

Nothing is trusted for being there: a blob is checked before each use, and one that fails is `Lost`. The folder may
be one of the user's, with a work/ or logs/ of their own, so only what is named as above is ever removed.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.common.light import Lock
from enginebuild.errors import Error
from enginebuild.store import digests, files
from enginebuild.store.database import Database
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from typing import TypedDict

    from enginebuild.store.remotes.remote import Remote
    from enginebuild.store.result import ResultJson

    class CacheRecord(TypedDict):
        """What the database holds for one key."""

        used: float
        """When a build last made or restored one of the results, in seconds since 1970. gc drops the oldest first."""
        results: list[ResultJson]
        """One for each trace, the most recently kept first."""


FORMAT = 1
LEASES = "leases"
"""The file in a build's work folder that lists the digests of the blobs that the build uses."""

_RECORD_PREFIX = "step/"
_HANDED_OVER_PREFIX = "handed-over/"
_WORK_ID_BYTES = 6


class Lost(Error):
    """A blob that a result names is missing or damaged, so its step must run again."""


class Store:
    """Blobs, records and pins in one cache folder. Several builds, each with several threads, may use it at once."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder = folder
        self.database = Database(folder / f"records-v{FORMAT}", warn)
        self.digests = digests.Digests(self.database)
        self.remote: Remote | None = None
        """Where to download the blobs that are not here."""
        self.spares: dict[str, str] = {}
        """By digest, a file outside the store that should have that content. Published outputs outlive gc."""
        self.lost: set[str] = set()
        """The digests for which `need` has failed, and which have not been added since."""
        self._cleanup = contextlib.ExitStack()
        self._work: Path | None = None
        self._mutex = Lock()

    def close(self) -> None:
        """Remove this build's work folder, which ends its leases."""
        self._cleanup.close()
        self.database.close()
        if self.remote:
            self.remote.close()

    def log(self, key: str) -> Path:
        return self.folder / "logs" / f"{key}.log"

    def lock(self, name: str, waiting: Callable[[], None] = lambda: None) -> contextlib.AbstractContextManager[int]:
        """Hold a lock against all other threads and builds. `waiting` is called between tries."""
        return files.first_free([self._lock_file(name)], waiting)

    # Blobs.

    def blob(self, digest: str) -> Path:
        """Where a blob belongs. It may be missing or damaged: to read it, use `need`."""
        return self.folder / "blobs" / digest[:2] / digest

    def add(self, path: Path, digest: str | None = None) -> str:
        """Move a file from a scratch folder into the store, and return its digest."""
        if digest is None:
            digest = digests.of_file(path)
        self._lease(digest)
        if not self._is_sound(digest):
            blob = self.blob(digest)
            files.remove(blob)
            blob.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # some file systems have no modes
                path.chmod(files.mode_for(blob))  # a library may have made the file private
            self.digests.install(path, blob, digest)
        self.lost.discard(digest)
        return digest

    def need(self, digest: str) -> Path:
        """The path of a sound blob, taken from a spare or the remote if it is not here. Raises Lost otherwise."""
        self._lease(digest)
        if not self._is_sound(digest):
            with self.lock(digest):
                if not self._is_sound(digest):  # whoever held the lock may have restored it
                    self._restore(digest)
        return self.blob(digest)

    def has(self, digest: str) -> bool:
        """Whether `need` is likely to succeed."""
        if digest in self.lost:
            return False
        if self.has_locally(digest):
            return True
        return self.remote is not None and self.remote.has(digest)

    def has_locally(self, digest: str) -> bool:
        return self._has_spare(digest) or self._is_sound(digest)

    def hand_over(self, digest: str) -> None:
        """Remove a blob because an output folder now has the file, and remember that it came from here."""
        self.database.set(_HANDED_OVER_PREFIX + digest, True)
        files.remove(self.blob(digest))

    def was_handed_over(self, digest: str) -> bool:
        return bool(self.database.get(_HANDED_OVER_PREFIX + digest))

    def take_back(self, digest: str, path: Path) -> None:
        """Copy a file that was handed over, before its output folder drops it. Nothing happens if it is damaged."""
        if self.digests.of(path) == digest:
            self.spares[digest] = str(path)
            with contextlib.suppress(Lost):
                self.need(digest)

    def _is_sound(self, digest: str) -> bool:
        return self.digests.of(self.blob(digest)) == digest

    def _has_spare(self, digest: str) -> bool:
        return digest in self.spares and self.digests.of(self.spares[digest]) == digest

    def _restore(self, digest: str) -> None:
        with self.scratch() as folder:
            partial = folder / "blob"
            if self._has_spare(digest):
                files.copy(Path(self.spares[digest]), partial)
                found = digests.of_file(partial) == digest
            else:
                found = self.remote is not None and self.remote.download(digest, partial)
            if not found:
                self.lost.add(digest)
                raise Lost(f"the cache's file {digest[:12]} is missing or damaged")
            self.add(partial, digest)

    def _lease(self, digest: str) -> None:
        """Tell gc that this build uses a blob. This must come before the blob is looked at."""
        with (self._work_folder() / LEASES).open("a") as leases:
            leases.write(f"{digest}\n")

    # Records.

    def recorded_keys(self) -> list[str]:
        return [name.removeprefix(_RECORD_PREFIX) for name in self.database.names(_RECORD_PREFIX)]

    def record(self, key: str) -> CacheRecord:
        """A key's record, which is empty if the key is unknown."""
        record: CacheRecord | None = self.database.get(_RECORD_PREFIX + key)
        return record or {"used": 0, "results": []}

    def results(self, key: str) -> list[Result[Any]]:
        return [Result(**result) for result in self.record(key)["results"]]

    def keep(self, key: str, result: Result[Any]) -> None:
        """Add to a key's results, in place of one with the same trace, and note the time for gc."""
        with self.lock("records"):
            others = [other for other in self.record(key)["results"] if other["trace"] != result.trace]
            record: CacheRecord = {"used": time.time(), "results": [result.to_json(), *others]}
            self.database.set(_RECORD_PREFIX + key, record)

    def drop_record(self, key: str, expected: CacheRecord) -> None:
        """Remove a key's record, unless a build has changed it since `expected` was read."""
        with self.lock("records"):
            if self.record(key) == expected:
                self.database.delete(_RECORD_PREFIX + key)

    # Pins.

    def pinned(self, key: str) -> Result[Any] | None:
        pin = files.read_json(self._pin_file(key), FORMAT)
        return Result(**pin["result"]) if pin else None

    def pin(self, key: str, result: Result[Any]) -> None:
        """Keep a key's one result for good, in a file that outlives gc and a damaged database."""
        document = {"version": FORMAT, "result": result.to_json()}
        files.write(self._pin_file(key), json.dumps(document, indent=1).encode())

    def pin_files(self) -> list[Path]:
        """The file of each pin. Its stem is the key."""
        return [path for path in (self.folder / "pins").glob("*.json") if digests.is_digest(path.stem)]

    def _pin_file(self, key: str) -> Path:
        return self.folder / "pins" / f"{key}.json"

    # Work folders.

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the store's disk, which is removed afterwards."""
        folder = self._work_folder() / os.urandom(4).hex()
        folder.mkdir()
        try:
            yield folder
        finally:
            files.remove(folder)

    def sweep(self) -> list[Path]:
        """Remove the work folders that killed builds left behind, and return those of the running builds."""
        running = []
        for folder in (self.folder / "work").glob("*"):
            lock_file = self._work_lock_file(folder)
            if not re.fullmatch(f"[0-9a-f]{{{2 * _WORK_ID_BYTES}}}", folder.name) or not lock_file.exists():
                continue  # not ours: a build's lock file is made before its folder, and removed after it
            if files.is_locked(lock_file):
                running.append(folder)
            else:
                files.remove(folder)
                files.remove(lock_file)
        return running

    def other_builds(self) -> list[Path]:
        """The work folders of the running builds, but for this one."""
        return [folder for folder in self.sweep() if folder != self._work]

    def _work_folder(self) -> Path:
        """This build's folder, made on first use. It is locked before it exists, so that no `sweep` removes it."""
        with self._mutex:
            if self._work is None:
                self.sweep()
                work = self.folder / "work" / os.urandom(_WORK_ID_BYTES).hex()
                lock_file = self._work_lock_file(work)
                self._cleanup.callback(files.remove, lock_file)
                self._cleanup.enter_context(files.first_free([lock_file]))
                self._cleanup.callback(files.remove, work)
                work.mkdir(parents=True)
                self._work = work
            return self._work

    def _work_lock_file(self, work: Path) -> Path:
        return self._lock_file(f"work-{work.name}")

    def _lock_file(self, name: str) -> Path:
        return self.folder / "locks" / name
