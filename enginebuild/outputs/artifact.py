"""Artifacts: the files that a build publishes, and where they go in the output folder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import Name
from enginebuild.store.result import is_plain_name

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from enginebuild.common.settings import TritonSettings
    from enginebuild.outputs.formats import ArtifactEntry, ArtifactKind, Details
    from enginebuild.spec.resolved import Spec

_STEP_KINDS = {"onnx": "convert", "engine": "engine", "triton": "package"}
"""The kind of step that each kind of artifact is reported under."""
_NOT_DETAILS = ("path", "kind", "model", "precision", "target", "sha256", "size", "beside", "spec", "up_to_date")


class Artifact(NamedTuple):
    """An ONNX graph, an engine or a Triton model: one main file, and any that go with it."""

    path: str
    """Of the main file, from the output folder."""
    kind: ArtifactKind
    name: Name
    sha256: str
    beside: dict[str, str]
    """The other paths, with their digests: weights, a runtime cache, config.pbtxt, earlier Triton versions."""
    details: Details

    @classmethod
    def from_entry(cls, entry: ArtifactEntry) -> Artifact:
        details: Any = {key: value for key, value in entry.items() if key not in _NOT_DETAILS}
        return cls(entry["path"], entry["kind"], name_of(entry), entry["sha256"], entry["beside"], details)

    @property
    def files(self) -> dict[str, str]:
        """Each path with its digest. The main file comes last."""
        return {**self.beside, self.path: self.sha256}

    def entry(self, size: int) -> ArtifactEntry:
        assert self.name.precision
        return {
            "path": self.path,
            "kind": self.kind,
            "model": self.name.model,
            "precision": self.name.precision,
            "target": self.name.target,
            "sha256": self.sha256,
            "size": size,
            "beside": self.beside,
            **self.details,
        }


def name_of(entry: ArtifactEntry) -> Name:
    return Name(_STEP_KINDS[entry["kind"]], entry["model"], entry["precision"], entry["target"])


def files_of(entry: ArtifactEntry) -> dict[str, str]:
    """As Artifact.files."""
    return {**entry["beside"], entry["path"]: entry["sha256"]}


def made_from(entry: ArtifactEntry) -> dict[str, str]:
    """The artifacts that one was made from, with the digests that they had."""
    if entry["target"] is None:
        return {}
    found = {onnx_path(entry["model"], entry["precision"]): entry["onnx_sha256"]}
    if entry["kind"] == "triton":
        found[engine_path(entry["model"], entry["precision"], entry["target"])] = entry["sha256"]
    return found


def caveats(artifacts: Iterable[Artifact]) -> list[str]:
    """Why figures prove less than they seem to, or why there are none. Each is said once for a model, after its goals.

    This is not in figures.py because a build with nothing to do prints it.
    """
    goals: dict[tuple[str, str], list[str]] = {}
    for made in artifacts:
        check = made.details["check"]
        of_graph = [f"unchecked: {check['reason']}"] if "reason" in check else check.get("caveats", [])
        for sentence in [*of_graph, *made.details.get("verification", {}).get("caveats", [])]:
            goal = f"{made.name.model}:{made.name.precision}" if sentence in of_graph else made.name.goal
            goals.setdefault((made.name.model, sentence), []).append(goal)
    return [f"{', '.join(dict.fromkeys(names))}: {sentence}" for (_, sentence), names in goals.items()]


def never_checked(entries: Iterable[ArtifactEntry]) -> dict[str, str]:
    """The paths of those that were compared with the source model neither on the CPU nor on a GPU, each with why."""
    unchecked = (entry for entry in entries if entry["check"]["status"] != "passed" and not entry.get("verified"))
    return {entry["path"]: entry["check"].get("reason", "no reason is recorded") for entry in unchecked}


def median_ms(entry: ArtifactEntry) -> float | None:
    """Its latency at the opt of its first profile. None if that was not timed, even if another profile was."""
    by_profile = entry.get("verification", {}).get("latency") or {}
    first = next(iter(entry.get("profiles") or by_profile), None)
    return by_profile[first]["median_ms"] if first in by_profile else None


def onnx_path(model: str, precision: str) -> str:
    return f"{model}/{model}.{precision}.onnx"


def engine_path(model: str, precision: str, target: str) -> str:
    return f"{model}/{model}.{precision}.{target}.engine"


def triton_folder(target: str, settings: TritonSettings) -> str:
    return f"triton/{target}/{settings['name']}"


def triton_path(target: str, settings: TritonSettings, version: int | None = None) -> str:
    """Of the current version, unless another is given."""
    return f"{triton_folder(target, settings)}/{settings['version'] if version is None else version}/model.plan"


def is_engine_file(path: str) -> bool:
    return path.endswith((".engine", "/model.plan"))


def folder_of(path: str) -> str:
    """The folder that has all the files of the artifact of `path`: its model's, or its Triton model's."""
    parts = path.split("/")
    return "/".join(parts[:3]) if parts[0] == "triton" and len(parts) > 3 else parts[0]


def identity(path: str) -> str:
    """What stays the same about an artifact from one release to the next. A Triton model's path has its version."""
    return folder_of(path) if path.startswith("triton/") else path


def triton_versions(files: Mapping[str, str]) -> dict[int, str]:
    """The digests of the engines among a Triton model's files, by version."""
    found = {}
    for path, digest in files.items():
        version, _, name = path.removeprefix(f"{folder_of(path)}/").partition("/")
        if name == "model.plan" and version.isdecimal():
            found[int(version)] = digest
    return found


def is_safe(path: str) -> bool:
    """Whether `path` stays in the output folder, wherever it came from."""
    return "/" in path and all(is_plain_name(part) for part in path.split("/"))


def expected(spec: Spec) -> dict[str, Name]:
    """The path of each artifact that a spec describes, and the step that it is reported under."""
    found = {}
    for model in spec.models.values():
        for target, settings in model.builds.items():
            for precision in settings.precisions:
                found[onnx_path(model.name, precision)] = Name("convert", model.name, precision)
                found[engine_path(model.name, precision, target)] = Name("engine", model.name, precision, target)
            if triton := settings.triton:
                found[triton_path(target, triton)] = Name("package", model.name, triton["precision"], target)
    return found
