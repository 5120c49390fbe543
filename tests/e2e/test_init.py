"""What `init` writes must build as it is."""

import json

import pytest
import yaml

from enginebuild import spec
from enginebuild.commands.init import adding, naming, repositories, trtexec
from enginebuild.commands.init.template import Draft
from enginebuild.errors import UsageError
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
    project.write("models/net.py", """
        from torch import nn

        def build():
            return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    """)  # fmt: skip
    project.run("init", "models/net.py:build", "-f", "deploy/engines.yaml")
    assert "input: {dtype: float32, shape: [batch, 1, 28, 28]}" in (project / "deploy/engines.yaml").read_text()
    assert "warning" not in project.run("validate", "deploy/engines.yaml").err


@pytest.mark.parametrize("source", ["models/net.py:build", "a/b/net.py:Net.small", "models\\net.py:build", "a.b:build"])
def test_a_factory_is_never_taken_for_a_repository(source):
    assert repositories.parse(source) is None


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


@pytest.mark.parametrize(
    "line",
    [
        "trtexec --onnx=m.onnx --minShapes=x:1x8,y:1 \u2014optShapes=x:2x8,y:2 \u2013maxShapes=x:16x8,y:16 \u2014fp16",
        "$ trtexec \u2212\u2212onnx=\u201cm.onnx\u201d -\u2013minShapes=x:1x8, y:1 --optShapes x:2x8 , y:2 "
        "--maxShapes=\u2018x\u2019:16\u00d78,\u00a0\u2018y\u2019:16\u00a0\u200b--fp16",
        'trtexec -onnx = m.onnx \\ --minShapes="x:1x8, y:1" --optShapes=x: 2x8,y:2 --maxShapes=x:16X8,y:16, --fp16',
    ],
)
def test_a_pasted_trtexec_command_reads_as_a_clean_one(line):
    clean = "trtexec --onnx=m.onnx --minShapes=x:1x8,y:1 --optShapes=x:2x8,y:2 --maxShapes=x:16x8,y:16 --fp16"
    expected = trtexec.parse(clean, str)
    assert (expected.precisions, expected.profiles[0]["maxShapes"]) == (["fp16"], {"x": [16, 8], "y": [16]})
    assert trtexec.parse(line, str) == expected


def test_every_word_that_is_not_carried_over_is_listed():
    line = (
        "sudo docker run --gpus all trt trtexec stray --onnx=m.onnx --fp16 int8 --shapes=x:1 y:2 --onnx=b -v | tee log"
    )
    command = trtexec.parse(line, str)
    listed = {note.rpartition(" (")[0] for note in command.dropped}
    assert listed == {"sudo docker run --gpus all trt", "stray", "int8", "y:2", "--onnx=b", "--v", "| tee log"}
    assert (command.onnx, command.precisions) == ("m.onnx", ["fp16"])


def named(name, existing=(), chosen=None, parts=(None,)):
    owner, _, name = name.rpartition("/")
    drafts = [Draft(name, {}, part=part, owner=owner) for part in parts]
    naming.settle(drafts, chosen, existing)
    return [draft.name for draft in drafts]


def test_a_derived_name_is_never_another_models():
    sst2 = "distilbert-base-uncased-finetuned-sst-2-english"
    assert named(f"distilbert/{sst2}") == [sst2]
    assert named("Xenova/all-MiniLM", ["All-MiniLM"]) == ["xenova-all-minilm"]
    assert named("t5", ["t5-decoder"], parts=["encoder", "decoder"]) == ["t5-2-encoder", "t5-2-decoder"]
    (one,), (other,) = named("a" * 90 + "1"), named("a" * 90 + "2")
    assert one != other
    assert len(one) <= 80
    with pytest.raises(UsageError, match="already has a model t5-decoder"):
        named("t5", ["t5-decoder"], chosen="T5", parts=["encoder", "decoder"])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("gpt2", ("gpt2", "main", "")),
        ("hf-hub:timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", "main", "")),
        ("org/name@v2", ("org/name", "v2", "")),
        ("org/name/onnx/model.onnx", ("org/name", "main", "onnx/model.onnx")),
        ("huggingface.co/org/name/?library=transformers", ("org/name", "main", "")),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F1/unet", ("org/name", "refs/pr/1", "unet")),
        ("https://huggingface.co/org/name/resolve/main/model.onnx", None),
        ("vendor/missing.onnx", None),
        ("./missing/folder", None),
        ("package.module:build", None),
    ],
)
def test_the_ways_to_name_a_repository(source, expected):
    wanted = repositories.parse(source)
    assert (wanted and tuple(wanted.values())) == expected


def test_add_and_name(project):
    project.write("m.onnx", linear())
    project.run("init", "m.onnx", "--add")
    before = (project / "engines.yaml").read_text()
    assert "this one is m-2" in project.run("init", "m.onnx", "--add").out
    assert "choose another --name" in project.run("init", "m.onnx", "--add", "--name", "M", code=2).err
    assert (project / "engines.yaml").read_text().startswith(before)
    assert list(spec.load(project / "engines.yaml").models) == ["m", "m-2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("head", "tail"),
    [
        ("# caf\u00e9\nmodels:\n  a: {onnx: a.onnx}  # first\n  # more of a\n", "\n# GPUs\noutput: out\n"),
        ("models:\r\n    a:\r\n        onnx: a.onnx\r\n", "version: 1\r\n"),
        ("---\nmodels:\n  a:\n    onnx: a.onnx\n", "...\n"),
        ("models:\n  a:\n    onnx: a.onnx", ""),
        ("models:  # none yet\n", "version: 1\n"),
        ("version: 1\n", "# the end\n"),
    ],
)
def test_adding_only_inserts_text(tmp_path, head, tail, encoding):
    path = tmp_path / "engines.yaml"
    path.write_bytes((head + tail).encode(encoding))
    path.chmod(0o640)
    adding.add(path, [Draft("new", {"onnx": "new.onnx"})])
    text = path.read_bytes().decode(encoding)
    assert text.startswith(head)
    assert text.endswith(tail)
    assert text.count("\r\n") in (0, text.count("\n"))
    assert list(spec.load(path).models) == (["a", "new"] if "a.onnx" in head else ["new"])
    assert (path.stat().st_mode & 0o777, [each.name for each in tmp_path.iterdir()]) == (0o640, ["engines.yaml"])


def test_an_added_model_follows_the_defaults_and_says_so(tmp_path):
    path = tmp_path / "engines.yaml"
    path.write_text("defaults: {precisions: [bf16], samples: data/*.npz}\nmodels: {}\n")
    draft = Draft("new", {"onnx": "new.onnx"})
    adding.add(path, [draft])
    assert spec.load(path).models["new"].precisions == ["bf16"]
    assert "inherits `samples`" in draft.notes[0]


@pytest.mark.parametrize("text", ["models: {a: {onnx: a.onnx}}\n", "defaults: {precisions: [int8]}\nmodels:\n"])
def test_a_spec_that_cant_take_the_model_is_left_as_it_was(tmp_path, text):
    path = tmp_path / "engines.yaml"
    path.write_text(text)
    with pytest.raises(UsageError, match=r"(?s)left as it was.*onnx: new\.onnx"):
        adding.add(path, [Draft("new", {"onnx": "new.onnx"})])
    assert path.read_text() == text
