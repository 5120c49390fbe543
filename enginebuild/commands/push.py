"""`push`: the locked engines and Triton models as a container image, with a manifest, under /models.

Nothing but the lock file's records and the base image decides the image's bytes, so a lock always gives one digest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.commands import pull
from enginebuild.common import urls
from enginebuild.errors import Error, Unavailable, UsageError
from enginebuild.outputs import artifact, judge, manifest
from enginebuild.store import digests, files, threads
from enginebuild.store.oci import image, reference
from enginebuild.store.oci.image import Image, NewImage
from enginebuild.store.oci.layers import File, Layer
from enginebuild.store.oci.reference import Reference
from enginebuild.store.oci.registry import Repository
from enginebuild.store.oci.uploading import Uploader
from enginebuild.store.remotes import transport

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.outputs.formats import ArtifactEntry

_FOLDER = "models"
_MOST_LAYERS = 125
"""Docker can't unpack an image that has more."""
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
"""The names that images use, where Python's differ."""


class PushedLayer(NamedTuple):
    """One layer of the image."""

    path: str | None
    """Of its artifact or the manifest, from /models. None for a layer of the base image."""
    digest: str
    size: int
    uploaded: bool
    """False if the registry had it."""


class Pushed(NamedTuple):
    """What a push came to."""

    image: Reference
    """With both the tag and the digest."""
    layers: list[PushedLayer]


class _Base(NamedTuple):
    """The image that `--base` names."""

    repository: Repository
    images: dict[str, Image]
    """By architecture."""


def push(session: Session, url: str, base_name: str | None) -> Pushed:
    """Unless every artifact is current and can be had, nothing is uploaded."""
    target = _parsed(reference.parse, url)
    if target.digest:
        raise UsageError(f"can't push to {target.name}: name a tag, as the digest comes from the content")
    base_reference = None if base_name is None else _parsed(reference.parse_as_docker, base_name)
    paths = pull.wanted(session, pull.ENGINES)
    artifacts = pull.pinned(session, paths, judge.SERVING)
    base = _read_base(base_reference) if base_reference else None
    session.connect(only_reads=True)
    sources = pull.fetch(session, {path: digest for made in artifacts for path, digest in made.files.items()})

    entries = [session.lock.artifacts[path]["manifest"] for path in sorted(paths)]
    uploader = Uploader(Repository(target, writing=True), base.repository if base else None, session.listener.transfer)
    with session.store.scratch() as scratch:
        images = []
        for architecture in sorted(set(map(_architecture, entries))):
            own = [entry for entry in entries if _architecture(entry) == architecture]
            layers = threads.each(partial(_artifact_layer, sources), own)
            layers.append(_manifest_layer(own, session.spec.path.name, scratch / architecture))
            images.append(_compose(architecture, base, layers, _annotations(own)))
        if (most := max(len(each.base_layers) + len(each.layers) for each in images)) > _MOST_LAYERS:
            fix = "push fewer goals or targets to each image"
            session.listener.warn(f"the image has {most} layers, and Docker unpacks at most {_MOST_LAYERS}: {fix}")
        with _explained(f"can't push to {target.name}", url):
            digest = uploader.upload(images, _annotations(entries))
    return Pushed(target._replace(digest=digest), [each for new in images for each in _layers_of(new, uploader.sent)])


def _parsed(parse: Callable[[str], Reference], text: str) -> Reference:
    try:
        return parse(text)
    except ValueError as error:
        shown = urls.public(text) if urls.is_url(text) else urls.public(reference.SCHEME + text).partition("://")[2]
        raise UsageError(f"{shown!r} is not the name of an image: {error}") from None


def _read_base(name: Reference) -> _Base:
    repository = Repository(name)
    with _explained(f"can't use the base image {name.name}", name.name):
        images = transport.retried(lambda: image.read(repository))
        if any(each.files() for each in images.values()):
            raise Unavailable("it has engines from an earlier push, which would stay beside the new ones")
    return _Base(repository, images)


@contextlib.contextmanager
def _explained(doing: str, url: str) -> Iterator[None]:
    """Turn a failure of a registry or the network into an Error."""
    try:
        yield
    except FileNotFoundError as error:  # the registry's own words say what it lacks, such as the repository
        raise Error(f"{doing}: {error}") from None
    except (Unavailable, OSError, HTTPException) as error:
        raise Error(f"{doing}: {transport.describe(error, url)}") from None


def _architecture(entry: ArtifactEntry) -> str:
    """Of the machine that built an engine."""
    machine = entry.get("platform", "linux-x86_64").rpartition("-")[2]
    return _ARCHITECTURES.get(machine, machine)


def _artifact_layer(sources: dict[str, Path], entry: ArtifactEntry) -> Layer:
    """The engine comes last, so that `pull` gets a small file beside it without reading through the engine."""
    own = [File(f"{_FOLDER}/{path}", sources[path], digest) for path, digest in artifact.files_of(entry).items()]
    return Layer(own, {"enginebuild.path": entry["path"], **_annotations([entry])})


def _manifest_layer(entries: Sequence[ArtifactEntry], spec_name: str, path: Path) -> Layer:
    listed = [{**entry, "spec": spec_name, "up_to_date": True} for entry in entries]
    data = files.readable_json({"version": manifest.FORMAT, "artifacts": listed})
    path.write_bytes(data)
    file = File(f"{_FOLDER}/{manifest.NAME}", path, digests.of_bytes(data))
    return Layer([file], {"enginebuild.path": manifest.NAME})


def _annotations(entries: Sequence[ArtifactEntry]) -> dict[str, str]:
    """What some artifacts are, and are for. Where they differ, the values have `; ` between them."""
    values = {
        "model": {entry["model"] for entry in entries},
        "precision": {entry["precision"] for entry in entries},
        "target": {str(entry["target"]) for entry in entries},
        "gpu": {entry.get("gpu", "unknown") for entry in entries},
        "builder": {f"{entry['builder']} {entry['builder_version']}" for entry in entries},
    }
    return {f"enginebuild.{key}": "; ".join(sorted(each)) for key, each in values.items()}


def _compose(architecture: str, base: _Base | None, layers: list[Layer], annotations: dict[str, str]) -> NewImage:
    if base is None:
        return image.compose(architecture, None, layers, annotations)
    if architecture not in base.images:
        there = ", ".join(sorted(base.images)) or "no Linux"
        name = base.repository.reference.name
        raise Error(f"some engines were built on {architecture}, and the base image {name} is for {there}")
    below = base.images[architecture]
    annotations = {**annotations, "org.opencontainers.image.base.digest": below.digest}
    return image.compose(architecture, below, layers, annotations)


def _layers_of(new: NewImage, sent: set[str]) -> list[PushedLayer]:
    found = [PushedLayer(None, layer.digest, layer.size, layer.digest in sent) for layer in new.base_layers]
    for layer in new.layers:
        found.append(PushedLayer(layer.annotations["enginebuild.path"], layer.digest, layer.size, layer.digest in sent))
    return found
