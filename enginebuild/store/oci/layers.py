"""Write files as a layer of an image, and read one of them back.

The same files must give the same layer on any machine, or a registry could not tell that it has the layer already.
So the tar archive has no times or owners. And the gzip around it, which some tools insist on, is written here and
does not compress: zlib's output varies with its version, even at level 0, and weights hardly shrink.

A layer is never stored. It is generated once to learn its digest, and again if it must be uploaded.
"""

import hashlib
import struct
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from enginebuild.errors import Unavailable
from enginebuild.store.remotes.backend import Progress

_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
"""Deflate, with no name, time or system."""
_BLOCK_BYTES = 0xFFFF
"""The most that an uncompressed block of deflate holds."""
_BLOCK_HEADER = struct.Struct("<?HH")
"""Whether the block is the last, its length, and that length's complement."""


class File(NamedTuple):
    """A file to put in a layer."""

    name: str
    """Its path in the image, with no slash in front."""
    source: Path
    sha256: str


class Layer:
    """Some files, with the folders above them. Anyone may read them, as a server seldom runs as root."""

    def __init__(self, files: Sequence[File], annotations: dict[str, str]) -> None:
        self.files = files
        self.annotations = annotations
        of_tar = hashlib.sha256()
        of_gzip = hashlib.sha256()
        self.size = 0

        def hashed_tar() -> Iterator[bytes]:
            for piece in self._tar():
                of_tar.update(piece)
                yield piece

        for chunk in _gzip(hashed_tar()):
            of_gzip.update(chunk)
            self.size += len(chunk)
        self.digest = f"sha256:{of_gzip.hexdigest()}"
        self.diff_id = f"sha256:{of_tar.hexdigest()}"
        """The digest of the archive without its gzip."""

    def chunks(self) -> Iterator[bytes]:
        return _gzip(self._tar())

    def _tar(self) -> Iterator[bytes]:
        """The archive, in pieces that each fit a block."""
        folders = {str(parent) for file in self.files for parent in PurePosixPath(file.name).parents}
        for folder in sorted(folders - {"."}):
            yield _tar_header(folder, tarfile.DIRTYPE, 0o755, 0)
        for file in self.files:
            size = file.source.stat().st_size
            yield _tar_header(file.name, tarfile.REGTYPE, 0o644, size)
            digest = hashlib.sha256()
            with file.source.open("rb") as source:
                while piece := source.read(_BLOCK_BYTES):
                    digest.update(piece)
                    yield piece
            if digest.hexdigest() != file.sha256:
                raise Unavailable(f"{file.source} has changed since it was checked")
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)


def extract(layer: IO[bytes], name: str, path: Path, progress: Progress) -> None:
    """Copy one file of a layer to `path`, and read no further. The caller checks its digest.

    Raises tarfile.TarError if the layer is damaged, or lacks the file. Nothing in a layer chooses a local path.
    """
    with tarfile.open(fileobj=layer, mode="r|*", bufsize=_BLOCK_BYTES) as archive:
        member = next((each for each in archive if each.name == name and each.isfile()), None)
        source = archive.extractfile(member) if member else None
        if not member or not source:
            raise tarfile.ReadError("the file is not in it")
        with path.open("wb") as target:
            while piece := source.read(1 << 20):
                target.write(piece)
                progress(target.tell(), member.size)


def _tar_header(name: str, kind: bytes, mode: int, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.type = kind
    info.mode = mode
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _gzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    checksum = 0
    size = 0
    yield _GZIP_HEADER
    for piece in filter(None, pieces):
        checksum = zlib.crc32(piece, checksum)
        size += len(piece)
        yield _BLOCK_HEADER.pack(False, len(piece), len(piece) ^ 0xFFFF) + piece
    yield _BLOCK_HEADER.pack(True, 0, 0xFFFF) + struct.pack("<II", checksum, size % 2**32)
