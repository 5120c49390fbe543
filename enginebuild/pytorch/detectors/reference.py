"""A detector's own `forward`, with its results padded and stacked."""

from typing import Any

import torch

from enginebuild.common.detection import COUNT

_OUTPUTS = ("boxes", "scores", "labels", "masks", "keypoints", "keypoints_scores")


class Padded(torch.nn.Module):  # type: ignore[misc]
    """Gives what an engine of the detector should."""

    def __init__(self, model: torch.nn.Module, most: int) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._most = most
        self._masks: list[torch.Tensor] = []
        """Each picture's, from the last call, as they were before torchvision pasted them into the picture."""
        if hasattr(model, "roi_heads") and model.roi_heads.has_mask():
            model.roi_heads.register_forward_hook(self._keep_masks)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        results = self.model(list(images))
        for result, masks in zip(results, self._masks, strict=False):
            result["masks"] = masks
        counts = [min(len(result["boxes"]), self._most) for result in results]
        outputs = {COUNT: torch.tensor(counts, dtype=torch.int32)}
        for name in _OUTPUTS:
            if name in results[0]:
                outputs[name] = torch.stack([self._padded(result[name]) for result in results])
        return outputs

    def _keep_masks(self, _module: Any, _arguments: Any, returned: Any) -> None:
        results, _losses = returned
        self._masks = [result["masks"][:, 0] for result in results]

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows, rows.new_zeros(self._most, *rows.shape[1:])])[: self._most]
