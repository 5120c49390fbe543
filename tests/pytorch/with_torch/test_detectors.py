"""The parts of an exportable detector against torchvision's own, box by box."""

import pytest
import torch

from enginebuild.pytorch.detectors import keypoints, pooling
from enginebuild.pytorch.detectors.reference import Padded

torchvision = pytest.importorskip("torchvision", reason="torchvision is not installed")


def boxes_within(height, width, count):
    """Of every size, and many of them clipped to a sliver at an edge."""
    torch.manual_seed(0)
    limits = torch.tensor([width, height])
    centres = (1.2 * torch.rand(count, 2) - 0.1) * limits
    halves = limits * 2 ** (-8 * torch.rand(count, 1)) * (0.5 + torch.rand(count, 2))
    return torch.cat([centres - halves, centres + halves], dim=1).clamp(min=0).minimum(limits.repeat(2))


@pytest.mark.parametrize(
    ("size", "sampling_ratio", "calls"),
    [((96, 128), 2, 1), ((90, 120), 2, 1), ((96, 128), 0, 3), ((107, 128), 2, 3)],
    ids=["maps that end with the picture", "larger maps", "samples by size", "smaller maps"],
)
def test_pooling(monkeypatch, size, sampling_ratio, calls):
    made = []

    def roi_align(pooler, features, corners, pictures):
        made.append(features)
        rois = torch.cat([pictures[:, None], corners], dim=1)
        return torchvision.ops.roi_align(features, rois, pooler.output_size, 1, pooler.sampling_ratio)

    monkeypatch.setattr(pooling, "_roi_align", roi_align)
    corners = boxes_within(*size, 1000).reshape(2, 500, 4)
    features = {str(stride): torch.randn(2, 3, 96 // stride, 128 // stride) for stride in (4, 8, 16, 32)}
    pooler = torchvision.ops.MultiScaleRoIAlign(["4", "8", "16"], (7, 5), sampling_ratio, canonical_scale=48)
    expected = pooler(features, list(corners), [size] * 2)
    torch.testing.assert_close(pooling.Pyramid(features, size).pool(pooler, corners), expected, rtol=0, atol=1e-4)
    assert len(made) == calls


def test_keypoints():
    corners = boxes_within(300, 500, 60)
    cells = torch.arange(28.0)
    x, y = 28 * torch.rand(2, 60, 4, 1, 1)
    heatmaps = torch.exp(-((cells - x) ** 2 + (cells[:, None] - y) ** 2) / 30)
    points, scores = keypoints.locate(heatmaps, corners, (300, 500))
    expected_points, expected_scores = torchvision.models.detection.roi_heads.heatmaps_to_keypoints(heatmaps, corners)
    torch.testing.assert_close(scores, expected_scores, rtol=0, atol=1e-5)
    torch.testing.assert_close(points, expected_points[..., :2], rtol=0, atol=1e-3)


def test_the_masks_of_the_reference_paste_to_torchvisions():
    from tests.detection import tiny_detectors

    torch.manual_seed(0)
    model = tiny_detectors.mask().eval().requires_grad_(False)
    model.roi_heads.score_thresh = 0
    picture = torch.rand(3, 72, 100)
    [expected] = model([picture])
    outputs = Padded(model, 10)(picture[None])
    paste = torchvision.models.detection.roi_heads.paste_masks_in_image
    assert outputs["count"].tolist() == [10]
    assert torch.equal(paste(outputs["masks"][0, :, None], outputs["boxes"][0], (72, 100)), expected["masks"][:10])
