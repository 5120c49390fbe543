"""Put images in a repository. The tag is set last, by one request, so a push that fails leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from enginebuild.store.oci import image
from enginebuild.store.oci.connection import Body
from enginebuild.store.oci.image import NewImage
from enginebuild.store.oci.registry import Repository, digest_of
from enginebuild.store.remotes import transport


class Uploader:
    """Uploads the blobs that a repository lacks. `base` is where the layers of a base image are."""

    def __init__(self, target: Repository, base: Repository | None, progress: Callable[[str, int, int], None]) -> None:
        self._target = target
        self._base = base
        self._progress = progress
        self.sent: set[str] = set()
        """The digests of the blobs that were transferred."""

    def upload(self, images: Sequence[NewImage], annotations: Mapping[str, str]) -> str:
        """Tag one image, or an index of several with `annotations`. Returns the digest that the tag now has."""
        for each in images:
            self._upload_blobs(each)
        tag = self._target.reference.version
        if len(images) == 1:
            return self._put_manifest(tag, image.MANIFEST, images[0].manifest)
        for each in images:
            self._put_manifest(digest_of(each.manifest), image.MANIFEST, each.manifest)
        return self._put_manifest(tag, image.INDEX, image.index_of(images, annotations))

    def _upload_blobs(self, new: NewImage) -> None:
        for pointer in new.base_layers:
            transport.retried(partial(self._copy_from_base, pointer.digest, pointer.size))
        for layer in new.layers:
            transport.retried(partial(self._put_blob, layer.digest, layer.size, layer.chunks))
        transport.retried(partial(self._put_blob, digest_of(new.config), len(new.config), lambda: [new.config]))

    def _copy_from_base(self, digest: str, size: int) -> None:
        assert self._base
        if not self._target.has_blob(digest) and not self._target.mount_blob(digest, self._base.reference):
            self._put_blob(digest, size, partial(self._base.blob_chunks, digest))

    def _put_blob(self, digest: str, size: int, content: Body) -> None:
        if self._target.has_blob(digest):
            return

        def reported() -> Iterator[bytes]:
            done = 0
            for chunk in content():
                yield chunk
                done += len(chunk)
                self._progress(f"uploading {digest.partition(':')[2][:12]}", done, size)

        self._target.put_blob(digest, size, reported)
        self.sent.add(digest)

    def _put_manifest(self, version: str, media_type: str, data: bytes) -> str:
        transport.retried(partial(self._target.put_manifest, version, media_type, data))
        return digest_of(data)
