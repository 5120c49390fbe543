"""An image's manifest and config, by the OCI image specification: read them, or make them for new layers.

Which files each of our layers holds is noted in the config's history, and not in the manifest's annotations. The
config survives `docker pull` and `docker push` to a mirror, which compress the layers anew and drop the annotations.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from enginebuild.errors import Unavailable
from enginebuild.store.oci.layers import Layer
from enginebuild.store.oci.reference import DIGEST
from enginebuild.store.oci.registry import Repository, digest_of

FORMAT = 1
"""Of the notes in the history."""

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_DOCKER_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
_READABLE = (
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CREATED_BY = "enginebuild push"
_CREATED = "1970-01-01T00:00:00Z"
"""A real time would give each push another digest."""


class _Document(BaseModel):
    """A JSON object, of which the keys that we don't name are kept."""

    model_config = ConfigDict(extra="allow")

    def to_bytes(self) -> bytes:
        """The same bytes for the same content."""
        return json.dumps(self.model_dump(exclude_none=True), sort_keys=True, separators=(",", ":")).encode()


Parsed = TypeVar("Parsed", bound=_Document)


class Platform(_Document):
    """The system that an image is for."""

    os: str
    architecture: str


class Descriptor(_Document):
    """A pointer to a blob or a manifest."""

    mediaType: str
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: int
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(_Document):
    """An image's list of blobs. Or an index, which has only `manifests`: an image for each platform."""

    schemaVersion: int
    mediaType: str | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None
    annotations: dict[str, str] | None = None


class _RootFs(_Document):
    """The digests of an image's layers before compression, in the order of the manifest."""

    type: str
    diff_ids: list[str]


class _HistoryEntry(_Document):
    """How one layer came to be."""

    created: str | None = None
    created_by: str | None = None
    comment: str | None = None


class Config(Platform):
    """An image's settings."""

    created: str | None = None
    config: dict[str, Any] | None = None
    """How a container is run. Of its keys, we only add to `Labels`."""
    rootfs: _RootFs
    history: list[_HistoryEntry] | None = None


class _Note(_Document):
    """The comment of one of our layers."""

    version: int
    diff_id: str = ""
    files: dict[str, str] = {}
    """The SHA-256 of each file, by its path."""


class StoredFile(NamedTuple):
    """Where a file is in an image."""

    layer: str
    """The layer's digest."""
    name: str


class Image(NamedTuple):
    """An image for one platform."""

    digest: str
    layers: list[Descriptor]
    config: Config

    def files(self) -> dict[str, StoredFile]:
        """The files that `push` put in it, by SHA-256. Of two copies, it has the one in the lower layer."""
        layers = dict(zip(self.config.rootfs.diff_ids, self.layers, strict=False))
        found: dict[str, StoredFile] = {}
        for entry in self.config.history or []:
            if entry.created_by != _CREATED_BY:
                continue
            note = _parse(_Note, entry.comment or "")
            if note.version > FORMAT:
                raise Unavailable("a newer release pushed it: upgrade enginebuild")
            if layer := layers.get(note.diff_id):
                for name, sha256 in note.files.items():
                    found.setdefault(sha256, StoredFile(layer.digest, name))
        return found


class NewImage(NamedTuple):
    """An image that is yet to be uploaded."""

    architecture: str
    manifest: bytes
    config: bytes
    base_layers: list[Descriptor]
    layers: Sequence[Layer]


def read(repository: Repository) -> dict[str, Image]:
    """The Linux images that the repository's reference names, by architecture."""
    try:
        data = repository.manifest(repository.reference.version, _READABLE)
    except FileNotFoundError:
        raise Unavailable("the registry has no such image: check the repository and the tag") from None
    listed = _parse(Manifest, data).manifests
    if listed is None:
        images = [_image(repository, data)]
    else:
        for_linux = [each for each in listed if each.platform and each.platform.os == "linux"]
        images = [_image(repository, repository.manifest(each.digest, _READABLE)) for each in for_linux]
    return {image.config.architecture: image for image in reversed(images) if image.config.os == "linux"}


def compose(architecture: str, base: Image | None, layers: Sequence[Layer], annotations: dict[str, str]) -> NewImage:
    """The image that has `layers` on top of `base`, whose entry point and environment it keeps."""
    if base:
        config = base.config.model_copy(deep=True)
        base_layers = [_as_oci(layer) for layer in base.layers]
    else:
        rootfs = _RootFs(type="layers", diff_ids=[])
        config = Config(os="linux", architecture=architecture, created=_CREATED, rootfs=rootfs)
        base_layers = []
    config.history = config.history or [_HistoryEntry() for _ in base_layers]
    descriptors = list(base_layers)
    for layer in layers:
        note = _Note(version=FORMAT, diff_id=layer.diff_id, files={file.name: file.sha256 for file in layer.files})
        comment = note.to_bytes().decode()
        config.history.append(_HistoryEntry(created=config.created, created_by=_CREATED_BY, comment=comment))
        config.rootfs.diff_ids.append(layer.diff_id)
        descriptors.append(
            Descriptor(mediaType=_LAYER, digest=layer.digest, size=layer.size, annotations=layer.annotations)
        )
    settings = config.config or {}
    config.config = {**settings, "Labels": {**(settings.get("Labels") or {}), **annotations}}
    config_data = config.to_bytes()
    manifest = Manifest(
        schemaVersion=2,
        mediaType=MANIFEST,
        config=_pointer(_CONFIG, config_data),
        layers=descriptors,
        annotations=annotations,
    )
    return NewImage(architecture, manifest.to_bytes(), config_data, base_layers, layers)


def index_of(images: Sequence[NewImage], annotations: Mapping[str, str]) -> bytes:
    """The index from which each node takes the image for its own CPU."""
    pointers = [
        _pointer(MANIFEST, image.manifest, Platform(os="linux", architecture=image.architecture)) for image in images
    ]
    return Manifest(schemaVersion=2, mediaType=INDEX, manifests=pointers, annotations=dict(annotations)).to_bytes()


def _image(repository: Repository, data: bytes) -> Image:
    manifest = _parse(Manifest, data)
    if not manifest.config:
        raise Unavailable("it is not a container image")
    config = _parse(Config, repository.small_blob(manifest.config.digest))
    return Image(digest_of(data), manifest.layers or [], config)


def _parse(kind: type[Parsed], data: bytes | str) -> Parsed:
    try:
        return kind.model_validate_json(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(map(str, error["loc"])) or "its JSON"
        raise Unavailable(f"it is damaged, or not a container image ({where}: {error['msg']})") from None


def _pointer(media_type: str, data: bytes, platform: Platform | None = None) -> Descriptor:
    return Descriptor(mediaType=media_type, digest=digest_of(data), size=len(data), platform=platform)


def _as_oci(layer: Descriptor) -> Descriptor:
    """Docker's layers are OCI's under another name, and one manifest may not mix the two."""
    return layer.model_copy(update={"mediaType": _LAYER}) if layer.mediaType == _DOCKER_LAYER else layer
