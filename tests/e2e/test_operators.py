"""PyTorch's operators that TensorRT-RTX lacks, from the model to the engine through the real command."""

import pytest

from tests.models import ADA

MODEL = """
import torch
from torch.nn import functional as F

class Everything(torch.nn.Module):
    def forward(self, x, codes):
        matrices = x[:, 0, :3, :3] + 8 * torch.eye(3)
        pooled = F.max_pool2d(x, 2, dilation=2)
        mask = (codes > 0)[:, :, None].expand(-1, -1, 8)
        assigned = x.clone()
        assigned[mask] = assigned[mask].softmax(-1)
        by_indices = x.clone()
        where = torch.where(codes > 9)
        by_indices[where] = -by_indices[where]
        return {
            "filtered": torch.fft.irfft2(torch.fft.rfft2(x) * torch.arange(5), s=(8, 8)),
            "inverse": torch.linalg.inv(matrices),
            "solved": torch.linalg.solve(matrices, x[:, 1, 0, :3]),
            "solved_right": torch.linalg.solve(matrices, x[:, 1, :2, :3], left=False),
            "det": torch.linalg.det(matrices),
            "products": (1 + x.flatten(1) / 9).cumprod(-1),
            "products_of_rows": codes.cumprod(0),
            "bits": (codes >> 2) ^ (codes << 3) & 0x5F,
            "pooled": pooled,
            "scattered": x.masked_scatter(mask[..., None], 2 * x),
            "assigned": assigned,
            "by_indices": by_indices,
            "unpooled": F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        }
"""


@pytest.mark.slow
def test_they_build_and_pass_their_checks(project):
    project.write("model.py", MODEL)
    inputs = {
        "x": {"shape": ["batch", 2, 8, 8]},
        "codes": {"dtype": "int64", "shape": ["batch", 2], "range": [-99, 99]},
    }
    m = {"torch": {"factory": "model.py:Everything"}, "inputs": inputs, "profiles": {"default": {"batch": [1, 2, 4]}}}
    project.spec({"m": {**m, "precisions": ["fp32", "fp16"]}}, targets={"ada": ADA})
    project.make()
    wanted = {"bitwise", "dft", "elimination", "integer_types", "masked_assignment", "pooling"}
    for precision in ("fp32", "fp16"):
        engine = project.manifest[f"m/m.{precision}.ada.engine"]
        assert {each["name"] for each in engine["rewrites"]} >= wanted
        assert engine["check"]["status"] == "passed"
