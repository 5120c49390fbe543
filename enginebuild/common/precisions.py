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


# Q/DQ has a scale for each channel from opset 13, and blocks from 21. bf16, which fp8 uses too, needs 22.
_TABLE = (
    Precision("fp32", 0.005, "fp32", spellings=("float32", "f32", "float")),
    Precision("fp16", 0.02, "fp16", spellings=("float16", "f16", "half")),
    Precision("bf16", 0.05, "bf16", oldest_sm=80, opset=22, spellings=("bfloat16",)),
    Precision("int8", 0.15, "fp16", quantises_weights=True, quantises_activations=True, opset=13),
    Precision(
        "fp8",
        0.15,
        "bf16",
        quantises_weights=True,
        quantises_activations=True,
        oldest_sm=89,
        opset=22,
        spellings=("float8", "e4m3"),
    ),
    Precision("int4", 0.3, "fp16", quantises_weights=True, opset=21),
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
