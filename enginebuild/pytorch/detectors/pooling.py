"""MultiScaleRoIAlign, for a fixed number of boxes.

torchvision sorts the boxes by level, so the data decides how many each RoiAlign gets. Pooling every box on every
level would cost four times as much. So the levels are laid one below the other on a single map, and each box is
moved to its own.
"""

from typing import Any

import torch

from enginebuild.pytorch.detectors.boxes import Size, constant

_BORDER = 2
"""Rows and columns that repeat a level's last. A box is at least one cell large, so it may reach that far."""


class Pyramid:
    """The feature maps of one call. The poolers must have run once, since that is when they find their scales."""

    def __init__(self, features: dict[str, torch.Tensor], size: Size) -> None:
        self._features = features
        self._size = size
        self._joined: dict[tuple[str, ...], torch.Tensor] = {}
        """By the names of the levels."""

    def pool(self, pooler: Any, corners: torch.Tensor) -> torch.Tensor:
        """[batch x boxes, channels, height, width], for boxes [batch, boxes, 4] that lie inside the picture."""
        names = tuple(name for name in self._features if name in pooler.featmap_names)
        maps = [self._features[name] for name in names]
        pictures = torch.arange(corners.shape[0], device=corners.device)[:, None].expand(corners.shape[:2]).flatten()
        corners = corners.reshape(-1, 4)
        if len(maps) == 1:
            return _roi_align(pooler, maps[0], corners * pooler.scales[0], pictures)
        levels = _levels(pooler.map_levels, corners)
        if pooler.sampling_ratio > 0 and all(map(self._covers_picture, maps, pooler.scales)):
            if names not in self._joined:
                self._joined[names] = _one_below_the_other(maps)
            return _pool_joined(pooler, self._joined[names], maps, corners, pictures, levels)
        pooled = 0.0
        for level, (each, scale) in enumerate(zip(maps, pooler.scales, strict=True)):
            on_this_level = _roi_align(pooler, each, corners * scale, pictures)
            pooled = torch.where((levels == level)[:, None, None, None], on_this_level, pooled)
        return pooled

    def _covers_picture(self, features: torch.Tensor, scale: float) -> bool:
        return all(length * scale <= cells for length, cells in zip(self._size, features.shape[2:], strict=True))


def _levels(mapper: Any, corners: torch.Tensor) -> torch.Tensor:
    """As torchvision's LevelMapper, without the logarithm, which an empty box has none of."""
    sizes = corners[:, 2:] - corners[:, :2]
    higher_levels = range(mapper.k_min + 1, mapper.k_max + 1)
    least_sides = constant(corners, [mapper.s0 * 2 ** (level - mapper.lvl0 - mapper.eps) for level in higher_levels])
    return (torch.sqrt(sizes[:, :1] * sizes[:, 1:]) >= least_sides).sum(dim=1)


def _one_below_the_other(maps: list[torch.Tensor]) -> torch.Tensor:
    """The pixels are gathered with their channels last, which is how convolutions write them and RoiAlign reads them.

    If the maps are padded and joined as they are, TensorRT stores each channel apart, and RoiAlign is much slower.
    """
    width = max(each.shape[3] for each in maps) + _BORDER
    sources = []
    start = 0
    for each in maps:
        level_height, level_width = each.shape[2:]
        rows = torch.arange(level_height + _BORDER, device=each.device).clamp(max=level_height - 1)
        columns = torch.arange(width, device=each.device).clamp(max=level_width - 1)
        sources.append(start + rows[:, None] * level_width + columns)
        start += level_height * level_width
    pixels = torch.cat([each.permute(0, 2, 3, 1).flatten(1, 2) for each in maps], 1)
    return pixels.index_select(1, torch.cat(sources).flatten()).unflatten(1, (-1, width)).permute(0, 3, 1, 2)


def _pool_joined(
    pooler: Any,
    joined: torch.Tensor,
    maps: list[torch.Tensor],
    corners: torch.Tensor,
    pictures: torch.Tensor,
    levels: torch.Tensor,
) -> torch.Tensor:
    heights = [each.shape[2] for each in maps]
    tops = [sum(heights[:level]) + level * _BORDER for level in range(len(maps))]
    scaled = corners * constant(corners, pooler.scales)[levels][:, None]
    shifts = constant(corners, [[0, top, 0, top] for top in tops])[levels]
    pooled = _roi_align(pooler, joined, scaled + shifts, pictures)

    # A sample past the edge of its level counts as 0, and here it has read the border. Only a box of one cell gets
    # there, and then all the samples of that bin have read the same value.
    edges = constant(corners, [[each.shape[3], each.shape[2]] for each in maps])[levels]
    down = _share_inside(scaled[:, 1:2], edges[:, 1:], pooler.output_size[0], pooler.sampling_ratio)
    across = _share_inside(scaled[:, :1], edges[:, :1], pooler.output_size[1], pooler.sampling_ratio)
    return pooled * (down[:, None, :, None] * across[:, None, None, :])


def _share_inside(starts: torch.Tensor, edges: torch.Tensor, bins: int, ratio: int) -> torch.Tensor:
    """[boxes, bins]: the share of each bin's samples that lie before the edge, if the box is one cell long.

    A longer box starts a cell or more before the edge, so it gets 1 throughout, as it should.
    """
    samples = constant(starts, [(index + 0.5) / (bins * ratio) for index in range(bins * ratio)])
    return (starts + samples <= edges).float().reshape(-1, bins, ratio).mean(dim=2)


def _roi_align(pooler: Any, features: torch.Tensor, corners: torch.Tensor, pictures: torch.Tensor) -> torch.Tensor:
    """ONNX's operator, with `corners` in cells of the map. Outside an export it gives zeros."""
    height, width = pooler.output_size
    attributes = {
        "coordinate_transformation_mode": "output_half_pixel",
        "output_height": height,
        "output_width": width,
        "sampling_ratio": max(pooler.sampling_ratio, 0),
    }
    shape = (corners.shape[0], features.shape[1], height, width)
    pooled = torch.onnx.ops.symbolic(
        "RoiAlign", [features, corners, pictures], attributes, dtype=features.dtype, shape=shape
    )
    return pooled.to(features.device)
