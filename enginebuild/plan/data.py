"""From `samples`, `calibration` and `preprocess` to what a step that reads the data is given."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.common import datafiles, filetype, shapes
from enginebuild.common.tuples import NamedTuple
from enginebuild.errors import MissingInput, StepError
from enginebuild.plan.sources.base import code_reads

if TYPE_CHECKING:
    from enginebuild.common.contracts import TensorInfo
    from enginebuild.common.settings import DataSettings, HubFiles, Preprocess
    from enginebuild.common.shapes import Profile
    from enginebuild.spec.patterns import Matcher
    from enginebuild.spec.resolved import Model

_PACKAGES = {"pictures": ("pillow",), "sound": ("soundfile", "scipy")}


class DataSet(NamedTuple):
    """`samples` or `calibration`, with its files found and its processor pinned."""

    settings: DataSettings
    reads: tuple[str, ...]
    """Observations of its files, its code, and the files of a processor in a folder."""

    @property
    def runs_code(self) -> bool:
        """Whether reading it takes the user's code or libraries, which the tracer must watch."""
        return bool({"generator", "preprocess", "classes"} & set(self.settings))

    @property
    def packages(self) -> tuple[str, ...]:
        """The distributions that reading it needs."""
        if "preprocess" not in self.settings:
            return ()
        decoders = _PACKAGES.get(datafiles.kind_of(self.settings["files"]), ())
        if "hub" not in self.settings["preprocess"]:
            return decoders
        return (*decoders, "timm" if "timm" in self.settings["preprocess"]["hub"] else "transformers")

    def for_survey(self) -> DataSettings:
        """Every file is looked at, whatever `limit` is. A generator keeps its own, since it may never end."""
        settings = self.settings.copy()
        if "generator" not in settings:
            settings.pop("limit", None)
        return settings

    def require_readable(self, root: Path) -> None:
        """Raises StepError if nothing says how to turn its files into inputs, or if they are no data at all."""
        files = self.settings.get("files", [])
        kind = datafiles.kind_of(files)
        if kind in ("text", "other") and len(files) == 1:
            with (root / files[0]).open("rb") as file:
                if filetype.identify(file.read(filetype.HEAD_BYTES)) == filetype.CALIBRATION_CACHE:
                    raise StepError(f"{files[0]} is {filetype.CALIBRATION_CACHE}")
        if kind not in ("arrays", "other") and "preprocess" not in self.settings:
            raise StepError(datafiles.needs_preprocess(kind))

    def for_checks(self, profiles: Iterable[Profile]) -> DataSettings:
        distinct: list[Profile] = []
        for profile in profiles:
            if profile and profile not in distinct:
                distinct.append(profile)
        return {**self.settings, "profiles": distinct} if distinct else self.settings

    def for_calibration(self, profiles: Iterable[Profile], inputs: list[TensorInfo]) -> DataSettings:
        """Calibration is told only the lengths that text and sound may have: a wider batch must change no range."""
        if "preprocess" not in self.settings or datafiles.kind_of(self.settings["files"]) not in ("text", "sound"):
            return self.settings
        every = list(profiles)
        lengths = {}
        for dim in shapes.names(dim for each in inputs for dim in each["shape"][1:]):
            least = min(profile[dim][0] for profile in every)
            lengths[dim] = [least, least, max(profile[dim][2] for profile in every)]
        return self.for_checks([lengths])


def is_plain(matcher: Matcher, data: DataSettings, model: Model) -> bool:
    """Whether a set is only arrays, with no further key, so that there is little in it to get wrong."""
    if set(data) - {"files", "generator"}:
        return False
    kind = datafiles.kind_of(file for pattern in data.get("files", []) for file in matcher.files(pattern))
    return "generator" in data or not _is_raw(kind, model)


def resolve(
    matcher: Matcher, data: DataSettings, model: Model, own: HubFiles | None, named: HubFiles | None
) -> DataSet:
    """`own` has the source model's processor, if it has one, and `named` the one that `preprocess.hub` names."""
    settings = data.copy()
    reads = code_reads(data.get("generator"))
    if "files" in data:
        settings["files"] = matching(matcher, data["files"])
        reads += tuple(f"file:{file}" for file in settings["files"])
        kind = datafiles.kind_of(settings["files"])
        if _is_raw(kind, model) and (preprocess := _preprocess(model, named or own)):
            settings["preprocess"] = preprocess
            reads += code_reads(preprocess.get("function")) + _folder_reads(matcher.root, preprocess.get("hub"))
    classes = own or named
    if "label" in data and classes:
        settings["classes"] = classes
        reads += _folder_reads(matcher.root, classes)
    return DataSet(settings, tuple(dict.fromkeys(reads)))


def matching(matcher: Matcher, globs: list[str], hidden: bool = False) -> list[str]:
    """Raises MissingInput for a glob that matches nothing."""
    found: set[str] = set()
    for pattern in globs:
        files = matcher.files(pattern, hidden)
        if not files:
            raise MissingInput(f"no file matches {pattern}")
        found.update(files)
    return sorted(found)


def _is_raw(kind: datafiles.DataKind, model: Model) -> bool:
    """A file with an unknown suffix is for the user's function if there is one, and otherwise holds arrays."""
    if kind == "other":
        return "function" in (model.preprocess or {})
    return kind != "arrays"


def _preprocess(model: Model, processor: HubFiles | None) -> Preprocess | None:
    written = model.preprocess or {}
    if "function" in written:
        return {"function": written["function"]}
    if "image" in written:
        return {"image": written["image"]}
    return {"hub": processor} if processor else None


def _folder_reads(root: Path, files: HubFiles | None) -> tuple[str, ...]:
    """A commit stands for the files on the hub. In a folder, these lead the tracer to whatever else is read."""
    if files is None or "revision" in files or files.get("timm") == "listed":
        return ()
    folder = posixpath.normpath(posixpath.join(files["repo"], files.get("subfolder", "")))
    if not (root / folder).is_dir():
        raise MissingInput(f"there is no folder {folder}")
    return tuple(f"file:{folder}/{path.name}" for path in sorted((root / folder).glob("*.json")))
