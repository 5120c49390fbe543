"""The JSON of the manifest, the lock file and an output folder's records. Import it for type checking only.

Users keep these files, so a key is never renamed or removed, and a new one is NotRequired.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from enginebuild.common.contracts import AppliedRewrite, ExportMethod, Latency, OutputInfo, SampleCounts, TensorInfo
    from enginebuild.common.settings import BuilderOptions, Placement
    from enginebuild.common.shapes import Profile

ArtifactKind = Literal["onnx", "engine", "triton"]


class StoredFigure(TypedDict):
    """A metric's value, with the bound that it was held to. One that is only reported has no bound."""

    value: float
    min: NotRequired[float]
    max: NotRequired[float]


class Figures(TypedDict, total=False):
    """What a check or a verification measured. Earlier releases wrote only `errors`."""

    errors: dict[str, float]
    samples: SampleCounts
    metrics: dict[str, dict[str, StoredFigure]]
    """By output and metric: those of `accuracy`, and the errors too, under the names in common/bounds.py."""
    caveats: list[str]


class Check(Figures):
    """How a graph did on the CPU. If it is unchecked, it has only a `reason`."""

    status: Literal["passed", "unchecked"]
    inputs: NotRequired[str]
    against: NotRequired[str]
    reason: NotRequired[str]


class Verification(Figures, total=False):
    """How an engine did on a GPU. If it was not run there, it has only a `reason`."""

    gpu: str
    latency: dict[str, Latency]
    cuda_graphs: str
    specialised: str
    """These two are as in contracts.SpeedupFindings. `load_engine` reads them."""
    reason: str


class GpuMiss(TypedDict):
    """An engine that missed on a GPU although its graph had passed on the CPU, so that it got another graph."""

    build: str
    """A digest of that graph, the builder and its settings."""
    gpu: str
    values: dict[str, dict[str, float]]
    """By output and metric, the figures that missed."""
    problem: NotRequired[str]
    """What was wrong, if that was no figure: NaN, or a shape."""
    rewritten: NotRequired[bool]
    """Whether mending did not help, so that the graph was written with other operators."""


class Chosen(TypedDict):
    """The variant that `best` came to. The keys after `name` are the fields of plan/tuning/variants.py."""

    name: str
    precision: str
    exact_profiles: bool
    attention_operator: bool
    placement: Placement | None
    level: int | None
    gpu: str
    """The one that it was timed on."""


Verdict = Literal["chosen", "slower", "tie", "inaccurate", "over budget", "failed", "out of time"]
"""What became of a variant. In a `tie`, a plainer one was as fast within the noise."""


class Tried(TypedDict):
    """One variant of the search for `best`. It lacks the figures that it did not get far enough for."""

    name: str
    precision: str
    verdict: Verdict
    reason: str
    error: NotRequired[float]
    """The largest of any output."""
    error_on: NotRequired[Literal["GPU", "CPU"]]
    latency_ms: NotRequired[dict[str, float]]
    """At the opt of each of the spec's profiles."""
    size: NotRequired[int]


class Choice(TypedDict):
    """The facts of the step that keeps what a search came to."""

    version: int
    chosen: Chosen
    tried: list[Tried]
    gpu_misses: list[GpuMiss]
    """Those that led to the chosen variant's engine."""


class GraphSummary(TypedDict):
    """What the manifest says of a graph, and repeats for its engines."""

    rewrites: list[AppliedRewrite]
    kept: list[str]
    share: float | None
    check: Check


class Details(GraphSummary):
    """What the manifest says of an artifact, beyond which file it is. Most NotRequired keys are an engine's."""

    inputs: list[TensorInfo]
    outputs: Sequence[OutputInfo | TensorInfo]
    fp16_layers: NotRequired[bool]
    """Only a graph has it: its quantised layers are typed fp16, so TensorRT-RTX is given a widened copy."""
    export: NotRequired[ExportMethod]
    """Only a graph has it, and only if the first way to export its model failed."""
    profiles: NotRequired[dict[str, Profile]]
    builder: NotRequired[str]
    builder_version: NotRequired[str]
    platform: NotRequired[str]
    gpu: NotRequired[str]
    options: NotRequired[BuilderOptions]
    onnx_sha256: NotRequired[str]
    verified: NotRequired[bool]
    verification: NotRequired[Verification]
    gpu_misses: NotRequired[list[GpuMiss]]
    """The engines that this one was built in place of, oldest first."""
    chosen: NotRequired[Chosen]
    tried: NotRequired[list[Tried]]
    """These two are for `best`."""


class ArtifactEntry(Details):
    """An artifact, as both the manifest and the lock file describe it."""

    path: str
    kind: ArtifactKind
    model: str
    precision: str
    target: str | None
    sha256: str
    size: int
    beside: dict[str, str]


class ManifestEntry(ArtifactEntry):
    """An artifact in the manifest."""

    spec: str
    """The spec that published it, from the output folder."""
    up_to_date: bool


class CheckedSizes(TypedDict):
    """What the profiles of all targets decide about a graph: the sizes that it was exported and checked at."""

    digest: str
    bounds: dict[str, list[int]]
    """The exporter's limits on dimensions, which those sizes depend on too."""


class LocalInputs(TypedDict):
    """What an artifact depends on that means nothing on another machine."""

    observed: dict[str, str]
    """Installed packages, the interpreter's path, files outside the repository and the like."""
    pins: dict[str, str]
    """What each fetch step gave, by its key."""


class Provenance(TypedDict):
    """All that an artifact was made from."""

    spec: dict[str, str]
    """A digest of each key of the spec that bears on it."""
    inputs: dict[str, str]
    """The value of each observation that means the same on any machine; and of each pin, as `pin:SOURCE`."""
    sets: NotRequired[dict[str, str]]
    """The value of each folder and glob: see file_sets.py. Release 91e2b92 listed every file under `inputs`."""
    tools: dict[str, str]
    sizes: NotRequired[CheckedSizes]
    """Release 91e2b92 did not write it."""
    local: NotRequired[LocalInputs]
    """Never in a lock file."""


class Record(Provenance):
    """An artifact with its provenance: all that the judge needs."""

    manifest: ArtifactEntry


class StoredResult(TypedDict):
    """A step's result in the lock file."""

    files: dict[str, str]
    facts: Any


class PinnedStep(StoredResult):
    """A result that the lock file puts in place of any other with its key."""

    key: str


class LockRecord(Record):
    """An artifact in the lock file."""

    replaces: NotRequired[str]
    """The ids of the records that were at its path before, newest first, with spaces between."""
    adaptable: NotRequired[bool]
    """For a graph, as is `reference`. `--from onnx` needs them."""
    reference: NotRequired[StoredResult | None]
    weights_size: NotRequired[int]
    """For a graph whose weights are in files beside it: their bytes. Releases up to 0744e52 did not write it."""
    step: NotRequired[PinnedStep]
    """For an engine."""
    choice: NotRequired[PinnedStep]
    """For an engine of `best`."""


class FolderRecord(Provenance):
    """How an output folder keeps a record. The rest of it is in the manifest."""

    files: dict[str, str]
    """The files that it is about, with their digests."""
