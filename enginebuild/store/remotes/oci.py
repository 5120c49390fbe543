"""The backend for an image that `push` wrote. It is read-only, and has blobs but no records."""

import tarfile
import threading
from pathlib import Path

from enginebuild.store.oci import image, layers, reference
from enginebuild.store.oci.image import StoredFile
from enginebuild.store.oci.registry import Repository
from enginebuild.store.remotes.backend import Backend, FileInfo, Progress


def connect(url: str) -> Backend:
    return ImageBackend(Repository(reference.parse(url)))


class ImageBackend:
    """Serves each file of an image as the blob that is named by its SHA-256."""

    read_only = True
    can_list = False

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._files: dict[str, StoredFile] | None = None
        self._mutex = threading.Lock()

    def size(self, name: str) -> int | None:
        self._find(name)
        return None

    def download(self, name: str, path: Path, progress: Progress) -> None:
        stored = self._find(name)
        with self._repository.open_blob(stored.layer) as layer:
            try:
                layers.extract(layer, stored.name, path, progress)
            except tarfile.TarError as error:
                raise OSError(f"the layer with /{stored.name} is damaged, or its download broke off: {error}") from None

    def read(self, name: str) -> bytes:
        raise FileNotFoundError(name)

    def list_folder(self, folder: str) -> list[str]:
        raise NotImplementedError

    def list_tree(self, folder: str) -> list[FileInfo]:
        raise NotImplementedError

    def upload(self, path: Path, name: str, progress: Progress) -> None:
        raise NotImplementedError

    def remove(self, name: str) -> None:
        raise NotImplementedError

    def _find(self, name: str) -> StoredFile:
        """The tag is resolved once, so that a push meanwhile changes nothing."""
        with self._mutex:
            if self._files is None:
                images = image.read(self._repository).values()
                self._files = {sha256: file for each in images for sha256, file in each.files().items()}
        stored = self._files.get(name.rpartition("/")[2])
        if stored is None:
            raise FileNotFoundError(name)
        return stored
