"""The blobs and manifests of one repository, by the OCI distribution specification."""

import contextlib
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.client import HTTPResponse
from urllib.parse import urljoin

from enginebuild.errors import Unavailable
from enginebuild.store import digests
from enginebuild.store.oci.connection import Body, Connection, with_query
from enginebuild.store.oci.reference import Reference
from enginebuild.store.remotes import transport

_CHUNK_BYTES = 1 << 20
_LARGEST_DOCUMENT = 1 << 24
_SLOWEST_COMMIT = 10 << 20
"""Bytes a second. A registry hashes an upload and moves it to its storage before it answers."""


def digest_of(data: bytes) -> str:
    """As registries write it."""
    return f"sha256:{digests.of_bytes(data)}"


class Repository:
    """One repository of a registry. Each method makes one attempt, and raises what Connection.request does."""

    def __init__(self, reference: Reference, writing: bool = False) -> None:
        self.reference = reference
        self._connection = Connection(reference, "pull,push" if writing else "pull")

    def manifest(self, version: str, media_types: Sequence[str]) -> bytes:
        """The manifest or index that has a tag or a digest."""
        return self._document(f"manifests/{version}", {"Accept": ", ".join(media_types)}, version)

    def small_blob(self, digest: str) -> bytes:
        return self._document(f"blobs/{digest}", {}, digest)

    def open_blob(self, digest: str) -> HTTPResponse:
        """The caller checks what it reads, and closes it."""
        return self._connection.request("GET", f"blobs/{digest}")

    def blob_chunks(self, digest: str) -> Iterator[bytes]:
        with self.open_blob(digest) as response:
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
            if response.length:
                raise ConnectionError("a download broke off")

    def has_blob(self, digest: str) -> bool:
        try:
            self._connection.request("HEAD", f"blobs/{digest}").close()
        except FileNotFoundError:
            return False
        return True

    def mount_blob(self, digest: str, source: Reference) -> bool:
        """Take a blob from another repository of this registry, with no transfer. False if the registry will not."""
        if source.host != self.reference.host:
            return False
        path = with_query("blobs/uploads/", **{"mount": digest, "from": source.repository})
        with contextlib.suppress(PermissionError), self._connection.request("POST", path) as response:
            return response.status == HTTPStatus.CREATED
        return False

    def put_blob(self, digest: str, size: int, content: Body) -> None:
        """The registry keeps it only if all of it arrives, and has that digest."""
        with self._connection.request("POST", "blobs/uploads/") as started:
            location = urljoin(started.url, started.headers.get("Location", ""))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        seconds = transport.STALL_SECONDS + size / _SLOWEST_COMMIT
        self._connection.request("PUT", with_query(location, digest=digest), headers, content, seconds).close()

    def put_manifest(self, version: str, media_type: str, data: bytes) -> None:
        headers = {"Content-Type": media_type, "Content-Length": str(len(data))}
        self._connection.request(
            "PUT", f"manifests/{version}", headers, lambda: [data], transport.STALL_SECONDS
        ).close()

    def _document(self, path: str, headers: dict[str, str], version: str) -> bytes:
        with self._connection.request("GET", path, headers) as response:
            data = response.read(_LARGEST_DOCUMENT)
        if version.startswith("sha256:") and digest_of(data) != version:
            raise Unavailable(f"the registry's copy of {version[:19]} is corrupt")
        return data
