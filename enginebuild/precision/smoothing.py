"""Move an activation's outlier channels into the weights that read it (SmoothQuant, Xiao et al. 2022).

An activation has one int8 scale, so a transformer's few huge channels leave the others a handful of steps.
How far to move them is chosen for each tensor, by the rounding noise that would reach its layers' outputs.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginebuild.precision.layers import Layer

MIN_ROWS = 200
"""With fewer values of each channel, later ones pass its peak so often that clipping costs more than is won."""

_STRENGTHS = (0.5, 0.65, 0.8, 0.95)
_WORTHWHILE = 0.7
"""Smoothing costs a multiplication, so it must cut the noise's power to this share."""
_LIMIT = 256.0
"""No channel moves further, so that one that was idle in calibration can't overflow fp16 later."""


def factors(readers: list[Layer], peaks: NDArray[Any], power: NDArray[Any]) -> NDArray[Any] | None:
    """What to divide each channel by, given its peak and its mean square; None if that gains little."""
    if not peaks.any():
        return None
    peaks = np.maximum(peaks, np.median(peaks))  # a quiet channel may be so only in this data
    weights = [np.abs(layer.weight().T if layer.output_axis == 0 else layer.weight()) for layer in readers]
    reach = np.max([weight.max(axis=1) for weight in weights], axis=0)
    if not reach.any():
        return None
    energy = sum(np.square(weight).sum(axis=1, dtype=np.float64) for weight in weights)

    def noise(scale: NDArray[Any]) -> float:
        steps = sum(np.square((w * scale[:, None]).max(axis=0)).sum(dtype=np.float64) for w in weights)
        return float((peaks / scale).max() ** 2 * (scale**2 * energy).sum() + (power / scale**2).sum() * steps)

    best = min((_candidate(peaks, reach, strength) for strength in _STRENGTHS), key=noise)
    return best if noise(best) < _WORTHWHILE * noise(np.ones_like(best)) else None


def _candidate(peaks: NDArray[Any], reach: NDArray[Any], strength: float) -> NDArray[Any]:
    """Factors around 1, whose reciprocals, which the graph stores, are exact in fp16."""
    peaks, reach = (np.maximum(part / part.max(), 1 / _LIMIT) for part in (peaks, reach))
    scale = peaks**strength / reach ** (1 - strength)
    inverse = np.clip(np.median(scale) / scale, 1 / _LIMIT, _LIMIT).astype(np.float16)
    return np.asarray(1 / inverse.astype(np.float32))
