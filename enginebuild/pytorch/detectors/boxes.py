"""Choose among boxes with tensors of fixed size. A box that is filtered out stays in its place, with NO_SCORE."""

from typing import Any, NamedTuple

import torch

from enginebuild.common.detection import NMS_DOMAIN, NMS_OPERATOR

NO_SCORE = -1.0

Size = tuple[int, int]
"""A height and a width."""


class Boxes(NamedTuple):
    """The same number of boxes for each picture of a batch."""

    corners: torch.Tensor
    """[batch, boxes, 4]"""
    scores: torch.Tensor
    """[batch, boxes]"""
    labels: torch.Tensor
    """[batch, boxes]"""


def constant(beside: torch.Tensor, values: list[Any]) -> torch.Tensor:
    """Floats on the device of another tensor."""
    return torch.tensor(values, dtype=torch.float32, device=beside.device)


def joined(parts: list[Boxes]) -> Boxes:
    return Boxes(*(torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True)))


def take(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """From [batch, rows, width], each picture's own `indices`."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def decode(coder: Any, deltas: torch.Tensor, anchors: torch.Tensor, size: Size) -> torch.Tensor:
    """Corners from deltas and anchors, which are all [batch, boxes, 4], clipped to a picture of this size."""
    apply = getattr(coder, "decode_single", coder.decode)  # FCOS's coder has only the second
    corners = apply(deltas.reshape(-1, 4), anchors.reshape(-1, 4)).reshape(deltas.shape)
    height, width = size
    return torch.minimum(corners.clamp(min=0), constant(corners, [width, height, width, height]))


def is_large_enough(corners: torch.Tensor, least: float) -> torch.Tensor:
    sizes = corners[..., 2:] - corners[..., :2]
    return (sizes[..., 0] >= least) & (sizes[..., 1] >= least)


def nms(candidates: Boxes, iou: float, score: float, most: int) -> Boxes:
    """The first `most` that `batched_nms` keeps of the boxes with a score above `score`, and then empty boxes.

    Outside an export, the placeholder for NMS gives zeros.
    """
    indices = torch.onnx.ops.symbolic(
        f"{NMS_DOMAIN}::{NMS_OPERATOR}",
        list(candidates),
        {"iou": float(iou), "score": float(score), "most": most},
        dtype=torch.int64,
        shape=(candidates.scores.shape[0], most),
        version=1,
    ).to(candidates.scores.device)
    is_found = indices >= 0
    indices = indices.clamp(min=0)
    return Boxes(
        torch.where(is_found[..., None], take(candidates.corners, indices), 0.0),
        torch.where(is_found, candidates.scores.gather(1, indices), NO_SCORE),
        torch.where(is_found, candidates.labels.gather(1, indices), 0),
    )
