"""The sections of a spec, as the plain JSON that the plan and the workers get.

spec/ validates these keys and says what each means. A key that has its default is left out, so that adding a key to
the spec changes no existing step's cache key.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from enginebuild.common.shapes import Dim, Profile

CalibrationMethod = Literal["minmax", "percentile", "entropy"]
Placement = Literal["nvidia", "layers"]

DEFAULT_TUNE_MINUTES = 20.0


class FileSettings(TypedDict):
    """An ONNX file, a checkpoint or a program."""

    url: str
    """A URL, or a path from the spec's folder."""
    sha256: NotRequired[str]


class InputSettings(TypedDict, total=False):
    """One entry of `inputs`."""

    dtype: str
    shape: list[Dim]
    range: list[float]
    values: list[Dim]


class CallSettings(TypedDict, total=False):
    """How a PyTorch model is called."""

    method: str
    kwargs: dict[str, Any]


Exporter = Literal["dynamo", "torchscript"]


class ExportSettings(TypedDict, total=False):
    """A model's `export`."""

    exporter: Exporter
    opset: int


class GraphSettings(TypedDict, total=False):
    """A model's `graph`."""

    freeze: dict[str, Any]
    cut: list[str]
    allow: list[str]
    surgery: list[str]


class ConvertSettings(TypedDict, total=False):
    """A model's `convert`."""

    keep_fp32: list[str]
    method: CalibrationMethod
    io: dict[str, str]
    placement: Placement


class ImageSettings(TypedDict, total=False):
    """`preprocess.image`. A size is one number, or the height and the width."""

    resize: list[int]
    crop: list[int]
    letterbox: bool
    interpolation: str
    channels: Literal["rgb", "bgr"]
    scale: float
    mean: list[float]
    std: list[float]


class RepoSettings(TypedDict):
    """The two things that the name of a hub model may mean."""

    name: NotRequired[str]
    folder: str


class PreprocessSettings(TypedDict, total=False):
    """`preprocess`. It has one of the keys."""

    hub: RepoSettings
    image: ImageSettings
    function: str


class HubFiles(TypedDict):
    """Where a hub model's processor and config.json are."""

    repo: str
    """A name on the hub, or a folder."""
    revision: NotRequired[str]
    """A commit. Left out for a folder."""
    subfolder: NotRequired[str]
    timm: NotRequired[Literal["listed", "saved"]]
    """For a model of timm: whether `repo` is a name in timm's own list, or has a config.json that timm saved."""


class Preprocess(TypedDict, total=False):
    """`preprocess` as a step is given it, with a hub model pinned. It has one of the keys."""

    hub: HubFiles
    image: ImageSettings
    function: str


class DataSettings(TypedDict, total=False):
    """`samples` or `calibration`. It has `files` or `generator`. Only a step's parameters have the last three keys."""

    files: list[str]
    """Globs in a spec. In a step's parameters, the files that they match."""
    generator: str
    text: list[str]
    label: str
    limit: int | Literal["all"]
    preprocess: Preprocess
    """Left out where the data is arrays already."""
    classes: HubFiles
    """The model whose config.json numbers the labels that are names."""
    profiles: list[Profile]
    """Each batch should fit one of these."""


class BuilderOptions(TypedDict, total=False):
    """The `options` of a target or a model."""

    workspace: int
    level: int
    tf32: bool
    sparsity: bool
    hardware_compatibility: str
    version_compatible: bool
    refit: bool
    weight_streaming: bool
    plugins: list[str]
    flags: list[str]
    timing_cache: str
    fail_on_timing_miss: bool


class TritonSettings(TypedDict):
    """`triton`. Unlike the other sections, it always has every key but `keep`."""

    name: str
    version: int
    keep: NotRequired[int]
    precision: str
    config: dict[str, Any]


class TuneSettings(TypedDict, total=False):
    """`tune`."""

    precisions: list[str]
    minutes: float


class BudgetSettings(TypedDict, total=False):
    """`budget`, in milliseconds and bytes."""

    latency: float
    size: int
    memory: int
