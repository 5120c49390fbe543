"""The one table of precisions. Code asks it what a precision is like, and does not compare names."""

from typing import Literal, NamedTuple

FloatType = Literal["fp32", "fp16", "bf16"]


class Precision(NamedTuple):
    """A row of the table of precisions."""

    name: str
    tolerance: float
    """The relative L2 error that is allowed by default."""
    float_type: FloatType
    """The type of a graph's floats. In a quantised graph, that is everything between the quantised layers."""
    quantises_weights: bool = False
    quantises_activations: bool = False
    """If so, it needs calibration data."""
    oldest_sm: int = 0
    """The lowest compute capability that has it."""
    opset: int = 0
    """The lowest ONNX opset that has its types and operators."""
    spellings: tuple[str, ...] = ()
    """Other names that a spec or a goal may use."""
    rtx_float_type: FloatType | None = None
    """Set where TensorRT-RTX needs a form of its own, as quantised layers overflow `float_type` there.

    It is the type between the layers in that form.
    """
    portable: bool = True
    """Whether an engine for any RTX GPU may have it."""


# Q/DQ has a scale for each channel from opset 13, and blocks from 21. bf16, which fp8 may use, needs 22, fp4 23.
_TABLE = (
    Precision("fp32", 0.005, "fp32", spellings=("float32", "f32", "float")),
    Precision("fp16", 0.02, "fp16", spellings=("float16", "f16", "half")),
    Precision("bf16", 0.05, "bf16", oldest_sm=80, opset=22, spellings=("bfloat16",)),
    Precision(
        "int8", 0.15, "fp16", quantises_weights=True, quantises_activations=True, opset=13, rtx_float_type="fp16"
    ),
    Precision(
        "fp8",
        0.15,
        "fp16",
        quantises_weights=True,
        quantises_activations=True,
        oldest_sm=89,
        opset=22,
        spellings=("float8", "e4m3"),
        rtx_float_type="bf16",
    ),
    Precision("int4", 0.3, "fp16", quantises_weights=True, opset=21),
    Precision(
        "nvfp4",
        0.3,
        "bf16",
        quantises_weights=True,
        quantises_activations=True,
        oldest_sm=100,
        opset=23,
        spellings=("fp4",),
        portable=False,
    ),
)

PRECISIONS = {precision.name: precision for precision in _TABLE}

UNCONVERTED = "fp32"
"""The precision that leaves a graph as it is."""


BEST = "best"
"""In place of a precision: whichever engine is the fastest that is accurate enough. It has no row in the table."""

BEST_IS_HELD_AS = "fp16"
"""The precision whose bounds `best` has by default."""

NAMES = (*PRECISIONS, BEST)
"""All that a spec may have under `precisions`."""


def named(text: str) -> str | None:
    """The precision that `text` is a usual spelling of, such as `FP16`, `half` or `torch.float16`."""
    word = text.strip().lower().removeprefix("torch.").removeprefix("np.")
    if word == BEST:
        return BEST
    return next((each.name for each in _TABLE if word == each.name or word in each.spellings), None)


def unsupported(name: str, sm: int) -> str | None:
    """Why a GPU of this compute capability can't compute in a precision. None if it can."""
    oldest = PRECISIONS[name].oldest_sm
    return f"{name} needs sm{oldest} or later, and the target's GPU is sm{sm}" if sm < oldest else None


def unportable(name: str) -> str | None:
    """Why an engine for any RTX GPU can't have a precision. None if it can."""
    precision = PRECISIONS[name]
    if precision.portable:
        return None
    return f"{name} needs sm{precision.oldest_sm} or later, so the target must name its GPU, as in `gpu: sm120`"
