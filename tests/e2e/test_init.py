"""What `init` writes must build as it is."""

import json

import pytest
import yaml

from tests.models import linear

TRTEXEC = r"""/usr/src/tensorrt/bin/trtexec --onnx="my models\m.onnx" --saveEngine=m.plan --fp16 \
    --minShapes=x:1x8 --optShapes='x':4x8 --maxShapes=x:16x8 --memPoolSize=workspace:512 --noTF32 --useCudaGraph"""


def model(project):
    (only,) = yaml.safe_load((project / "engines.yaml").read_text())["models"].values()
    return only


def test_from_an_onnx_file_and_never_over_a_spec(project):
    project.write("vendor/My Model.v2.onnx", linear())
    project.run("init", "vendor/My Model.v2.onnx")
    assert "engine:my-model-v2:fp16:default" in project.make().built
    before = project.digest("engines.yaml")
    assert "never overwritten" in project.run("init", "vendor/My Model.v2.onnx", code=2).err
    assert project.digest("engines.yaml") == before


def test_from_trtexec(project):
    project.write("my models/m.onnx", linear())
    printed = project.run("init", "--from-trtexec", TRTEXEC).out
    assert [line.split()[3] for line in printed.splitlines() if "not carried" in line] == [
        "--saveEngine=m.plan",
        "--useCudaGraph",
    ]
    project.make()
    entry = project.manifest["m/m.fp16.default.engine"]
    assert (entry["profiles"], entry["options"]) == (
        {"default": {"batch": [1, 4, 16]}},
        {"workspace": 512 << 20, "tf32": False},
    )


def test_trtexec_profiles_plugins_and_timing_cache(project):
    project.write("old.cache", "")
    shapes = [
        f"--profile={i} --minShapes=a:1x{n},b:1x3 --optShapes=a:2x{n},b:2x3 --maxShapes=a:4x{n},b:4x3"
        for i, n in enumerate((5, 7))
    ]
    line = f"trtexec --onnx m.onnx --best --plugins=p.so --timingCacheFile=old.cache --workspace=64 {' '.join(shapes)}"
    assert "calibration/*.npz" in project.run("init", "--from-trtexec", line).out
    found = model(project)
    assert found["inputs"] == {"a": {"shape": ["batch", "a_1"]}, "b": {"shape": ["batch", 3]}}
    assert found["profiles"]["profile1"] == {"batch": [1, 2, 4], "a_1": [7, 7, 7]}
    assert found["options"] == {"plugins": ["p.so"], "timing_cache": "old.cache", "workspace": "64MiB"}
    assert found["precisions"] == ["fp16", "int8"]
    project.run("validate")


def test_from_a_factory(project):
    project.write("net.py", """
        from torch import nn

        def build():
            return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    """)  # fmt: skip
    project.run("init", "net.py:build", "-f", "deploy/engines.yaml")
    assert "input: {dtype: float32, shape: [batch, 1, 28, 28]}" in (project / "deploy/engines.yaml").read_text()
    assert "warning" not in project.run("validate", "deploy/engines.yaml").err


def test_from_a_class_with_arguments_and_a_training_checkpoint(project):
    project.write("net.py", """
        from torch import nn

        class Net(nn.Linear):
            def __init__(self, classes):
                super().__init__(4, classes)
    """)  # fmt: skip
    project.python("import net, torch; torch.save({k: net.Net(3).state_dict() for k in ('model', 'ema')}, 'best.pt')")
    command = ["init", "net.py:Net", "--weights", "best.pt"]
    assert "--arg NAME=VALUE" in project.run(*command, code=2).err
    assert "--key NAME" in project.run(*command, "--arg", "classes=3", code=2).err
    project.run(*command, "--arg", "classes=3", "--key", "ema")
    assert model(project)["torch"] == {
        "factory": "net.py:Net",
        "weights": "best.pt",
        "key": "ema",
        "args": {"classes": 3},
    }


def test_from_a_url_and_beside_another_spec(project, tmp_path):
    url = project.write(tmp_path / "far/m.onnx", linear()).as_uri()
    project.run("init", url)
    assert (model(project)["onnx"], model(project)["inputs"]["x"]["shape"]) == (url, ["batch", 8])
    project.run("init", url, "-f", "second.yaml")
    assert (
        project.make("-f", "second.yaml", "--until", "onnx").steps["convert:m:fp16"]["path"].startswith("build-second/")
    )


def test_trtexec_shapes_are_held_against_the_graph(project):
    graph = linear()
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    project.write("m.onnx", graph)
    line = "trtexec --onnx=m.onnx --minShapes=x:1x8 --maxShapes=x:4x8,z:1"
    assert "the graph has no z, and takes x" in project.run("init", "--from-trtexec", line).out
    assert model(project)["profiles"] == {"default": {"rows": [1, 4, 4]}}


def test_from_a_pretrained_configuration(project):
    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": 99, "num_hidden_layers": 1}
    project.write("bert/config.json", json.dumps({**config, "hidden_size": 12, "intermediate_size": 8}))
    assert "has no weights yet" in project.run("init", "bert").out
    found = model(project)
    assert found["huggingface"] == {"repo": "bert", "class": "BertModel"}
    assert found["inputs"]["input_ids"] == {"dtype": "int64", "shape": ["batch", "tokens"], "range": [0, 98]}
    project.run("validate")


@pytest.mark.parametrize(
    "args", [[], ["no.onnx"], ["junk.onnx"], ["no.py:build"], ["weights.pt"], ["--from-trtexec", "trtexec --fp16"]]
)
def test_a_bad_start_writes_nothing(project, args):
    project.write("junk.onnx", "junk")
    assert "Traceback" not in project.run("init", *args, code=2).err
    assert not (project / "engines.yaml").exists()
