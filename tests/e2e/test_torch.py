"""PyTorch sources, from the spec to the engine. One build serves all the tests."""

import onnx
import pytest

from tests.models import ADA, simple, torch_model

MODELS = """
import dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Found:
    scores: torch.Tensor
    nothing: None
    conv2d: torch.Tensor  # which torch calls a value inside the graph too

class Body(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(3, width, 4, stride=4), nn.Dropout(0.5)

    def detect(self, image, past, new, *, gain):
        return Found(self.drop(self.conv(image)) * gain, None, torch.cat([past, new], 1))

def doubled(body):
    body.conv.weight.data *= 2
    return body

class Baked(nn.Module):
    def forward(self, x):
        return x * int(x.shape[0])

class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] <= 6 else x * 3

class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True, bidirectional=True).cuda()

    def forward(self, data):
        rows = nn.utils.rnn.pack_padded_sequence(data["x"], data["lengths"].cpu(), True, enforce_sorted=False)
        last = self.lstm(rows)[1][0][0]
        return last + torch.randn_like(last)

class Unused(nn.Module):
    def forward(self, x, y):
        return x + 1
"""
FILES = """
import torch, transformers

class Pair(torch.nn.Module):
    def forward(self, a, b):
        return a + b, a * b

batch = torch.export.Dim("batch")
given = torch.ones(2, 8), torch.zeros(2, 8)
torch.export.save(torch.export.export(Pair(), given, dynamic_shapes=({0: batch}, {0: batch})), "pair.pt2")
config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
transformers.ResNetModel(config).save_pretrained("resnet")
"""


@pytest.fixture(scope="module")
def built(shared):
    shared.write("models.py", MODELS)
    shared.python(FILES)
    resnet = {"inputs": {"pixel_values": [1, 3, 16, 16]}, "export": {"exporter": "torchscript"}}
    models = {
        "body": {
            "torch": {"factory": "models:Body", "args": {"width": 2}},
            "wrap": "models.py:doubled",
            "call": {"method": "detect", "kwargs": {"gain": 0.5}},
            "inputs": {"new": ["batch", "n"], "picture": ["batch", 3, "4*h", 8], "past": ["batch", "p+1"]},
            "outputs": ["conv2d", "scores"],
            "profiles": {"default": {"batch": [1, 2, 4], "h": [1, 2, 3], "n": 2, "p": [0, 3, 7]}},
        },
        "pair": {
            "torch": {"program": "pair.pt2"},
            "export": {"exporter": "torchscript"},
            "outputs": ["sum", "product"],
            "profiles": {"default": {"batch": [1, 4, 8]}},
        },
        "resnet": {"huggingface": {"repo": "resnet"}, "outputs": ["pooler_output"], **resnet},
        "baked": torch_model("models.py:Baked"),
        "branching": torch_model("models.py:Branching", export={}),
        "unused": torch_model("models.py:Unused", inputs={"x": ["batch", 8], "y": ["batch", 8]}),
    }
    shared.spec(models, targets={"ada": ADA})
    shared.first = shared.make("-k", code=1)
    return shared


def shapes(built, model, end):
    return [(each["name"], each["shape"]) for each in built.manifest[f"{model}/{model}.fp32.onnx"][end]]


def test_the_sound_models_build_and_match_their_source(built):
    assert {name.split(":")[1] for name in built.first.having("failed")} == {"baked", "branching", "unused"}
    for model in ("body", "pair", "resnet"):
        check = built.manifest[f"{model}/{model}.fp32.ada.engine"]["check"]
        assert (check["status"], check["against"]) == ("passed", "source")


def test_derived_and_fixed_dimensions_and_a_dataclass(built):
    assert shapes(built, "body", "inputs") == [
        ("new", ["batch", 2]),
        ("picture", ["batch", 3, "4*h", 8]),
        ("past", ["batch", "p+1"]),
    ]
    assert [name for name, _ in shapes(built, "body", "outputs")] == ["conv2d", "scores"]


def test_a_graph_names_modules_and_holds_no_path(built):
    path = built / "build/body/body.fp32.onnx"
    assert any(node.name.startswith("/conv/Conv") for node in onnx.load(path).graph.node)
    assert b"models.py" not in path.read_bytes()


def test_a_program_knows_its_inputs(built):
    assert shapes(built, "pair", "inputs") == [("a", ["batch", 8]), ("b", ["batch", 8])]
    assert [name for name, _ in shapes(built, "pair", "outputs")] == ["sum", "product"]


def test_a_pretrained_folder_is_an_input(built):
    with built.edited("resnet/model.safetensors", b"other"):
        assert built.make("-n", "resnet").steps["export:resnet"]["reasons"] == ["resnet/model.safetensors changed"]


def test_a_baked_size_is_caught_and_nothing_is_published(built):
    assert "at batch=" in built.first.steps["check:baked:fp32"]["error"]
    assert not (built / "build/baked").exists()


def test_a_branch_that_the_exporter_dropped_is_caught(built):
    assert "at batch=8" in built.first.steps["check:branching:fp32"]["error"]


def test_an_unused_input_is_an_error(built):
    assert "does not use the input 'y'" in built.first.steps["export:unused"]["error"]


@pytest.mark.slow
def test_a_model_with_several_habits_builds_and_its_exporter_is_recorded(project):
    project.write("models.py", MODELS)
    lengths = {"dtype": "int64", "shape": ["batch"], "range": [1, 4]}
    inputs = {"data.x": ["batch", "steps", 4], "data.lengths": lengths}
    model = torch_model("models.py:Packed", inputs=inputs, export={}, precisions=["fp16"])
    model["profiles"] = {"default": {"batch": [1, 2, 4], "steps": [4, 8, 16]}}
    project.spec({"m": model}, targets={"ada": ADA})
    assert "m: exported with torchscript" in project.run("make").text
    assert project.manifest["m/m.fp16.onnx"]["export"] == {
        "exporter": "torchscript",
        "adjustments": ["unpacked output"],
    }
    check = project.manifest["m/m.fp16.ada.engine"]["check"]
    assert check["status"] == "passed"
    assert "RandomNormalLike" in check["caveats"][0]


@pytest.mark.parametrize("name", ["calibration.cache", "calibration.txt"])
def test_a_calibration_cache_is_named_as_one(project, name):
    project.write(name, "TRT-8601-EntropyCalibration2\nx: 3c010a14\n")
    simple(project, precisions=["int8"], calibration=name)
    assert f"{name} is a TensorRT calibration cache" in project.make("--until", "onnx", code=1).error


def test_if_the_other_exporter_would_work_it_is_named(project):
    project.write("model.py", """
        import torch

        class Fourier(torch.nn.Module):
            def forward(self, x):
                return torch.fft.rfft(x).real
    """)  # fmt: skip
    project.spec({"m": torch_model("model.py:Fourier")})
    assert "set `export: {exporter: dynamo}`" in project.make("--until", "onnx", code=1).error


def test_a_syntax_error_is_shown_without_our_own_frames(project):
    project.write("model.py", "import torch\n\ndef build(:\n    pass\n")
    project.spec({"m": torch_model()}, targets={"ada": ADA})
    for run in (project.make(code=1), project.run("init", "model.py:build", "-f", "new.yaml", code=2)):
        assert "SyntaxError" in run.err
        assert 'model.py", line 3' in run.err
        assert "def build(:" in run.err
        assert "importlib" not in run.err


def test_code_in_utf_16_is_named(project):
    project.spec({"m": torch_model()}, targets={"ada": ADA})
    (project / "model.py").write_text("import torch\n\nbuild = torch.nn.Identity\n", "utf-16")
    assert "model.py has null bytes, as a file in UTF-16 does" in project.make(code=1).err
