"""What each kind of step is given (its parameters), and what it reports (its facts).

The plan writes the parameters and reads the facts. The worker does the reverse. Both use these types, so a misspelt
name fails mypy.

Parameters are in the step's cache key, and facts are stored in caches and lock files. So never rename one. A new
parameter is NotRequired, and is left out while it has its default; otherwise every user's steps run again.

The parent imports this module for type checking only, which keeps a build with nothing to do fast.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from enginebuild.common import settings
    from enginebuild.common.detection import DetectSettings
    from enginebuild.common.shapes import Dim, Profile


class GpuFields(TypedDict):
    """A gpu.Gpu as JSON."""

    uuid: str
    name: str
    sm: int
    cores: int
    memory_gib: int
    driver: str
    cuda: str


class Context(TypedDict, total=False):
    """What a step is told that is not in its key. It must not change the files that the step makes."""

    model: str
    precision: str
    target: str
    profile_names: list[str]
    version: str
    """The builder's version."""
    gpu: GpuFields | None
    """The GPU that a step of TensorRT's runs on."""
    use_gpu: bool
    """Whether a reference step may run the source model on a GPU."""
    shares_gpu: bool
    """Whether other steps may be on the step's GPU. If the step then fails, it is run again alone."""
    gpu_turns: str
    """For a step that shares a GPU and times on it, the folder for `gpu_locks.beside_others`."""
    cache: str
    """The cache folder, where timing data is kept."""
    url: str
    """What to fetch, with its password if it has one."""
    kernels: str
    """In place of `precision`, in the name under which RTX's kernels are kept with the timing data."""
    contestants: list[Context]
    """For a race, the context of each of its two engines."""


# Parts that several kinds share.


class TensorInfo(TypedDict):
    """An input of a graph, or an input or output of an engine."""

    name: str
    dtype: str
    """numpy's name of the type."""
    shape: list[Dim]


class OutputInfo(TypedDict):
    """An output of a graph."""

    name: str
    dtype: str
    shape: list[Dim] | None
    """None if not even its rank is known."""


class GraphSignature(TypedDict):
    inputs: list[TensorInfo]
    outputs: list[OutputInfo]


class EngineSignature(TypedDict):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class Feed(TypedDict, total=False):
    """How to make up values for one input."""

    range: list[float]
    values: list[Dim]


class AppliedRewrite(TypedDict):
    name: str
    count: int
    summary: str


class GraphFacts(GraphSignature, total=False):
    """The facts of a step that makes a graph. Only convert, mend and adapt report those below."""

    kept: list[str]
    """The nodes that were left in a higher precision."""
    share: float | None
    """The fraction of the weights that has the precision that was asked for."""
    fp16_layers: bool
    """Whether layers with quantised inputs are typed fp16. TensorRT-RTX must not build such a graph as it is."""


class Bound(TypedDict, total=False):
    """The least or the most that a metric may be."""

    min: float
    max: float


MetricBounds = dict[str, dict[str, Bound]]
"""A spec's `accuracy` in one precision: by output, and then by metric."""

MetricNames = dict[str, list[str]]
"""The metrics to measure of each output. Their bounds are left out, so that changing one measures nothing again."""


class PartError(TypedDict):
    """The relative L2 error of some channels of an output, whose values are much smaller than the rest."""

    error: float
    where: str


class Measured(TypedDict, total=False):
    """How far outputs are from the source model's. It has either `unchecked`, or the first four keys at least."""

    errors: dict[str, float]
    """The largest error of each output, over all cases."""
    worst: dict[str, str]
    """The label of the case in which each output had that error."""
    problems: list[str]
    """What no tolerance excuses: NaN, a wrong shape, a failure to run."""
    cases: int
    rows: int
    """How many rows of the user's samples the cases held."""
    metrics: dict[str, dict[str, list[float]]]
    """By output and metric, the value over those rows: one for each profile of an engine, and none after a problem."""
    parts: dict[str, PartError]
    """The worst part of each output that has small values beside large ones."""
    discrete: list[str]
    """The outputs whose error is the share of elements that differ."""
    caveats: list[str]
    """Sentences on why the figures prove less than they seem to."""
    compared_nothing: bool
    """Whether every output of the source model is empty, or has nothing but zeros, NaN and inf."""
    unchecked: str
    """Why nothing was measured."""


class Latency(TypedDict):
    """An engine's speed at the opt of one profile."""

    sizes: dict[str, int]
    median_ms: float
    p99_ms: float
    per_second: float
    runs: int
    memory: int


class TorchInput(TypedDict):
    """An input of a PyTorch model. Only an exported program may leave out its type or shape."""

    name: str
    dtype: str | None
    shape: NotRequired[list[Dim]]


class TorchModel(TypedDict):
    """How to load and call a PyTorch model. Each module of pytorch/sources/ extends it with keys of its own."""

    loader: NotRequired[str]
    """The module of pytorch/sources/ that loads it. Left out for `factory`, `program` and `huggingface`."""
    wrap: str | None
    call: settings.CallSettings
    inputs: list[TorchInput]
    outputs: list[str]
    detections: NotRequired[int]
    """`detect.max`, if the model may be one of torchvision's detectors."""


class NoParams(TypedDict):
    pass


class NoFacts(TypedDict):
    pass


# Each kind of step, in the order of the pipeline.


class FetchParams(TypedDict, total=False):
    """`repo` and `revision` for the hub, or the other three for a file."""

    repo: str
    revision: str
    library: Literal["timm"]
    """Set if `repo` is a name in that library's own list, which says where on the hub the weights are."""
    url: str
    """Without its password."""
    sha256: str | None
    name: str
    """What to call the downloaded file."""


class FetchFacts(TypedDict, total=False):
    commit: str
    repo: str
    """Only where `library` found it."""
    sha256: str


class DataParams(TypedDict):
    sets: dict[str, settings.DataSettings]
    """By the spec's key: `samples` or `calibration`."""
    inputs: list[TensorInfo]
    """Empty if only the graph can say what the model takes."""


class ExportParams(TypedDict):
    torch: TorchModel
    export: settings.ExportSettings
    examples: dict[str, int]
    """The size of each dimension to trace at."""
    feeds: dict[str, Feed]


class ExportMethod(TypedDict):
    """How a model was exported."""

    exporter: settings.Exporter
    adjustments: list[str]
    """What was changed in how the model computes, such as "dense experts"."""


class ExportFacts(TypedDict):
    method: NotRequired[ExportMethod]
    """Left out if the first exporter took the model as it was loaded."""
    bounds: dict[str, list[int]]
    """The least and greatest size of each dimension that the model's code limits."""
    shapes: dict[str, list[Dim]]


class PrepareParams(TypedDict):
    inputs: dict[str, settings.InputSettings]
    fixed: dict[str, int]
    """The dimensions that every profile fixes to one number."""
    graph: settings.GraphSettings
    path: NotRequired[str]
    """The user's ONNX file. Without it, the graph is the input `source`."""
    outputs: NotRequired[list[str]]
    detect: NotRequired[DetectSettings]


class PrepareFacts(GraphFacts):
    rewrites: list[AppliedRewrite]
    weights: NotRequired[int]
    """How many numbers its constants hold."""
    adaptable: bool
    """Whether `adapt` has a rewrite for any of its nodes. Lock files keep it for older releases, which rely on it."""
    quantised: NotRequired[bool]
    """Whether it has Q/DQ nodes of its own."""


class ReferenceParams(TypedDict):
    """The model to run is `torch`, or the ONNX file at `path`, or else `file` of the input `source`."""

    sizes: list[dict[str, int]]
    samples: settings.DataSettings | None
    with_samples: bool
    """Whether the samples are cases as they are, beside being resized to `sizes`."""
    every_sample: NotRequired[bool]
    """Whether all rows are wanted, for `accuracy`, rather than some that are spread over the set."""
    feeds: dict[str, Feed]
    signature: GraphSignature
    torch: NotRequired[TorchModel]
    path: NotRequired[str]
    file: NotRequired[str]
    detect: NotRequired[DetectSettings]


class SampleCounts(TypedDict):
    """Rows of the user's samples."""

    checked: int
    total: int


class ReferenceFacts(TypedDict, total=False):
    """It has either `unchecked`, or the first three keys at least."""

    inputs: Literal["real", "random"]
    against: Literal["source", "baseline", "prepared"]
    cases: int
    samples: SampleCounts
    separate_rows: bool
    """Whether the model treats each row of a batch alone, so that a sample may be run as batches of any size."""
    noise: list[str]
    """The graph's random operators, if it has any. The cases hold the outputs for the numbers of graphs/noise.py."""
    unchecked: str


class CalibrateParams(TypedDict):
    data: settings.DataSettings
    method: settings.CalibrationMethod | None


class CalibrateFacts(TypedDict):
    tensors: int
    smoothed: int


class ConvertParams(TypedDict):
    precision: str
    convert: settings.ConvertSettings
    fp16_layers: NotRequired[bool]
    """Whether to type layers with quantised inputs fp16. Left out for the form that TensorRT-RTX needs."""


class MendParams(ConvertParams):
    compare: str | None
    tolerance: dict[str, float]
    """The limit for each output, and under "*" for any other."""
    accuracy: NotRequired[MetricBounds]
    unjudged: NotRequired[list[str]]
    """The outputs that `tolerance` does not apply to."""
    part_tolerance: NotRequired[dict[str, float]]
    """For some outputs, a tighter limit on the error of a hidden part than the usual one."""


class MendFacts(GraphFacts, total=False):
    failed: str
    """Why no choice of nodes passes. The step then writes no graph."""
    gave_up_parts: bool
    """Whether the graph meets its other bounds only, as no choice of nodes saves a hidden part."""


class CompareParams(TypedDict):
    compare: str | None
    metrics: NotRequired[MetricNames]


class CheckParams(CompareParams, total=False):
    on_calibration_data: bool
    """Whether the graph was calibrated on samples that it is checked on."""


class WidenParams(TypedDict):
    """The graph says all that there is to know."""


class RefusedNodes(TypedDict):
    nodes: list[str]
    operators: list[str]


class AdaptParams(TypedDict):
    refused: RefusedNodes
    without_widening: NotRequired[Literal[True]]
    """fp32 has been tried for these nodes, in vain."""
    after_miss: NotRequired[Literal[True]]
    """Nothing was refused, but the engine was wrong on a GPU. So every rewrite that keeps the results is made."""
    without_tf32: NotRequired[Literal[True]]
    """The spec turns TF32 off and the builder can't, so every fp32 product is split. Nothing need have been refused."""


class AdaptFacts(GraphFacts):
    rewrites: list[AppliedRewrite]


class TensorRtParams(TypedDict):
    """What every step that builds or runs an engine is given."""

    builder: str
    profiles: list[Profile]
    inputs: list[TensorInfo]
    feeds: dict[str, Feed]


class EngineParams(TensorRtParams):
    capabilities: list[int] | Literal["local"]
    """The GPUs that RTX builds for; none makes a portable engine."""
    options: settings.BuilderOptions
    detailed: NotRequired[bool]
    """Whether the engine is to describe its layers, for `bench --layers`."""


class ParserRefusal(RefusedNodes):
    message: str


class EngineFacts(TypedDict, total=False):
    """It has either the engine's `inputs` and `outputs`, or `refused` and no engine."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    refused: ParserRefusal


class ParseFacts(TypedDict, total=False):
    refused: ParserRefusal


class RunParams(TensorRtParams):
    """What every step that runs an engine is given."""

    plugins: list[str]
    foreign: bool
    """Whether this GPU is not one that the target names, so that the engine may not load on it."""


class VerifyParams(RunParams):
    keep_outputs: bool
    """Whether to leave the outputs as files for the compare step, rather than measure them."""
    metrics: NotRequired[MetricNames]
    separate_rows: NotRequired[bool]
    """As the reference step found."""
    untimed: NotRequired[bool]
    """Whether to leave the timing to a later step, as most of `best`'s variants are only raced."""


class SpeedupFindings(TypedDict, total=False):
    """What `verify` found of the faster ways to run an engine. A key is left out where nothing could be compared."""

    cuda_graphs: Literal["right", "wrong", "not captured"]
    specialised: Literal["right", "less accurate", "wrong"]
    """RTX's kernels for one exact shape."""
    specialised_errors: dict[str, float]


class VerifyFacts(Measured, total=False):
    speedups: SpeedupFindings
    latency: dict[str, Latency]
    """By profile."""
    skipped: str
    """Why the engine was not run."""


class FuseFacts(TypedDict):
    fused: int
    """How many attentions became ONNX's operator. If none did, the step writes no graph."""


class Contestant(RunParams):
    """One engine of a race."""

    found: SpeedupFindings


class RaceParams(TypedDict):
    leader: Contestant
    challenger: Contestant
    sizes: list[dict[str, int]]


class Turns(TypedDict):
    """The median latency of each of two engines, in each turn at one size."""

    leader_ms: list[float]
    challenger_ms: list[float]


class RaceFacts(TypedDict):
    turns: list[Turns]
    """For each of the `sizes`."""


class PackageParams(TypedDict):
    name: str
    config: dict[str, object]
    builder: str
    inputs: list[TensorInfo]
    """The graph's, as are the outputs. Their dimensions have names."""
    outputs: list[OutputInfo]
    tensors: EngineSignature
    shape_tensors: list[str]
    profiles: list[Profile]


# The kinds that commands other than `make` use.


class BenchParams(RunParams):
    seconds: float
    specialise: bool
    found: NotRequired[SpeedupFindings]


class BenchFacts(TypedDict, total=False):
    latency: dict[str, Latency]
    skipped: str


class LayersParams(RunParams):
    specialise: bool


class LayerTime(TypedDict):
    """One of an engine's own layers, each of which may stand for many nodes of the graph."""

    name: str
    """TensorRT's."""
    nodes: list[str]
    role: Literal["compute", "attention", "reformat"]
    """`attention` is one that was fused. A `reformat` only changes the type or the layout of a tensor."""
    precision: str
    ms: float


class LayersFacts(TypedDict, total=False):
    layers: dict[str, list[LayerTime]]
    """By profile, in the order in which they run."""
    skipped: str


class DiagnoseParams(EngineParams):
    randomise: bool


class DiagnoseFacts(TypedDict, total=False):
    """If the graph builds, it has only `failed`."""

    failed: bool
    reproduced: bool
    """Whether the small graph fails as the whole one does."""
    failure: str
    explanation: str
    nodes: list[str]
    of: int
    """How many nodes the whole graph has."""
    builds: int
    command: str


class AbsorbParams(TypedDict):
    file: str
    variant: str | None
    """The level of hardware compatibility that the timing cache is for."""


class TimingIdentity(TypedDict):
    """Whose timing data is whose. These are the facts of absorb."""

    gpu: str
    builder: str
    version: str
    cuda: str


class WantedRepository(TypedDict):
    """A name or a folder that `init` was given."""

    repo: str
    revision: str
    subfolder: str


class FoundRepository(TypedDict):
    """What a repository holds, going by the names of its files."""

    library: Literal["transformers", "timm", "diffusers", "onnx"]
    files: settings.HubFiles
    """For an adapter, these are its base's."""
    revision: str
    """The branch, tag or commit of `files`, as a spec should have it."""
    has_weights: bool
    has_processor: bool
    has_stages: NotRequired[bool]
    """Whether sentence-transformers saved it."""
    is_offline: NotRequired[bool]
    """Whether the hub could not be asked, so that only the files that were downloaded earlier were seen."""
    adapter: NotRequired[settings.HubFiles]
    adapter_has_processor: NotRequired[bool]
    onnx: NotRequired[str]
    """The URL or the path of the ONNX file."""


class DescribeParams(TypedDict, total=False):
    """`find` asks what a repository holds. The others ask what a model takes.

    An ONNX file is at `path`, or else is the input `source`.
    """

    find: WantedRepository
    found: FoundRepository
    args: dict[str, object]
    """For the library that loads `found`, as is `weights`."""
    weights: str
    torch: TorchModel
    path: str


class GuessedInput(TensorInfo, total=False):
    range: list[float]


class GuessedModel(TypedDict):
    """One model of a spec."""

    inputs: list[GuessedInput]
    outputs: list[str]
    ranges: NotRequired[dict[str, list[int]]]
    """The min, opt and max that suit some of the dimensions."""
    source: NotRequired[dict[str, object]]
    """More keys for the section of its source, such as `class`."""
    part: NotRequired[str]
    """What ends its name, where a repository gives several."""
    call: NotRequired[settings.CallSettings]
    image: NotRequired[settings.ImageSettings]
    """How a picture becomes its input."""
    notes: NotRequired[list[str]]
    """What the user should know or do."""
    failed: NotRequired[bool]
    """Whether the model ran on none of the guessed inputs."""


class DescribeFacts(TypedDict, total=False):
    """It has `found` after `find`, and else `models`."""

    found: FoundRepository
    models: list[GuessedModel]
