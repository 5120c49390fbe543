"""torch on a real GPU: `load_engine` with its tensors, whose checks are in with_torch.py, and models that use CUDA."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.models import torch_model
from tests.project import REPO
from tests.trt.graphs import APPEND, EXPAND, SUM, TWO, nonzero


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_cuda_tensors(real):
    engines = [
        real(SUM, TWO),
        real(APPEND, [{"past": [0, 2, 5]}]),
        real(EXPAND, [{"n": [1, 3, 6]}], feeds={"size": {"values": ["n", 4]}}),
        nonzero(real),
    ]
    paths = [built.path for built in engines if built]
    subprocess.run([sys.executable, "-m", "tests.gpu.with_torch", *paths], check=True, cwd=REPO, timeout=120)


MODELS = """
import torch

def on_cpu():
    return torch.nn.Linear(8, 8)

def on_gpu():
    return torch.nn.Linear(8, 8).cuda()
"""


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("torch") or sys.platform != "linux", reason="needs torch, and forks")
def test_a_fork_can_use_cuda_and_a_process_that_has_used_it_is_not_forked(real, project):
    if project.python("import torch; print(torch.cuda.is_available())").strip() != "True":
        pytest.skip("this torch is for the CPU")
    project.write("model.py", MODELS)
    project.spec({name: torch_model(f"model.py:on_{name}") for name in ("cpu", "gpu")})
    steps = project.make("-j1", "--require-verified").steps
    logs = {name: Path(step["log"]).read_text() for name, step in steps.items() if step["log"]}
    assert "forked from a warm process" in logs["export:gpu"]
    assert "is given the CPU instead" not in logs["export:gpu"]
    assert re.search("can't be forked from this process, as it has .* open", logs["export:gpu"])
    assert "can't be forked" not in logs["export:cpu"]


SERVE = """
import enginebuild, numpy as np, onnxruntime

engine = enginebuild.load_engine("build/m/m.{precision}.default.engine")
source = onnxruntime.InferenceSession("build/m/m.fp32.onnx")
pictures = np.random.default_rng(0).random((8, 1, 3, 224, 224), np.float32)
served = [engine(picture)["logits"] for picture in pictures]
for picture, logits in zip(pictures, served):
    (expected,) = source.run(None, dict(pixel_values=picture))
    assert np.linalg.norm(logits - expected) < 0.02 * np.linalg.norm(expected)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
def test_a_published_resnet_serves_one_picture_after_another(real, project):
    """On Hopper, RTX 1.5's fp32 engine is right in the first call of one picture, and wrong in those that follow."""
    project.write("m.py", (REPO / "benchmarks/gpu.py").read_text())
    model = {"torch": {"factory": "m.py:resnet50"}, "inputs": {"pixel_values": ["batch", 3, 224, 224]}}
    project.spec({"m": {**model, "profiles": {"default": {"batch": [1, 8, 32]}}, "precisions": ["fp32", "fp16"]}})
    run = project.make("-j1", "-k", "--require-verified", code=None)
    print(run.error)
    project.python(SERVE.format(precision="fp16"))
    if "m/m.fp32.default.engine" in project.manifest:
        project.python(SERVE.format(precision="fp32"))
    else:
        assert "at batch=1" in run.error
