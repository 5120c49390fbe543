"""Steps that are forked from warm processes come to the same results, with the same traces, as steps that are not."""

import json
import os
from pathlib import Path

import pytest

from tests.models import ADA, BATCH, torch_model
from tests.project import linux_only

pytestmark = [linux_only, pytest.mark.plain]

MODEL = """
import os, random
import torch

assert not hasattr(torch, "patched_by") and "PATCHED_BY" not in os.environ, "another model's code has run here"
torch.patched_by = os.environ["PATCHED_BY"] = __name__
if loads := os.environ.get("LOADS"):
    with open(loads, "a") as names:
        print(__name__, file=names)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.gain = float(open("gain.txt").read())
        self.offset = None

    def forward(self, x):
        if self.offset is None:  # so a reference that began where the export ended would not read the file
            self.offset = float(open("offset.txt").read()) + random.random()
        return self.layer(x) * self.gain + self.offset
"""
HUB_MODELS = """
import transformers
for name in ("first", "second"):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(name)
"""
EDITOR = """
import os, torch
def build():
    os.system("echo 3 > gain.txt")
    return torch.nn.Linear(8, 8)
"""


def write_models(project):
    project.write("a.py", MODEL)
    project.write("b.py", MODEL)
    project.write("gain.txt", "2")
    project.write("offset.txt", "1")


@pytest.fixture(scope="module")
def built(shared):
    write_models(shared)
    shared.python(HUB_MODELS)
    models = {name: torch_model(f"{name}.py:Net") for name in "ab"}
    for name in ("first", "second"):
        models[name] = {"huggingface": name, "inputs": {"pixel_values": ["batch", 3, 16, 16]}, "profiles": BATCH}
    shared.spec(models, targets={"ada": ADA})
    shared.env["LOADS"] = str(shared.root.parent / "loads")
    return shared.make("--until", "onnx", "-j1")


def forked(run):
    logs = {name: Path(step["log"]).read_text() for name, step in run.steps.items() if step["log"]}
    return {name for name, log in logs.items() if "forked from a warm process" in log}


def results(project, model):
    journal = json.loads((project / "build/.enginebuild/journal.json").read_text())["steps"]
    found = [journal[f"{kind}:{model}"]["result"] for kind in ("export", "reference")]
    return [(each["files"], each["facts"], each["trace"]) for each in found]


def test_torch_is_imported_once_and_each_model_is_loaded_once(shared, built):
    steps = {name for name in built.built if name.startswith(("export", "reference"))}
    assert len(steps) == 8
    assert len(steps - forked(built)) == 1
    assert sorted(Path(shared.env["LOADS"]).read_text().split()) == ["a", "b"]


@pytest.mark.parametrize("pair", [("a", "b"), ("first", "second")])
def test_results_and_traces_are_those_of_a_new_interpreter(shared, built, tmp_path, pair):
    model = next(name for name in reversed(pair) if f"export:{name}" in forked(built))
    alone = shared.clone(tmp_path / "alone", tmp_path / "cache")
    alone.env["LOADS"] = shared.env["LOADS"]
    for flags in (["--no-check"], []):
        assert not forked(alone.make(model, "--until", "onnx", *flags))
    assert results(alone, model) == results(shared, model)
    if model in "ab":
        assert all({"file:gain.txt", "file:offset.txt"} <= trace.keys() for *_, trace in results(shared, model))


def test_a_file_that_is_edited_after_the_model_was_loaded_is_read_again(project):
    write_models(project)
    project.write("editor.py", EDITOR)
    project.spec({"a": torch_model("a.py:Net"), "editor": torch_model("editor.py:build")}, targets={"ada": ADA})
    run = project.make("--until", "onnx", "-j1", "-k", code=1)
    assert "reference:a: gain.txt changed while the step ran, so it starts again" in run.err
    assert "a/a.fp32.onnx" not in project.manifest
    run = project.make("--until", "onnx")
    assert "export:a" in run.built
    project.assert_sound()


LIBRARY = """
import os, random
print("library", file=open(os.environ["LOADS"], "a"))
random.random()
try:
    import zoo  # the user's file has the name of a library's optional dependency
except ImportError:
    pass
"""
ZOO = '''
"""Two models."""
import os, random, sys, tempfile
import torch
from library import *
import helper

print("zoo", file=open(os.environ["LOADS"], "a"))
OFFSET = random.random() + len(sys.path)
WORK = tempfile.mkdtemp()

def build(width):
    assert not os.listdir(WORK), "another model has written here"
    open(f"{WORK}/weights", "w").close()
    layers = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Linear(width, 8))
    layers[1].bias.data += OFFSET
    return layers
'''


def test_the_factories_of_one_file_share_its_libraries_and_nothing_else(project, tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    (site / "library.py").write_text(LIBRARY)
    project.env["PYTHONPATH"] += os.pathsep + str(site)
    loads = tmp_path / "loads"
    project.env["LOADS"] = str(loads)
    project.write("zoo.py", ZOO)
    project.write("helper.py", "import os\nprint('helper', file=open(os.environ['LOADS'], 'a'))")
    models = {name: torch_model("zoo.py:build") for name in "ab"}
    for width, model in enumerate(models.values(), 2):
        model["torch"]["args"] = {"width": width}
    project.spec(models, targets={"ada": ADA})
    run = project.make("--until", "onnx")
    assert sorted(loads.read_text().split()) == ["helper", "helper", "library", "zoo", "zoo"]

    name = next(name for name in models if f"export:{name}" in forked(run))
    alone = project.clone(tmp_path / "alone", tmp_path / "other cache")
    alone.env |= {key: project.env[key] for key in ("PYTHONPATH", "LOADS")}
    alone.spec({name: models[name]}, targets={"ada": ADA})
    alone.make("--until", "onnx")
    assert results(alone, name) == results(project, name)
