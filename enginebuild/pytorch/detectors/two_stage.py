"""The region proposal network and the heads of Faster, Mask and Keypoint R-CNN."""

from typing import Any

import torch

from enginebuild.pytorch.detectors import boxes
from enginebuild.pytorch.detectors.boxes import NO_SCORE, Boxes, Size
from enginebuild.pytorch.detectors.pooling import Pyramid

_SMALLEST_BOX = 1e-2
"""As in torchvision's RoIHeads."""


def propose(rpn: Any, features: list[torch.Tensor], anchors: torch.Tensor, size: Size) -> Boxes:
    """The proposals. Their labels are levels of the pyramid, since NMS treats each level alone."""
    found = []
    start = 0
    for level, (objectness, deltas) in enumerate(zip(*rpn.head(features), strict=True)):
        logits = objectness.permute(0, 2, 3, 1).flatten(1)
        length = logits.shape[1]
        best, rows = logits.topk(min(rpn.pre_nms_top_n(), length))
        chosen_deltas = boxes.take(deltas.permute(0, 2, 3, 1).reshape(-1, length, 4), rows)
        corners = boxes.decode(rpn.box_coder, chosen_deltas, anchors[start : start + length][rows], size)
        start += length
        scores = best.sigmoid()
        is_candidate = boxes.is_large_enough(corners, rpn.min_size) & (scores >= rpn.score_thresh)
        found.append(Boxes(corners, torch.where(is_candidate, scores, NO_SCORE), torch.full_like(rows, level)))
    candidates = boxes.joined(found)
    most = min(rpn.post_nms_top_n(), candidates.scores.shape[1])
    return boxes.nms(candidates, rpn.nms_thresh, NO_SCORE, most)


def classify(heads: Any, pyramid: Pyramid, proposals: Boxes, size: Size) -> Boxes:
    """A box for each proposal and each class but the background."""
    count = proposals.scores.shape[1]
    logits, deltas = heads.box_predictor(heads.box_head(pyramid.pool(heads.box_roi_pool, proposals.corners)))
    classes = logits.shape[1] - 1
    scores = logits.softmax(dim=1)[:, 1:].reshape(-1, count, classes)
    scores = torch.where((proposals.scores > NO_SCORE)[..., None], scores, NO_SCORE)
    labels = torch.arange(1, classes + 1, device=scores.device).expand_as(scores).flatten(1)
    anchors = proposals.corners[:, :, None].expand(-1, -1, classes, -1).flatten(1, 2)
    corners = boxes.decode(heads.box_coder, deltas[:, 4:].reshape(-1, count * classes, 4), anchors, size)
    is_candidate = boxes.is_large_enough(corners, _SMALLEST_BOX)
    return Boxes(corners, torch.where(is_candidate, scores.flatten(1), NO_SCORE), labels)


def masks(heads: Any, pyramid: Pyramid, detections: Boxes) -> torch.Tensor:
    """[batch, boxes, height, width]: over each box, the probability that a point belongs to its object."""
    logits = heads.mask_predictor(heads.mask_head(pyramid.pool(heads.mask_roi_pool, detections.corners)))
    own_class = boxes.take(logits.flatten(2), detections.labels.reshape(-1, 1))
    return own_class.sigmoid().reshape(-1, detections.labels.shape[1], *logits.shape[2:])


def heatmaps(heads: Any, pyramid: Pyramid, detections: Boxes) -> torch.Tensor:
    """[batch x boxes, keypoints, height, width]"""
    return heads.keypoint_predictor(heads.keypoint_head(pyramid.pool(heads.keypoint_roi_pool, detections.corners)))
