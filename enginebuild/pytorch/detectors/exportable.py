"""A torchvision detector in which no size depends on the data."""

from typing import Any

import torch
from torch.nn import functional
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign

from enginebuild.common.detection import COUNT
from enginebuild.pytorch.detectors import boxes, keypoints, one_stage, two_stage
from enginebuild.pytorch.detectors.boxes import NO_SCORE, Boxes
from enginebuild.pytorch.detectors.pooling import Pyramid


class Exportable(torch.nn.Module):  # type: ignore[misc]
    """It has the outputs of reference.Padded. NMS and RoiAlign are placeholders, so it can be exported but not run."""

    def __init__(self, model: Any, picture_shape: list[int], most: int) -> None:
        """One blank picture goes through torchvision's own code, for all that depends only on the picture's size."""
        super().__init__()
        self.model = model
        self.training = False
        self._most = most
        self._given_size = (picture_shape[1], picture_shape[2])
        blank = torch.zeros(picture_shape, device=next(model.parameters()).device)
        pictures, _ = model.transform([blank])
        self._size = tuple(pictures.image_sizes[0])
        """After the model has resized the picture, and before it has padded it."""
        self._padded_size = tuple(pictures.tensors.shape[2:])

        features = self._features(pictures.tensors)
        owner = model.rpn if isinstance(model, GeneralizedRCNN) else model
        self.register_buffer("anchors", owner.anchor_generator(pictures, list(features.values()))[0])
        for module in model.modules():
            if isinstance(module, MultiScaleRoIAlign):
                module(features, [boxes.constant(blank, [[0, 0, 1, 1]])], pictures.image_sizes)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        model = self.model
        features = self._features(self._transformed(images))
        levels = list(features.values())
        if isinstance(model, GeneralizedRCNN):
            pyramid = Pyramid(features, self._size)
            proposals = two_stage.propose(model.rpn, levels, self.anchors, self._size)
            candidates = two_stage.classify(model.roi_heads, pyramid, proposals, self._size)
            detections = self._nms(candidates, model.roi_heads)
            return self._outputs(detections, self._masks_and_keypoints(pyramid, detections))
        find_candidates = one_stage.by_class if isinstance(model, SSD) else one_stage.by_level
        return self._outputs(self._nms(find_candidates(model, levels, self.anchors, self._size), model), {})

    def _transformed(self, images: torch.Tensor) -> torch.Tensor:
        """As GeneralizedRCNNTransform: normalised, resized and padded."""
        transform = self.model.transform
        mean = boxes.constant(images, transform.image_mean)[:, None, None]
        std = boxes.constant(images, transform.image_std)[:, None, None]
        images = (images - mean) / std
        if self._size != self._given_size:
            images = functional.interpolate(images, self._size, mode="bilinear", align_corners=False)
        below, right = (padded - length for padded, length in zip(self._padded_size, self._size, strict=True))
        return functional.pad(images, (0, right, 0, below)) if below or right else images

    def _features(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.model.backbone(images)
        return {"0": features} if isinstance(features, torch.Tensor) else dict(features)

    def _nms(self, candidates: Boxes, settings: Any) -> Boxes:
        most = min(self._most, settings.detections_per_img)
        return boxes.nms(candidates, settings.nms_thresh, max(settings.score_thresh, NO_SCORE), most)

    def _masks_and_keypoints(self, pyramid: Pyramid, detections: Boxes) -> dict[str, torch.Tensor]:
        heads = self.model.roi_heads
        found = {}
        if heads.has_mask():
            found["masks"] = two_stage.masks(heads, pyramid, detections)
        if heads.has_keypoint():
            heatmaps = two_stage.heatmaps(heads, pyramid, detections)
            points, scores = keypoints.locate(heatmaps, detections.corners.reshape(-1, 4), self._size)
            points = functional.pad(points * boxes.constant(points, self._ratios()), (0, 1), value=1.0)
            shape = (-1, detections.scores.shape[1], heatmaps.shape[1])
            found["keypoints"] = points.reshape(*shape, 3)
            found["keypoints_scores"] = scores.reshape(shape)
        return found

    def _outputs(self, detections: Boxes, others: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """In the coordinates of the given picture, with `most` rows, and zeros in those that are no detection."""
        is_found = detections.scores > NO_SCORE
        corners = detections.corners * boxes.constant(detections.corners, 2 * self._ratios())
        outputs = {COUNT: is_found.sum(dim=1).int()}
        missing_rows = self._most - is_found.shape[1]
        for name, rows in {
            "boxes": corners,
            "scores": detections.scores,
            "labels": detections.labels,
            **others,
        }.items():
            inner_axes = rows.dim() - 2
            cleared = torch.where(is_found.reshape(*is_found.shape, *[1] * inner_axes), rows, 0)
            outputs[name] = (
                functional.pad(cleared, [0, 0] * inner_axes + [0, missing_rows]) if missing_rows else cleared
            )
        return outputs

    def _ratios(self) -> list[float]:
        """What x and y are multiplied by, to get from the resized picture to the given one."""
        return [self._given_size[1] / self._size[1], self._given_size[0] / self._size[0]]
