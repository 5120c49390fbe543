"""A model's `convert` key."""

from typing import Literal

from enginebuild.spec.values import DType, Many, Section


class Convert(Section):
    """Precision settings."""

    keep_fp32: Many[str] = []
    """Operator types, and globs of node names, to leave in fp32."""
    method: Literal["minmax", "percentile", "entropy"] | None = None
    """How calibration turns the values that it saw into a range."""
    io: dict[str, DType] = {}
    """Types for float inputs and outputs, by glob: `{"past.*": float16}`."""
