"""The keys that say how a graph is edited, converted and built, such as `graph`, `convert` and `options`.

Each section has a TypedDict with the same keys in common/settings.py, by which the plan and the workers read it.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from enginebuild.common.settings import DEFAULT_TUNE_MINUTES, CalibrationMethod, Placement
from enginebuild.spec.values import (
    AnyJson,
    DType,
    Latency,
    Many,
    Reference,
    Section,
    Size,
    SpecPath,
    TablePrecisionName,
)


class GraphEdits(Section):
    """Changes to the ONNX graph."""

    freeze: dict[str, AnyJson] = {}
    """Inputs to replace by constants: `{ratio: [2.0]}`."""
    cut: Many[str] = []
    """Tensors that become the graph's outputs. Whatever they don't need is dropped."""
    allow: Many[str] = []
    """Rewrites that cost accuracy or speed, or guess intent. An error names the one that would help."""
    surgery: Many[Reference] = []
    """Your own functions, each given the onnx-graphsurgeon Graph."""


class Convert(Section):
    """Precision settings."""

    keep_fp32: Many[str] = []
    """Operator types, and globs of node names, to leave in fp32."""
    method: CalibrationMethod | None = None
    """How calibration turns the values that it saw into a range."""
    io: dict[str, DType] = {}
    """Types for float inputs and outputs, by glob: `{"past.*": float16}`."""
    placement: Placement = "nvidia"
    """Where int8 and fp8 get Q/DQ nodes: as in NVIDIA's Model Optimizer, or on all `layers` and nowhere else."""


def _flags(names: list[str]) -> list[str]:
    """Sorted, and with `trt.BuilderFlag.refit` as `REFIT`, so that neither order nor spelling changes a key."""
    return sorted({name.rpartition(".")[2].strip().upper() for name in names})


class Options(Section):
    """Builder options. Those left out keep the builder's own defaults."""

    workspace: Size | None = None
    """The most scratch memory that a layer may use: `8GiB`."""
    level: Annotated[int, Field(ge=0, le=5)] | None = None
    """The optimisation level, from 0 (builds fastest) to 5 (tries most kernels). TensorRT's default is 3."""
    tf32: bool | None = None
    """Whether fp32 products may round their factors to 10 bits of mantissa. TensorRT's default is true."""
    sparsity: bool | None = None
    """Use sparse kernels for weights that have a 2:4 pattern."""
    hardware_compatibility: Literal["ampere_plus", "same_compute_capability"] | None = None
    """Let a `tensorrt` engine run on other GPUs than the one that built it."""
    version_compatible: bool | None = None
    """Let later TensorRT versions load the engine."""
    refit: bool | None = None
    """Let the engine's weights be replaced after the build."""
    weight_streaming: bool | None = None
    """Let weights stay in host memory, for models larger than the GPU's."""
    plugins: Many[SpecPath] = []
    """Plugin libraries to load."""
    flags: Annotated[Many[str], AfterValidator(_flags)] = []
    """Any other members of TensorRT's BuilderFlag, by name: `[STRICT_NANS]`."""
    timing_cache: SpecPath | None = None
    """A timing cache to build from, for repeatable tactics. It is part of the engine's key."""
    fail_on_timing_miss: bool | None = None
    """Fail, rather than time a layer that `timing_cache` lacks."""


class Tune(Section):
    """Limits on the search for `best`."""

    precisions: Many[TablePrecisionName] = []
    """The precisions to try. The default is those that the target's GPUs and the model's data allow."""
    minutes: Annotated[float, Field(ge=0)] = DEFAULT_TUNE_MINUTES
    """After this long, no further variant is built. The last winner and the plainest variant always are."""


class Budget(Section):
    """What an engine may cost. One that costs more is not published."""

    latency: Annotated[Latency, Field(gt=0)] | None = None
    """The median at the opt of each profile: `2ms`."""
    size: Annotated[Size, Field(gt=0)] | None = None
    """Of the engine's file: `200MiB`."""
    memory: Annotated[Size, Field(gt=0)] | None = None
    """On the GPU, for the weights and the activations: `1GiB`."""
