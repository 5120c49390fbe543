"""A valid spec with its layers merged. It is plain data, so that it can be cached and read without pydantic.

Lock files name the fields of Model, Target and TargetSettings, so those are never renamed.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.common.tuples import NamedTuple

if TYPE_CHECKING:
    from collections.abc import Mapping

    from enginebuild.common import settings
    from enginebuild.common.contracts import MetricBounds
    from enginebuild.common.detection import DetectSettings


def code_files(*references: str | None) -> list[str]:
    """The files that `file.py:name` references name."""
    places = (reference.rpartition(":")[0] for reference in references if reference)
    return [place for place in places if place.endswith(".py")]


class Target(NamedTuple):
    """A builder, and the GPUs that it builds for."""

    name: str
    builder: str
    version: str | None
    gpu: list[str]
    python: str | None


class TargetSettings(NamedTuple):
    """One model's settings for one target."""

    precisions: list[str]
    profiles: dict[str, dict[str, list[int]]]
    shared_profiles: bool
    """Whether other models have these profiles too. If so, they may range dimensions that this model lacks."""
    options: settings.BuilderOptions
    tune: settings.TuneSettings
    budget: settings.BudgetSettings
    triton: settings.TritonSettings | None
    timeout: float | None


class Model(NamedTuple):
    """One model. schema.py says what each key means. A section holds only the keys that differ from their defaults."""

    name: str
    kind: str
    """The key that names its source, such as `onnx`. It has a module of that name in plan/sources/."""
    source: dict[str, Any]
    """The section under that key. Only that module knows all its keys."""
    wrap: str | None
    call: settings.CallSettings
    export: settings.ExportSettings
    inputs: dict[str, settings.InputSettings]
    outputs: list[str]
    graph: settings.GraphSettings
    detect: DetectSettings | None
    convert: settings.ConvertSettings
    preprocess: settings.PreprocessSettings | None
    calibration: settings.DataSettings | None
    samples: settings.DataSettings | None
    tolerance: dict[str, dict[str, float]]
    accuracy: dict[str, MetricBounds]
    """By precision."""
    compare: str | None
    deps: list[str]
    env: list[str]
    timeout: float | None
    python: str | None
    builds: dict[str, TargetSettings]
    """By target."""

    @property
    def file(self) -> settings.FileSettings | None:
        """Its ONNX file, checkpoint or program."""
        file: Any = self.source if self.kind == "onnx" else self.source.get("weights") or self.source.get("program")
        return file or None

    @property
    def code_files(self) -> list[str]:
        """The Python files that its keys name."""
        for_data = [data.get("generator") for data in (self.samples, self.calibration) if data]
        for_data.append((self.preprocess or {}).get("function"))
        surgery = self.graph.get("surgery", [])
        metrics = sorted({name for outputs in self.accuracy.values() for each in outputs.values() for name in each})
        return code_files(self.source.get("factory"), self.wrap, self.compare, *surgery, *for_data, *metrics)

    @property
    def data_patterns(self) -> list[str]:
        """The paths and globs of `samples` and `calibration`."""
        return [pattern for data in (self.samples, self.calibration) if data for pattern in data.get("files", [])]

    @property
    def precisions(self) -> list[str]:
        """Those of all its targets."""
        return list(dict.fromkeys(precision for each in self.builds.values() for precision in each.precisions))

    @property
    def ranges(self) -> dict[str, list[list[int]]]:
        """Each dimension's min, opt and max in each profile of each target."""
        found: dict[str, list[list[int]]] = {}
        for each in self.builds.values():
            for profile in each.profiles.values():
                for dim, sizes in profile.items():
                    found.setdefault(dim, []).append(sizes)
        return found

    @property
    def fixed(self) -> dict[str, int]:
        """The dimensions that every profile fixes to one number."""
        every = {dim: {size for sizes in ranges for size in sizes} for dim, ranges in self.ranges.items()}
        return {dim: min(sizes) for dim, sizes in every.items() if len(sizes) == 1}


class Spec(NamedTuple):
    """A spec file, with those that it includes."""

    path: Path
    output: Path
    remote: str | None
    targets: dict[str, Target]
    models: dict[str, Model]
    files: list[str]
    """The spec file and those that it includes, from its folder."""

    @property
    def root(self) -> Path:
        """The folder that its paths are relative to."""
        return self.path.parent

    @classmethod
    def from_json(cls, path: Path, value: Mapping[str, Any]) -> Spec:
        """From what matrix.resolve gives."""
        targets = {name: Target(name, **target) for name, target in value["targets"].items()}
        models = {}
        for name, model in value["models"].items():
            builds = {target: TargetSettings(**each) for target, each in model["builds"].items()}
            models[name] = Model(name, **{**model, "builds": builds})
        return cls(path, path.parent / value["output"], value["remote"], targets, models, list(value["digests"]))
