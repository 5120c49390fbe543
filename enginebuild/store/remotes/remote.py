"""A cache that machines share: our layout of files, on any backend.

    v1/blobs/ab/abcd...          files, named by SHA-256
    v1/records/KEY/TRACE.json    one result; a file each, so that two writers can't lose each other's
    v1/records/KEY.json          all of a key's results: for a backend that can't list, and to save requests
    v1/timing.json               the blob behind each file of timing data (see timing_sharing.py)
    v1/pinned/DIGEST.json        the blobs that one `lock` pinned (see pin_notes.py)

Each JSON file is a document: a value, with the format's version and a checksum.

Nothing here is trusted or needed. Whatever is missing or corrupt is a miss, and a remote that can't be reached
is one warning. Only the methods for pruning raise instead.
"""

import contextlib
import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from enginebuild.common import urls
from enginebuild.errors import Error
from enginebuild.store import digests, threads
from enginebuild.store.remotes import schemes, transport
from enginebuild.store.remotes.backend import Backend, FileInfo, MissingOrForbidden, Progress, no_progress
from enginebuild.store.result import Result

T = TypeVar("T")
Trace = dict[str, str]

FORMAT = 1
BLOBS = "blobs"
TIMING_INDEX = "timing.json"
_TOP = f"v{FORMAT}"
_FEW_RESULTS = 2
"""Up to this many, reading KEY.json first would save no request."""


class Remote:
    """The blobs, records and documents at one URL. Safe in any thread.

    After its first failure, a remote is given up on: it warns once, then finds nothing and uploads nothing. A refusal
    that may mean a missing file is only a miss, and `close` warns if there was nothing but those.
    """

    def __init__(
        self,
        url: str,
        read_only: bool,
        warn: Callable[[str], None],
        progress: Callable[[str, int, int], None] = lambda label, done, total: None,
    ) -> None:
        self.url = url
        self.read_only = read_only
        self.can_list = False
        self.trouble: str | None = None
        """Why the remote has been given up on."""
        self.sent: set[str] = set()
        """The blobs that have been uploaded."""
        self._warn = warn
        self._progress = progress
        self._bad_blobs: set[str] = set()
        """The blobs that were missing or corrupt when they were downloaded."""
        self._refusal: MissingOrForbidden | None = None
        self._has_served = False
        """Whether any file has been read, which shows that the refusals were of missing files."""
        self._mutex = threading.Lock()
        self._backend: Backend | None = None
        try:
            self._backend = schemes.connect(url)
        except Error as error:
            self._give_up(error, "use")
        else:
            self.can_list = self._backend.can_list
            self.read_only = read_only or self._backend.read_only

    def close(self) -> None:
        """Warn if the remote refuses everything. Any build uploads the timing index, so that is the last file tried."""
        if self._refusal and not self._has_served:
            self.read(TIMING_INDEX)
        if self._refusal and not self._has_served and not self.trouble:
            answer = transport.describe(self._refusal, self.url)
            self._warn(
                f"the remote {urls.public(self.url)} refused every read ({answer}): "
                "unless it is still empty, check its address and the credentials"
            )
        self._refusal = None

    def require_folder(self) -> None:
        """Give up on a remote that is a folder, if that is not there. The first upload would create it."""
        if not urls.is_url(self.url) and not Path(self.url).is_dir():
            self._give_up(Error("there is no such folder: check that address"), "use")

    # Blobs.

    def has(self, digest: str, size: int | None = None) -> bool:
        """Whether a blob is there, and has `size` if that is given. Its content is not checked."""
        if digest in self._bad_blobs:
            return False

        def is_there(backend: Backend) -> bool:
            found_size = backend.size(_blob_name(digest))
            return size is None or size == found_size

        return bool(self._fetch(is_there))

    def download(self, digest: str, path: Path) -> bool:
        """Copy a blob to `path`. False if it is missing or corrupt, or the remote can't be reached."""

        def download_and_hash(backend: Backend) -> str:
            backend.download(_blob_name(digest), path, self._reporter("downloading", digest))
            return digests.of_file(path)

        found = self._fetch(download_and_hash)
        if found == digest:
            return True
        if found is not None:
            self._warn(f"the remote's file {digest[:12]} is corrupt, so it is not used")
        self._bad_blobs.add(digest)
        return False

    def upload(self, digest: str, path: Path) -> bool:
        """Store the file at `path` as a blob, in place of any that is there. False if that failed."""
        uploaded = self._put(path, _blob_name(digest), self._reporter("uploading", digest))
        self._bad_blobs.discard(digest)
        if uploaded:
            self.sent.add(digest)
        return uploaded

    # Records.

    def results(self, key: str, is_wanted: Callable[[Trace], bool] = lambda trace: False) -> list[Result[Any]]:
        """A key's results, but for any that are malformed.

        Of many, most are taken from KEY.json, which two writers may have left behind the files of the results. So a
        result that it lacks, or whose trace `is_wanted`, is read from its own file.
        """
        names = self._result_files(key)
        if not self.can_list:
            return self._listed_results(key)
        listed = {_file_of(each): each for each in self._listed_results(key)} if len(names) > _FEW_RESULTS else {}
        found = (
            listed[name] if name in listed and not is_wanted(listed[name].trace) else self._read_result(key, name)
            for name in sorted(names)
        )
        return list(filter(None, found))

    def add_result(self, key: str, result: Result[Any]) -> None:
        """Record a result whose blobs have been uploaded. If it is there already, that costs one read.

        Engines are not reproducible, so the first result with a given trace stays, unless its blobs have gone bad.
        """
        present = [self._read_result(key, _file_of(result))] if self.can_list else self._listed_results(key)
        for other in filter(None, present):
            if other.trace == result.trace and self._bad_blobs.isdisjoint(other.files.values()):
                return
        self.write(f"records/{key}/{_file_of(result)}", result.to_json())
        others = [other for other in self.results(key) if other.trace != result.trace]
        self.write(f"records/{key}.json", [each.to_json() for each in (*others, result)])

    def _result_files(self, key: str) -> list[str]:
        """The name of each result's file. There is none if the remote can't list, which this may find out."""

        def list_results(backend: Backend) -> list[str]:
            try:
                return backend.list_folder(f"{_TOP}/records/{key}")
            except MissingOrForbidden:  # these credentials may read objects, and no more
                self.can_list = False
                return []

        return (self._attempt(list_results) if self.can_list else None) or []

    def _read_result(self, key: str, name: str) -> Result[Any] | None:
        return _parse_result(self.read(f"records/{key}/{name}"))

    def _listed_results(self, key: str) -> list[Result[Any]]:
        """Those in KEY.json."""
        values = self.read(f"records/{key}.json")
        return list(filter(None, map(_parse_result, values))) if isinstance(values, list) else []

    # Documents.

    def read(self, name: str) -> object:
        """A document's value. None if it is missing, of another format, or fails its checksum."""
        data = self._fetch(lambda backend: backend.read(f"{_TOP}/{name}"))
        return None if data is None else _parse_document(name, data)

    def write(self, name: str, value: object) -> None:
        """Store a JSON value as a document."""
        document = {"version": FORMAT, "sha256": _checksum(name, value), "value": value}
        with tempfile.TemporaryDirectory(prefix="enginebuild-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "document")
            path.write_text(json.dumps(document), "utf-8")
            self._put(path, f"{_TOP}/{name}", no_progress)

    # For pruning, which must not take a failure for an absence. These raise Error, and their names start below `v1`.

    def read_strictly(self, name: str, missing: object) -> object:
        """A document's value, or `missing` if it is surely not there."""
        data = self._require(lambda backend: backend.read(f"{_TOP}/{name}"))
        if data is None:
            return missing
        value = _parse_document(name, data)
        if value is None:
            raise Error(self.describe_damage(name))
        return value

    def describe_damage(self, name: str) -> str:
        """The message for a document that is there, and can't be understood."""
        return (
            f"{_TOP}/{name} on the remote {urls.public(self.url)} is damaged, or is a newer release's: "
            "upgrade enginebuild, or remove that file"
        )

    def names_in(self, folder: str) -> list[str]:
        return self._require(lambda backend: backend.list_folder(f"{_TOP}/{folder}")) or []

    def files_under(self, folder: str) -> list[FileInfo]:
        return self._require(lambda backend: backend.list_tree(f"{_TOP}/{folder}")) or []

    def remove(self, names: list[str]) -> None:
        """Only for a remote that is not read-only."""

        def remove_one(name: str) -> None:
            self._require(lambda backend: backend.remove(f"{_TOP}/{name}"))

        threads.each(remove_one, names)

    # Retrying, and giving up.

    def _fetch(self, action: Callable[[Backend], T]) -> T | None:
        """As `_attempt`, for an action that reads one file. A refusal that may mean a missing file is None too."""

        def fetch(backend: Backend) -> T | None:
            try:
                found = action(backend)
            except MissingOrForbidden as refusal:
                self._refusal = refusal
                return None
            self._has_served = True
            return found

        return self._attempt(fetch)

    def _require(self, action: Callable[[Backend], T]) -> T | None:
        """As `_attempt`, but None only if the file is not there. Raises Error if the remote is given up on."""
        found = self._attempt(action)
        if self.trouble:
            raise Error(self.trouble)
        return found

    def _attempt(self, action: Callable[[Backend], T]) -> T | None:
        """What `action` returns. None if its file is not there, or if the remote is given up on."""
        backend = self._backend
        if backend is None or self.trouble:
            return None
        try:
            return transport.retried(lambda: action(backend))
        except FileNotFoundError:
            return None
        except Exception as error:
            if transport.is_disk_full(error):  # this machine's disk, so going on without the remote would not help
                raise
            self._give_up(error, "use")
            return None

    def _put(self, path: Path, name: str, progress: Progress) -> bool:
        """Upload a file. Here a missing bucket or a full disk is the remote's, so every failure gives it up."""
        backend = self._backend
        if backend is None or self.trouble or self.read_only:
            return False
        try:
            transport.retried(lambda: backend.upload(path, name, progress))
        except Exception as error:
            self._give_up(error, "upload to")
            return False
        return True

    def _give_up(self, error: Exception, verb: str) -> None:
        with self._mutex:
            if not self.trouble:
                self.trouble = f"can't {verb} the remote {urls.public(self.url)}: {transport.describe(error, self.url)}"
                self._warn(f"{self.trouble}; going on without it")

    def _reporter(self, verb: str, digest: str) -> Progress:
        return lambda done, total: self._progress(f"{verb} {digest[:12]}", done, total)


def _blob_name(digest: str) -> str:
    return f"{_TOP}/{BLOBS}/{digest[:2]}/{digest}"


def _file_of(result: Result[Any]) -> str:
    return f"{digests.of_json(result.trace)[:32]}.json"


def _parse_result(value: object) -> Result[Any] | None:
    try:
        return Result.from_untrusted(value)
    except ValueError:
        return None


def _parse_document(name: str, data: bytes) -> object:
    """A document's value. None if it is of another format, or fails its checksum."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        document = json.loads(data)
        if document["version"] == FORMAT and document["sha256"] == _checksum(name, document["value"]):
            return document["value"]
    return None


def _checksum(name: str, value: object) -> str:
    """The name is included, so that a document that was copied under another key is not believed."""
    return digests.of_json([name, value])
