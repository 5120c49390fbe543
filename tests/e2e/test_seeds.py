"""A model with random values that no checkpoint holds is exported as plain Python makes it."""

import numpy as np
import onnxruntime
import pytest

from tests.models import ADA, torch_model

MODEL = """
import os, random
import numpy as np
import torch
{beginning}

def noise():
    return torch.randn(8) + np.random.rand() + random.random()

def on_device(module):
    return module.to(os.environ.get("DEVICE", "{device}"))

class Shifted(torch.nn.Module):
    def __init__(self, inner=torch.nn.Identity()):
        super().__init__()
        self.inner = inner
        self.register_buffer("shift", noise(), persistent=False)

    def forward(self, x):
        return self.inner(x) + self.shift

def build():
    return on_device(Shifted())

def wrap(inner):
    return on_device(Shifted(inner))
"""
SEEDS = "random.seed({0}); np.random.seed({0}); torch.manual_seed({0})"
CASES = {
    "seeded": (SEEDS.format(7), "cpu", "build()"),
    "drawn_on_import": (SEEDS.format(0) + "; torch.rand(3); np.random.rand(); random.random()", "cpu", "build()"),
    "seeded_by_a_helper": ("import helper", "cpu", "build()"),
    "factory_for_a_gpu": (SEEDS.format(7), "cuda", "build()"),
    "wrap_for_a_gpu": (SEEDS.format(7), "cuda", "wrap(Shifted())"),
}
"""What the file begins with, the device that it names, and how plain Python makes its model."""


@pytest.fixture(scope="module")
def built(shared):
    shared.write("helper.py", "import random, torch, numpy as np\n" + SEEDS.format(8))
    for name, (beginning, device, _) in CASES.items():
        shared.write(f"{name}.py", MODEL.format(beginning=beginning, device=device))
    models = {name: torch_model(f"{name}.py:build") for name in CASES}
    models["wrap_for_a_gpu"] = torch_model("wrap_for_a_gpu.py:Shifted", wrap="wrap_for_a_gpu.py:wrap")
    shared.spec(models, targets={"ada": ADA})
    shared.make("--until", "onnx")
    return shared


@pytest.mark.parametrize("name", CASES)
def test_a_seed_that_the_file_sets_holds_for_its_model(built, name):
    built.python(f"""
        import os
        os.environ["DEVICE"] = "cpu"
        from {name} import *
        np.save("expected.npy", {CASES[name][2]}(torch.zeros(1, 8)))
    """)
    session = onnxruntime.InferenceSession(built / f"build/{name}/{name}.fp32.onnx")
    (actual,) = session.run(None, {"x": np.zeros((1, 8), np.float32)})
    np.testing.assert_allclose(actual, np.load(built / "expected.npy"), atol=1e-6)
