"""The spec and the input files as they are here, in the terms that a record has for them.

None of this needs torch, TensorRT or a GPU.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.common import shapes, urls
from enginebuild.common.precisions import BEST
from enginebuild.core import toolchain
from enginebuild.core.discovery.observe import EITHER
from enginebuild.errors import StepError
from enginebuild.outputs import file_sets
from enginebuild.outputs.spec_values import SpecValues, digest_of
from enginebuild.spec import patterns, sizes

if TYPE_CHECKING:
    from enginebuild.common.contracts import TensorInfo
    from enginebuild.core.discovery.observe import Observer
    from enginebuild.core.step import Name
    from enginebuild.spec.resolved import Model, Spec

_NO_BEARING = {"name", "builds", "timeout", "python", "precisions", "shared_profiles"}
"""The fields of a resolved spec that can't change an artifact. What `python` changes shows among the tools."""
_HOME = os.path.expanduser("~").replace(os.sep, "/").rstrip("/") + "/"
_LARGEST_LFS_POINTER = 1024
_LFS_POINTER = rb"version https://git-lfs\S+\s+oid sha256:([0-9a-f]{64})"


class Checkout:
    """Answers questions about one spec and its inputs. Each answer is worked out once."""

    def __init__(self, spec: Spec, observer: Observer, matcher: patterns.Matcher) -> None:
        self.spec = spec
        self.observer = observer
        self._digests: dict[str, str] = {}
        self._matcher = matcher
        self._matched: dict[str, dict[str, list[str]]] = {}
        self._set_values: dict[str, str] = {}

    def spec_keys(self, name: Name) -> dict[str, str]:
        """A digest of each key that bears on an artifact. Unset keys are left out, so a new key disturbs no lock."""
        return {key: self._digest(value) for key, value in self._keys(name).items()}

    def spec_values(self, names: Iterable[Name]) -> SpecValues:
        """The values behind the `spec_keys` of some artifacts."""
        texts = {(key, json.dumps(value, sort_keys=True)) for name in names for key, value in self._keys(name).items()}
        found = SpecValues()
        for key, text in texts:
            found.add(key, _public(text))
        return found

    def _keys(self, name: Name) -> dict[str, object]:
        model = self.spec.models[name.model]
        keys: dict[str, object] = {**model._asdict(), "inputs": list(model.inputs.items()), "fixed": model.fixed}
        # Lock files were written while `exporter: dynamo` was the default, and so was left out.
        keys["export"] = {key: value for key, value in model.export.items() if value != "dynamo"}
        keys["tolerance"] = model.tolerance.get(str(name.precision))
        keys["accuracy"] = model.accuracy.get(str(name.precision))
        if name.target:
            settings = model.builds[name.target]
            keys |= self.spec.targets[name.target]._asdict() | settings._asdict()
            keys["profiles"] = list(settings.profiles.items())
            keys["tune"] = settings.tune if name.precision == BEST else None
            keys["triton"] = settings.triton if name.kind == "package" else None
        return {key: value for key, value in sorted(keys.items()) if value and key not in _NO_BEARING}

    def checked_sizes(self, model: Model, inputs: list[TensorInfo], bounds: dict[str, list[int]]) -> str:
        """A digest of the sizes at which a graph with these inputs would now be exported and checked."""
        try:
            profiles = sizes.profiles(model, inputs)
        except StepError:
            return "the profiles do not fit"
        # A max counts even where it is too large to check: it decides how samples are batched.
        largest = [shapes.corners(profile)[2] for named in profiles.values() for profile in named.values()]
        checked = sorted({tuple(sorted(each.items())) for each in sizes.for_checks(profiles, inputs, bounds) + largest})
        dims = shapes.names(dim for each in inputs for dim in each["shape"])
        return self._digest([checked, sizes.for_export(model, dims) if model.kind != "onnx" else None])

    def look(self, observation: str) -> str:
        """The value that an observation or a set has here."""
        if not file_sets.is_set(observation):
            return self.observer.value(observation, self._python)
        if observation not in self._set_values:
            members = self._members(observation)
            self._set_values[observation] = file_sets.value({each: self.look(each) for each in members})
        return self._set_values[observation]

    def look_through_lfs(self, name: str) -> str:
        """The value that a file or a set would have once Git LFS had replaced its pointers."""
        if file_sets.is_set(name):
            return file_sets.value({each: self.look_through_lfs(each) for each in self._members(name)})
        file = self.spec.root / name.removeprefix("file:")
        is_small = file.is_file() and file.stat().st_size <= _LARGEST_LFS_POINTER
        pointer = re.match(_LFS_POINTER, file.read_bytes()) if is_small else None
        return pointer[1].decode() if pointer else self.look(name)

    def matched(self, model: Model) -> dict[str, list[str]]:
        """Observations of the files that a model's `deps`, `samples` and `calibration` match, by the set's name."""
        if model.name not in self._matched:
            names = [file_sets.DEPS + pattern for pattern in model.deps]
            names += [file_sets.DATA + pattern for pattern in model.data_patterns]
            self._matched[model.name] = {with_tilde(name, ":"): self._members(name) for name in names}
        return self._matched[model.name]

    def has_all_that_is_named(self, model: Model) -> bool:
        """Whether each file that a model names is here, and each glob matches something. A serving host's may not."""
        every_glob_matches = all(self.matched(model).values())
        return every_glob_matches and all((self.spec.root / file).exists() for file in _named_files(model))

    def declared_inputs(self) -> set[str]:
        """The spec's own files, and each file that it names, from its folder."""
        found = set(self.spec.files)
        for model in self.spec.models.values():
            found.update(_named_files(model), *map(self._files, self.matched(model)))
            for settings in model.builds.values():
                found.update(settings.options.get("plugins", []), filter(None, [settings.options.get("timing_cache")]))
        return found

    def portable(self, observation: str) -> str | None:
        """An observation as a lock file names it. None if it would mean something else on another machine."""
        kind, _, subject = observation.partition(":")
        if kind == "env":
            return None if subject in ("HOME", "USERPROFILE") else observation  # `~` reads them
        relative, may_be_absolute, _ = subject.partition(EITHER)
        if kind not in ("file", "bytes", "code", "module", "list", "link"):
            return None
        if kind == "link" or may_be_absolute:
            path = Path(os.path.normpath(self.spec.root / relative))
            ends = (path, path.resolve()) if kind == "link" else (path,)
            if not all(end.is_relative_to(self._repository) for end in ends):
                return None
        return with_tilde(f"{kind}:{relative}", ":")

    def module_files(self, trace: dict[str, str], python: toolchain.Python) -> dict[str, str]:
        """The repository's modules in a trace, as its files: they may not be installed where the lock is checked."""
        found = {}
        for observation, value in trace.items():
            kind, _, subject = observation.partition(":")
            file = python.locate(subject) if kind == "module" else None
            if file and Path(file).is_relative_to(self._repository):
                found[f"code:{Path(os.path.relpath(file, self.spec.root)).as_posix()}"] = value
        return found

    def _members(self, set_name: str) -> list[str]:
        return [with_tilde(f"file:{file}", ":") for file in self._files(set_name)]

    def _files(self, set_name: str) -> list[str]:
        pattern = set_name.partition(":")[2]
        if pattern.startswith("~/"):
            pattern = _HOME + pattern.removeprefix("~/")
        return self._matcher.files(pattern, hidden=set_name.startswith(file_sets.DEPS))

    def _digest(self, value: object) -> str:
        text = json.dumps(value, sort_keys=True)
        if text not in self._digests:
            self._digests[text] = digest_of(_public(text))
        return self._digests[text]

    @cached_property
    def _python(self) -> toolchain.Python:
        return toolchain.own()

    @cached_property
    def _repository(self) -> Path:
        root = self.spec.root
        return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)


def with_tilde(text: str, after: str) -> str:
    """`text` with `~/` for the home folder, wherever a path follows `after`. A lock file names no user."""
    return text.replace(after + _HOME, f"{after}~/") if _HOME != "/" else text


def _public(json_text: str) -> str:
    return with_tilde(urls.scrubbed(json_text), '"')


def _named_files(model: Model) -> list[str]:
    file = model.file
    return [file["url"], *model.code_files] if file and not urls.is_url(file["url"]) else model.code_files
