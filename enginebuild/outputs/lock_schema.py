"""Validate a lock file, so that damage is one message and not a traceback later on.

These classes mirror formats.py as far as our code looks into a record. Keys that they don't name are let through.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from enginebuild.common import shapes
from enginebuild.common.filenames import ENGINE
from enginebuild.common.precisions import PRECISIONS
from enginebuild.common.settings import Placement
from enginebuild.outputs import artifact
from enginebuild.store.result import is_plain_name


def why_unparsed(data: bytes) -> str:
    """What is wrong with a file that is not JSON with a version."""
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {error}" if data.strip() else "it is empty"
    return "it is not JSON with a version"


def damage(document: object) -> str | None:
    """The first thing that is wrong with a lock file's JSON, or None."""
    try:
        _Lock.model_validate(document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        return f"{'.'.join(map(str, error['loc'])) or 'the file'}: {error['msg']}"
    return None


def _plain_name(name: str) -> str:
    if not is_plain_name(name):
        raise ValueError("it is no plain file name")
    return name


def _dim(dim: shapes.Dim) -> shapes.Dim:
    shapes.terms(dim)
    return dim


def _precision(name: str) -> str:
    if name not in PRECISIONS:
        raise ValueError("it is no precision that this release has")
    return name


Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Files = dict[Annotated[str, AfterValidator(_plain_name)], Digest]


class _Strict(BaseModel):
    """No value is converted, since the rest of the code reads the JSON itself."""

    model_config = ConfigDict(strict=True)


class _Input(_Strict):
    name: str
    dtype: str
    shape: list[Annotated[int | str, AfterValidator(_dim)]]


class _Output(_Strict):
    name: str
    dtype: str
    shape: list[int | str] | None


class _Rewrite(_Strict):
    name: str
    count: int
    summary: str


class _SampleCounts(_Strict):
    checked: int
    total: int


class _Figure(_Strict):
    value: float
    min: float = 0
    max: float = 0


class _Figures(_Strict):
    samples: _SampleCounts = _SampleCounts(checked=0, total=0)
    metrics: dict[str, dict[str, _Figure]] = {}
    caveats: list[str] = []


class _Check(_Figures):
    status: str
    errors: dict[str, float] = {}
    reason: str = ""


class _Latency(_Strict):
    median_ms: float


class _Verified(_Figures):
    gpu: str
    errors: dict[str, float]
    latency: dict[str, _Latency] | None


class _Unverified(_Strict):
    reason: str


class _GpuMiss(_Strict):
    build: Digest
    gpu: str
    values: dict[str, dict[str, float]]
    problem: str = ""
    rewritten: bool = False


class _Chosen(_Strict):
    name: str
    precision: Annotated[str, AfterValidator(_precision)]
    exact_profiles: bool
    attention_operator: bool
    placement: Placement | None
    level: Annotated[int, Field(ge=0, le=5)] | None
    gpu: str


class _Tried(_Strict):
    name: str
    precision: str
    verdict: str
    reason: str
    error: float = 0
    error_on: str = ""
    latency_ms: dict[str, float] = {}
    size: int = 0


class _Choice(_Strict):
    version: Literal[1]
    chosen: _Chosen
    tried: list[_Tried]
    gpu_misses: list[_GpuMiss]


class _ChoiceStep(_Strict):
    key: Digest
    files: Files
    facts: _Choice


class _Entry(_Strict):
    path: str
    model: str
    precision: str
    sha256: Digest
    size: int
    beside: dict[str, Digest]
    inputs: list[_Input]
    outputs: list[_Output]
    rewrites: list[_Rewrite]
    kept: list[str]
    share: float | None
    check: _Check

    @model_validator(mode="after")
    def _files_stay_together(self) -> "_Entry":
        for path in (self.path, *self.beside):
            if not artifact.is_safe(path) or artifact.folder_of(path) != artifact.folder_of(self.path):
                raise ValueError(f"{path!r} is not a plain path in the artifact's folder")
        return self


class _Export(_Strict):
    exporter: str
    adjustments: list[str]


class _GraphEntry(_Entry):
    kind: Literal["onnx"]
    target: None
    fp16_layers: bool = False
    export: _Export | None = None


class _EngineEntry(_Entry):
    kind: Literal["engine", "triton"]
    target: str
    profiles: dict[str, dict[str, list[int]]]
    builder: str
    builder_version: str
    onnx_sha256: Digest
    verified: bool
    verification: _Verified | _Unverified
    gpu_misses: list[_GpuMiss] = []
    chosen: _Chosen | None = None
    tried: list[_Tried] = []

    @model_validator(mode="after")
    def _verdict_has_figures(self) -> "_EngineEntry":
        if self.verified != isinstance(self.verification, _Verified):
            raise ValueError("`verified` and `verification` disagree")
        return self


class _Sizes(_Strict):
    digest: str
    bounds: dict[str, Annotated[list[int], Field(min_length=2)]]


class _MeasuredReference(_Strict):
    inputs: str
    against: str
    samples: _SampleCounts = _SampleCounts(checked=0, total=0)
    separate_rows: bool = False


class _UncheckedReference(_Strict):
    unchecked: str


class _Reference(_Strict):
    files: Files
    facts: _MeasuredReference | _UncheckedReference


class _Signature(_Strict):
    inputs: list[_Input]
    outputs: list[_Output]


class _EngineStep(_Strict):
    key: Digest
    files: Annotated[Files, Field(min_length=1)]
    facts: _Signature


class _Record(_Strict):
    spec: dict[str, str]
    inputs: dict[str, str]
    sets: dict[Annotated[str, Field(pattern="^(data|deps):.")], Annotated[str, Field(pattern="^[0-9]+:")]] = {}
    tools: dict[str, str]
    manifest: Annotated[_GraphEntry | _EngineEntry, Field(discriminator="kind")]
    sizes: _Sizes = _Sizes(digest="", bounds={})
    replaces: str = ""
    adaptable: bool = False
    weights_size: int = 0
    reference: _Reference | None = None
    step: _EngineStep | None = None
    choice: _ChoiceStep | None = None
    local: None = None

    @model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> "_Record":
        needed = {"onnx": {"adaptable", "reference"}, "engine": {"step"}, "triton": set()}[self.manifest.kind]
        if lacking := needed - self.model_fields_set:
            raise ValueError(f"it lacks `{min(lacking)}`")
        if "step" in self.model_fields_set and (not self.step or self.step.files != {ENGINE: self.manifest.sha256}):
            raise ValueError("`step` is not that of the engine in `manifest`")
        if "choice" in self.model_fields_set and not self.choice:
            raise ValueError("`choice` is empty")
        if "local" in self.model_fields_set:
            raise ValueError("it has inputs of one machine")
        return self


class _Pin(_Strict):
    key: Digest
    files: Files
    facts: dict[Literal["commit", "sha256"], Annotated[str, Field(min_length=1)]] = Field(min_length=1)


class _Lock(_Strict):
    pins: dict[str, _Pin]
    latest: dict[str, str] = {}
    values: dict[str, dict[str, Any]] = {}
    artifacts: dict[str, _Record]

    @model_validator(mode="after")
    def _records_are_at_their_paths(self) -> "_Lock":
        for path, record in self.artifacts.items():
            entry = record.manifest
            if entry.kind == "onnx":
                is_in_place = path == artifact.onnx_path(entry.model, entry.precision)
            elif entry.kind == "engine":
                is_in_place = path == artifact.engine_path(entry.model, entry.precision, entry.target)
            else:
                is_in_place = path.startswith(f"triton/{entry.target}/")
            if entry.path != path or not is_in_place:
                raise ValueError(f"the record of {path} describes another artifact")
        return self
