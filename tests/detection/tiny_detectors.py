"""torchvision's six detectors on a tiny backbone. Tests copy this file into a project, as the user's own."""

import numpy as np
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.ops import MultiScaleRoIAlign

WIDTH = 32
CLASSES = 13
RESIZED = {"min_size": 90, "max_size": 200}


class Backbone(nn.Module):
    """Levels with strides of 4, 8 and 16."""

    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 3, 2, 1)
        self.stages = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        levels = {}
        for index, stage in enumerate(self.stages):
            x = levels[str(index)] = stage(x.relu())
        return levels


def _anchors(ratios=(0.5, 1, 2)):
    return anchor_utils.AnchorGenerator(((12,), (24,), (48,)), (ratios,) * 3)


def _pooler(size, levels="012", sampling_ratio=2):
    return MultiScaleRoIAlign(list(levels), size, sampling_ratio, canonical_scale=48)


def _two_stage(**more):
    return {
        "rpn_anchor_generator": _anchors(),
        "rpn_pre_nms_top_n_test": 200,
        "rpn_post_nms_top_n_test": 100,
        "box_roi_pool": _pooler(3),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 9, 64),
        "box_predictor": faster_rcnn.FastRCNNPredictor(64, CLASSES),
        **RESIZED,
        **more,
    }


def faster():
    """It has fewer proposals than its limit, fewer detections than `max`, and samples by the size of a box."""
    settings = {"rpn_score_thresh": 0.9, "box_detections_per_img": 20, "box_roi_pool": _pooler(3, sampling_ratio=0)}
    return detection.FasterRCNN(Backbone(), **_two_stage(**settings))


def mask():
    head = mask_rcnn.MaskRCNNHeads(WIDTH, [16], 1)
    predictor = mask_rcnn.MaskRCNNPredictor(16, 16, CLASSES)
    settings = _two_stage(mask_roi_pool=_pooler(7), mask_head=head, mask_predictor=predictor, box_score_thresh=0.3)
    return detection.MaskRCNN(Backbone(), **settings)


def keypoint():
    head = keypoint_rcnn.KeypointRCNNHeads(WIDTH, [16])
    predictor = keypoint_rcnn.KeypointRCNNPredictor(16, 5)
    settings = _two_stage(keypoint_roi_pool=_pooler(5, levels="1"), keypoint_head=head, keypoint_predictor=predictor)
    return detection.KeypointRCNN(Backbone(), **settings)


def retina():
    return detection.RetinaNet(Backbone(), CLASSES, anchor_generator=_anchors(), topk_candidates=150, **RESIZED)


def fcos():
    return detection.FCOS(Backbone(), CLASSES, anchor_generator=_anchors((1,)), topk_candidates=150, **RESIZED)


def ssd():
    backbone = Backbone()
    backbone.out_channels = [WIDTH] * 3
    return detection.ssd.SSD(
        backbone, anchor_utils.DefaultBoxGenerator([[2]] * 3), (64, 80), CLASSES, topk_candidates=40
    )


def save(names, height, width):
    """Write a checkpoint for each of these factories, and pictures."""
    from seeded_detectors import pictures, seeded

    images = pictures(4, height, width)
    np.savez("pictures.npz", images=images)
    for name in names:
        torch.save(seeded(globals()[name], images[0]).state_dict(), f"{name}.pt")
