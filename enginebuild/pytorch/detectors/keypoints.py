"""From heatmaps to keypoints, with tensors of fixed size.

torchvision resizes each heatmap to its box, and takes the highest pixel. A box may be as large as the picture, and to
do that for all of them would take gigabytes. So the same resized map is computed at a spread of its pixels, two to
a cell of the heatmap, and then at every pixel around the highest of those. It misses only where two peaks nearly tie.
"""

import math

import torch

from enginebuild.pytorch.detectors.boxes import Size

_SAMPLES_IN_A_CELL = 2
_CUBIC = -0.75
"""The parameter of PyTorch's bicubic kernel."""


def locate(heatmaps: torch.Tensor, corners: torch.Tensor, size: Size) -> tuple[torch.Tensor, torch.Tensor]:
    """The points [boxes, keypoints, 2] and their scores, for boxes [boxes, 4] inside a picture of this size."""
    corners = corners[:, None]
    extents = (corners[..., 2:] - corners[..., :2]).clamp(min=1)
    pixels = extents.ceil()
    width, height = pixels.split(1, dim=2)

    samples = _SAMPLES_IN_A_CELL * max(heatmaps.shape[2:])
    spread = (torch.arange(samples, device=corners.device) + 0.5) / samples
    _, x, y = _highest(heatmaps, (spread * width).floor(), (spread * height).floor(), width, height)

    reach = math.ceil(max(size) / samples)
    around = torch.arange(-reach, reach + 1, device=corners.device)
    columns = torch.minimum((x + around).clamp(min=0), width - 1)
    rows = torch.minimum((y + around).clamp(min=0), height - 1)
    scores, x, y = _highest(heatmaps, columns, rows, width, height)
    return (torch.cat([x, y], dim=2) + 0.5) * (extents / pixels) + corners[..., :2], scores


def _highest(
    heatmaps: torch.Tensor, columns: torch.Tensor, rows: torch.Tensor, width: torch.Tensor, height: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The highest value of each resized map at these columns and rows, with its column and its row.

    `columns` and `rows` are [boxes, keypoints or 1, n].
    """
    down = _weights(rows, height, heatmaps.shape[2])
    across = _weights(columns, width, heatmaps.shape[3])
    values = (down @ heatmaps @ across.transpose(2, 3)).flatten(2)
    places = values.argmax(dim=2, keepdim=True)
    row = torch.div(places, columns.shape[2], rounding_mode="floor")
    column = places - row * columns.shape[2]
    keypoints = heatmaps.shape[1]
    x = columns.expand(-1, keypoints, -1).gather(2, column)
    y = rows.expand(-1, keypoints, -1).gather(2, row)
    return values.amax(dim=2), x, y


def _weights(pixels: torch.Tensor, length: torch.Tensor, cells: int) -> torch.Tensor:
    """[..., pixels, cells]: what each cell adds to each pixel, when `cells` are resized to `length` pixels."""
    centres = (pixels + 0.5) * (cells / length) - 0.5
    distances = (centres[..., None] - torch.arange(-2, cells + 2, device=pixels.device)).abs()
    near = ((_CUBIC + 2) * distances - (_CUBIC + 3)) * distances * distances + 1
    far = _CUBIC * (((distances - 5) * distances + 8) * distances - 4)
    weights = torch.where(distances <= 1, near, torch.where(distances < 2, far, 0.0))
    # The two cells past each end repeat the one at that end.
    first = weights[..., :3].sum(dim=-1, keepdim=True)
    last = weights[..., -3:].sum(dim=-1, keepdim=True)
    return torch.cat([first, weights[..., 3:-3], last], dim=-1)
