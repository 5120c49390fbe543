"""Every precision on the real GPU. The models have seeded random weights, so nothing is downloaded."""

from importlib.util import find_spec

import numpy as np
import pytest

from tests.precision.bench import TOLERANCE, mlp, rand
from tests.precision.test_hazards import OVERFLOWS, hazard
from tests.precision.test_mend import MEASURED, measured

pytestmark = pytest.mark.gpu
needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")

MODELS = """
    import torch, transformers

    def bert():
        torch.manual_seed(0)
        sizes = dict(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512)
        return transformers.BertModel(transformers.BertConfig(vocab_size=500, **sizes), add_pooling_layer=False)

    def resnet():
        torch.manual_seed(0)
        config = transformers.ResNetConfig(depths=[1, 1, 1, 1], num_labels=100)
        return transformers.ResNetForImageClassification(config)
"""


def verified(project, models, **rest):
    """Build and verify; returns the worst error on the GPU of each model and precision."""
    project.spec(models, **rest)
    project.make("-k", "--require-verified")
    engines = [artifact for artifact in project.manifest.values() if artifact["kind"] == "engine"]
    errors = {(e["model"], e["precision"]): max(e["verification"]["errors"].values()) for e in engines}
    print(errors)
    assert set(errors) == {(name, p) for name, model in models.items() for p in model["precisions"]}
    return errors


@needs_transformers
def test_a_transformer(project):
    project.write("models.py", MODELS)
    random = np.random.default_rng(0)
    for index in range(4):
        mask = np.arange(32) < random.integers(4, 33, (8, 1))
        np.savez(project / f"{index}.npz", input_ids=random.integers(0, 500, (8, 32)), attention_mask=mask)
    tokens = {"dtype": "int64", "shape": ["batch", "tokens"]}
    bert = {
        "torch": {"factory": "models.py:bert"},
        "inputs": {"input_ids": tokens, "attention_mask": tokens},
        "outputs": ["last_hidden_state"],
        "profiles": {"default": {"batch": [1, 4, 8], "tokens": [1, 32, 128]}},
        "precisions": ["fp16", "bf16", "int8", "fp8", "int4"],
        "calibration": "*.npz",
    }
    for (_, precision), error in verified(project, {"bert": bert}).items():
        assert 0 < error < TOLERANCE[precision]


@needs_transformers
def test_a_cnn(project):
    project.write("models.py", MODELS)
    resnet = {
        "torch": {"factory": "models.py:resnet"},
        "inputs": {"pixel_values": {"dtype": "float32", "shape": ["batch", 3, 64, 64]}},
        "outputs": ["logits"],
        "profiles": {"default": {"batch": [1, 2, 4]}},
        "precisions": ["fp16", "bf16"],
    }
    for (_, precision), error in verified(project, {"resnet": resnet}).items():
        assert 0 < error < TOLERANCE[precision]


@pytest.mark.parametrize("builder", ["auto", "tensorrt-rtx"])
def test_sums_beyond_fp16_give_right_quantised_engines(project, builder):
    """Under `auto` the published graph is fp16 throughout, and RTX must be given the widened copy."""
    if builder != "auto" and not find_spec("tensorrt_rtx"):
        pytest.skip("tensorrt-rtx is not installed")
    project.write("model.onnx", mlp(width=1024))
    np.savez(project / "x.npz", x=rand(32, 1024))
    model = {"onnx": "model.onnx", "profiles": {"default": {"batch": [2, 16, 32]}}, "calibration": "x.npz"}
    targets = {"here": {"builder": builder, "gpu": "local"}}
    errors = verified(project, {"model": {**model, "precisions": ["int8", "fp8"]}}, targets=targets)
    assert all(0 < error < TOLERANCE[precision] for (_, precision), error in errors.items())


@pytest.mark.parametrize("name", [*OVERFLOWS, *MEASURED])
def test_an_overflow_gives_a_right_fp16_engine(project, name):
    project.write("model.onnx", hazard(name) if name in OVERFLOWS else measured(name))
    model = {"onnx": "model.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "precisions": ["fp16"]}
    assert verified(project, {"model": model})["model", "fp16"] < TOLERANCE["fp16"] / 4
