"""The `postprocess_detections` of RetinaNet, FCOS and SSD, up to NMS."""

from typing import Any

import torch

from enginebuild.pytorch.detectors import boxes
from enginebuild.pytorch.detectors.boxes import Boxes, Size


def by_level(model: Any, features: list[torch.Tensor], anchors: torch.Tensor, size: Size) -> Boxes:
    """RetinaNet and FCOS: the best pairs of an anchor and a class on each level of the pyramid."""
    head = model.head(features)
    cells = [level.shape[2] * level.shape[3] for level in features]
    lengths = [count * len(anchors) // sum(cells) for count in cells]
    scores = head["cls_logits"].sigmoid()
    if "bbox_ctrness" in head:
        scores = torch.sqrt(scores * head["bbox_ctrness"].sigmoid())
    levels = zip(
        scores.split(lengths, 1), head["bbox_regression"].split(lengths, 1), anchors.split(lengths), strict=True
    )

    found = []
    for level_scores, deltas, level_anchors in levels:
        best, rows, labels = _best_pairs(level_scores, model.topk_candidates)
        corners = boxes.decode(model.box_coder, boxes.take(deltas, rows), level_anchors[rows], size)
        found.append(Boxes(corners, best, labels))
    return boxes.joined(found)


def _best_pairs(scores: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The highest of [batch, anchors, classes], with the anchor and the class of each.

    They all belong to the anchors with the highest maximum. Two small TopKs are much faster than one over millions.
    """
    _, anchors, classes = scores.shape
    _, rows = scores.amax(dim=2).topk(min(most, anchors))
    best, places = boxes.take(scores, rows).flatten(1).topk(min(most, anchors * classes))
    chosen_rows = torch.div(places, classes, rounding_mode="floor")
    return best, rows.gather(1, chosen_rows), places - chosen_rows * classes


def by_class(model: Any, features: list[torch.Tensor], anchors: torch.Tensor, size: Size) -> Boxes:
    """SSD: the best anchors for each class but the background."""
    head = model.head(features)
    deltas = head["bbox_regression"]
    corners = boxes.decode(model.box_coder, deltas, anchors.expand_as(deltas), size)
    scores = head["cls_logits"].softmax(dim=2)[..., 1:].transpose(1, 2)
    best, rows = scores.topk(min(model.topk_candidates, len(anchors)))
    labels = torch.arange(1, scores.shape[1] + 1, device=rows.device)[:, None].expand_as(rows)
    return Boxes(boxes.take(corners, rows.flatten(1)), best.flatten(1), labels.flatten(1))
