"""`triton.keep`: the earlier versions that a Triton model holds beside its current one.

They are files of the current version's artifact, as config.pbtxt is. So they are locked, pulled, checked and replaced
together with it, and a new serving host gets the same versions as an old one.

All versions share one config.pbtxt, and Triton fails the whole model if one of them does not load. So a version stays
only while it takes all that the current one does. Its own earlier versions did so for it, and need no record.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from enginebuild.common.tuples import NamedTuple
from enginebuild.outputs import artifact

if TYPE_CHECKING:
    from enginebuild.common.settings import TritonSettings
    from enginebuild.outputs.formats import ArtifactEntry, Details


class Earlier(NamedTuple):
    """What `choose` came to."""

    kept: dict[int, str]
    """The digest of each version's engine."""
    warnings: list[str]
    """Why a version that there was room for is not kept."""


def choose(
    settings: TritonSettings, current: Details, before: Sequence[ArtifactEntry], can_be_had: Callable[[str], bool]
) -> Earlier:
    """The highest versions below the current one. `before` are the model's former entries, of which the first wins.

    A higher version is never kept: after a rollback, Triton would go on serving it.
    """
    candidates: dict[int, tuple[str, ArtifactEntry]] = {}
    for entry in before:
        for version, digest in artifact.triton_versions(artifact.files_of(entry)).items():
            if version < settings["version"]:
                candidates.setdefault(version, (digest, entry))
    found = Earlier({}, [])
    for version in sorted(candidates, reverse=True)[: settings.get("keep", 1) - 1]:
        digest, entry = candidates[version]
        obstacle = _difference(entry, current)
        if not obstacle and not can_be_had(digest):
            obstacle = "its engine is not in the output folder, the cache or the remote"
        if obstacle:
            found.warnings.append(f"version {version} is not kept beside version {settings['version']}: {obstacle}")
        else:
            found.kept[version] = digest
    return found


def _difference(old: Details, new: Details) -> str | None:
    """Why one server can't load `old` with the config.pbtxt of `new`. None if it can."""
    fix = "To serve both, give the new one another `triton.name`"
    if _signature(old) != _signature(new):
        return f"they would share a config.pbtxt, and their inputs or outputs differ. {fix}"
    if not _has_all_sizes_of(old, new):
        return f"they would share a config.pbtxt, and the old one lacks some of the new profiles' sizes. {fix}"
    if _built_with(old) != _built_with(new):
        return "it was built by another TensorRT or for another GPU, so the same server may not load it"
    return None


def _signature(details: Details) -> list[dict[str, tuple[str, list[int]]]]:
    """As config.pbtxt has it: by name, and with -1 for each dynamic dimension."""
    return [
        {
            each["name"]: (each["dtype"], [dim if isinstance(dim, int) else -1 for dim in each["shape"] or []])
            for each in tensors
        }
        for tensors in (details["inputs"], details["outputs"])
    ]


def _has_all_sizes_of(old: Details, new: Details) -> bool:
    """config.pbtxt names the profiles by their places."""
    if len(old["profiles"]) < len(new["profiles"]):
        return False
    for was, now in zip(old["profiles"].values(), new["profiles"].values(), strict=False):
        if not all(dim in was and was[dim][0] <= low and high <= was[dim][-1] for dim, (low, _, high) in now.items()):
            return False
    return True


def _built_with(details: Details) -> list[str | None]:
    return [details["builder"], details["builder_version"], details.get("gpu"), details.get("platform")]
