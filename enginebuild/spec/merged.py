"""A valid spec as JSON, with its layers merged: what matrix.py makes, the cache holds, and resolved.py reads.

schema.py says what each key means. A section holds only the keys that differ from their defaults.
"""

from typing import Any, TypedDict

from enginebuild.common import settings
from enginebuild.common.contracts import MetricBounds
from enginebuild.common.detection import DetectSettings
from enginebuild.common.shapes import Profile


class TargetJson(TypedDict):
    """A builder, and the GPUs that it builds for."""

    builder: str
    version: str | None
    gpu: list[str]
    python: str | None


class TargetSettingsJson(TypedDict):
    """One model's settings for one target."""

    precisions: list[str]
    profiles: dict[str, Profile]
    shared_profiles: bool
    """Whether the profiles are inherited. They then serve other models too, and may range dimensions of those."""
    options: settings.BuilderOptions
    tune: settings.TuneSettings
    budget: settings.BudgetSettings
    triton: settings.TritonSettings | None
    timeout: float | None


class ModelJson(TypedDict):
    """A model. It has the fields of resolved.Model, but for the name."""

    kind: str
    """The key of its source: one of sources.SOURCE_KEYS."""
    source: dict[str, Any]
    """What is under that key."""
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
    compare: str | None
    deps: list[str]
    env: list[str]
    timeout: float | None
    python: str | None
    builds: dict[str, TargetSettingsJson]
    """By target."""


class SpecJson(TypedDict):
    """The whole spec, and the files that it came from."""

    output: str
    remote: str | None
    targets: dict[str, TargetJson]
    models: dict[str, ModelJson]
    digests: dict[str, str]
    """The SHA-256 of each spec file that was read."""
    globs: dict[str, list[str]]
    """The files that each pattern of `include` matched."""
