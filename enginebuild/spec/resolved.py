"""A valid spec with its layers merged. Plain data, so that it can be cached and read without pydantic."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

Json = dict[str, Any]
Profile = dict[str, list[int]]
PrecisionName = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]

PRECISIONS = get_args(PrecisionName)
NEEDS_CALIBRATION = ("int8", "fp8")
_OLDEST_GPU = {"bf16": 80, "fp8": 89}
_SPELLINGS = {
    "float32": "fp32 f32 float",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float64": "fp64 f64 double",
    "int64": "long i64",
    "int32": "i32",
    "bool": "boolean",
    "fp8": "float8 e4m3",
}


def spelt(text: str, choices: Iterable[str]) -> str | None:
    """The one of these types or precisions that `text` is a usual spelling of."""
    word = text.strip().lower().removeprefix("torch.").removeprefix("np.")
    groups = ([name, *others.split()] for name, others in _SPELLINGS.items())
    synonyms = next((group for group in groups if word in group), [word])
    return next((choice for choice in choices if choice in synonyms), None)


def code_files(*references: str | None) -> list[str]:
    """The files that `file.py:name` references name."""
    places = (reference.rpartition(":")[0] for reference in references if reference)
    return [place for place in places if place.endswith(".py")]


def unsupported(precision: str, sm: int) -> str | None:
    """Why a GPU can't compute in a precision, if it can't."""
    oldest = _OLDEST_GPU.get(precision, 0)
    return f"{precision} needs sm{oldest} or later, and the target's GPU is sm{sm}" if sm < oldest else None


class Target(NamedTuple):
    name: str
    builder: str
    version: str | None
    gpu: list[str]
    python: str | None


class Build(NamedTuple):
    """One model's settings for one target."""

    precisions: list[str]
    profiles: dict[str, Profile]
    shared_profiles: bool
    """They serve other models too, so they may range dimensions that this one lacks."""
    options: Json
    triton: Json | None
    timeout: float | None


class Model(NamedTuple):
    """See schema.py for the keys. Sections hold only what differs from their defaults."""

    name: str
    kind: Literal["torch", "huggingface", "onnx"]
    source: Json
    wrap: str | None
    call: Json
    export: Json
    inputs: dict[str, Json]
    outputs: list[str]
    graph: Json
    convert: Json
    calibration: Json | None
    samples: Json | None
    tolerance: dict[str, dict[str, float]]
    compare: str | None
    deps: list[str]
    env: list[str]
    timeout: float | None
    python: str | None
    builds: dict[str, Build]

    @property
    def file(self) -> Json | None:
        """The `url` of its ONNX file, checkpoint or program, which may be a path; and perhaps a `sha256`."""
        return self.source if self.kind == "onnx" else self.source.get("weights") or self.source.get("program")

    @property
    def patterns(self) -> list[str]:
        """The paths and globs of `deps`, `samples` and `calibration`."""
        data = (self.samples or {}, self.calibration or {})
        return [*self.deps, *(pattern for each in data for pattern in each.get("files", ()))]

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(p for build in self.builds.values() for p in build.precisions))

    @property
    def ranges(self) -> dict[str, list[list[int]]]:
        """Each dimension's min, opt and max in each profile of each target."""
        found: dict[str, list[list[int]]] = {}
        for profile in (profile for build in self.builds.values() for profile in build.profiles.values()):
            for dim, sizes in profile.items():
                found.setdefault(dim, []).append(sizes)
        return found

    @property
    def fixed(self) -> dict[str, int]:
        """The dimensions that every profile fixes to one number."""
        every = {dim: {size for sizes in ranges for size in sizes} for dim, ranges in self.ranges.items()}
        return {dim: min(sizes) for dim, sizes in every.items() if len(sizes) == 1}


class Spec(NamedTuple):
    path: Path
    output: Path
    remote: str | None
    targets: dict[str, Target]
    models: dict[str, Model]

    @property
    def root(self) -> Path:
        return self.path.parent

    @classmethod
    def from_json(cls, path: Path, value: Json) -> "Spec":
        targets = {name: Target(name, **target) for name, target in value["targets"].items()}
        models = {
            name: Model(name, **{**model, "builds": {t: Build(**build) for t, build in model["builds"].items()}})
            for name, model in value["models"].items()
        }
        return cls(path, path.parent / value["output"], value["remote"], targets, models)
