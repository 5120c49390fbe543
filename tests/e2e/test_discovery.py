"""Export finds its own inputs. One model reads in every way that it can; each test edits one thing."""

import os
import py_compile
import shutil
import zipfile

import numpy as np
import pytest
import yaml

from tests.models import ADA, torch_model
from tests.project import REPO, Project

pytestmark = pytest.mark.plain

MODEL = """
import json, os, pkgutil, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

import blocks
import editable
import installed

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "outside"))
try:
    import optional
except ImportError:
    pass


def build():
    from late import FACTOR
    import neighbour

    scale = FACTOR * neighbour.SCALE * json.loads(Path("config.json").read_text())["scale"]
    scale *= float(np.load("scale.npy"))
    scale *= json.loads((Path(__file__).resolve().parents[2] / "outside/more.json").read_text())
    scale *= float(os.environ.get("MODEL_SCALE", 1)) * len(os.listdir("parts")) * (1 + os.path.exists("override.json"))
    scale *= int(Path("latest").resolve().read_text()) * int(pkgutil.get_data("plugins", "gain"))
    scale *= len(list(pkgutil.iter_modules(["models/plugins"])))
    scale *= float(ThreadPoolExecutor().submit(np.loadtxt, "../outside/pooled.txt").result())
    sys.path.append("vendor.zip")
    import compiled, zipped

    if not os.path.exists("unpacked"):
        os.mkdir("unpacked")
        Path("unpacked/gain").write_text("1")
    scale *= compiled.GAIN * zipped.GAIN * int(Path("unpacked/gain").read_text())
    with safe_open("extra.safetensors", "pt") as file:
        scale *= float(file.get_tensor("scale"))
    return torch.nn.Sequential(blocks.Scaled(scale), installed.Layer())
"""
BLOCKS = """
import torch

class Scaled(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(8, 4)
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale + 1
"""
SECRET = "1.0000012345"
ONNX = ("--until", "onnx", "--no-check")


@pytest.fixture(scope="module")
def built(shared):
    files = {
        "models/net.py": MODEL,
        "models/blocks.py": BLOCKS,
        "models/late.py": "FACTOR = 2",
        "models/unused.py": "",
        "config.json": '{"scale": 3}',
        "parts/one": "",
        "epoch1": "1",
        "epoch2": "2",
        "models/plugins/__init__.py": "",
        "models/plugins/one.py": "",
        "models/plugins/gain": "1",
        "../outside/pooled.txt": "1",
        "gain.py": "GAIN = 1",
        "notes.txt": "",
        "hidden.txt": "",
        "../outside/neighbour.py": "SCALE = 1",
        "../outside/more.json": "1",
        "../source/editable.py": "VALUE = 1",
        "../site/installed.py": "import torch\nclass Layer(torch.nn.ReLU): pass",
        "../site/installed-1.0.dist-info/RECORD": "installed.py,,\n",
    }
    for name, content in files.items():
        shared.write(name, content)
    (shared / "latest").symlink_to("epoch1")
    py_compile.compile(shared / "gain.py", shared / "models/compiled.pyc")
    with zipfile.ZipFile(shared / "vendor.zip", "w") as archive:
        archive.write(shared / "gain.py", "zipped.py")
    np.save(shared / "scale.npy", np.float32(1))
    shared.python("""
        import torch, safetensors.torch
        safetensors.torch.save_file({"scale": torch.ones(())}, "extra.safetensors")
        torch.save({"0.weight": torch.ones(4, 8), "0.bias": torch.zeros(4)}, "weights.pt")
    """)
    model = torch_model("models/net.py:build", torch={"weights": "weights.pt"}, deps="hidden.txt", env="HIDDEN")
    shared.spec({"m": model}, targets={"ada": ADA})
    on_path = [str(shared.root.parent / name) for name in ("source", "site")]
    shared.env |= {"PYTHONPATH": os.pathsep.join([*on_path, shared.env["PYTHONPATH"]]), "MODEL_SCALE": SECRET}
    shared.make("--no-check")
    return shared


def why(project, **options):
    """Why the engine is stale; None if it is not."""
    step = project.make("-n", "--no-check", **options).steps["engine:m:fp32:ada"]
    return step["reasons"] if step["status"] == "stale" else None


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("models/net.py", MODEL + "x = 1", "models/net.py changed"),
        ("models/blocks.py", BLOCKS.replace("+ 1", "+ 2"), "models/blocks.py changed"),
        ("models/late.py", "FACTOR = 3", "models/late.py changed"),
        ("models/optional.py", "", "models/optional.py appeared"),
        ("models/late/__init__.py", "", "models/late/__init__.py appeared"),
        ("../site/optional.py", "", "optional.py appeared"),
        ("../outside/neighbour.py", "SCALE = 2", "../outside/neighbour.py changed"),
        ("../outside/more.json", "2", "../outside/more.json changed"),
        ("../source/editable.py", "VALUE = 2", "editable.py changed"),
        ("../site/installed.py", "import torch\nclass Layer(torch.nn.Tanh): pass", "installed.py changed"),
        ("config.json", '{"scale": 4}', "config.json changed"),
        ("config.json", None, "config.json was removed"),
        ("scale.npy", b"other", "scale.npy changed"),
        ("extra.safetensors", b"other", "extra.safetensors changed"),
        ("weights.pt", b"other", "weights.pt changed"),
        ("parts/two", "", "folder parts changed"),
        ("override.json", "{}", "override.json appeared"),
        ("epoch1", "3", "epoch1 changed"),
        ("models/plugins/gain", "2", "models/plugins/gain changed"),
        ("models/plugins/two.py", "", "folder models/plugins changed"),
        ("../outside/pooled.txt", "2", "../outside/pooled.txt changed"),
        ("vendor.zip", b"other", "vendor.zip changed"),
        ("models/compiled.pyc", b"other", "models/compiled.pyc changed"),
        ("unpacked/gain", "2", "unpacked/gain changed"),
        ("hidden.txt", "declared", "hidden.txt changed"),
    ],
)
def test_an_edit_is_seen_and_named(built, name, content, reason):
    with built.edited(name, content):
        assert why(built) == [reason]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("models/blocks.py", "# a comment\n" + BLOCKS.replace("(8, 4)", "(\n  8,\n  4,  # outputs\n)")),
        ("models/net.py", MODEL.replace('"scale"', "'scale'") + "# the end"),
        ("models/unused.py", "x = 1"),
        ("models/new.py", ""),
        ("notes.txt", "edited"),
        ("parts/one", "only its name was read"),
        ("config.json", '{"scale": 3}'),
    ],
)
def test_an_edit_that_cannot_matter_is_ignored(built, name, content):
    with built.edited(name, content):
        assert why(built) is None


def test_environment_variables(built):
    assert why(built, env={"MODEL_SCALE": "2"}) == ["environment variable MODEL_SCALE changed"]
    assert why(built, env={"HIDDEN": ""}) == ["environment variable HIDDEN was set"]
    assert why(built, env={"UNRELATED": "1", "OMP_NUM_THREADS": "1"}) is None
    stored = [path for folder in (built.cache, built / "build") for path in folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in stored)


def test_a_link_that_the_code_resolves(built):
    def point(target):
        (built / "latest").unlink()
        (built / "latest").symlink_to(target)
        return why(built)

    assert [point("epoch2"), point("epoch1")] == [["the link latest changed"], None]


def test_a_package_upgrade(built):
    old, new = (built / f"../site/installed-{version}.dist-info" for version in ("1.0", "1.1"))
    old.rename(new)
    reasons = why(built)
    new.rename(old)
    assert reasons == ["installed 1.0 -> 1.1"]


def test_an_edit_that_keeps_size_and_mtime(built):
    before = (built / "config.json").stat()
    assert why(built) is None
    with built.edited("config.json", '{"scale": 9}'):
        os.utime(built / "config.json", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert why(built) == ["config.json changed"]


def test_reordered_keys_a_wider_profile_and_new_samples_do_not_export(built):
    spec = yaml.safe_load((built / "engines.yaml").read_text())
    with built.edited("engines.yaml", yaml.safe_dump(spec, sort_keys=True, default_flow_style=True)):
        assert why(built) is None
    spec["models"]["m"] |= {"profiles": {"online": {"batch": [1, 4, 16]}}, "samples": "notes.txt"}
    with built.edited("engines.yaml", yaml.safe_dump(spec)):
        assert built.make("-n", "--no-check").having("stale") == {"engine:m:fp32:ada"}
        assert why(built) == ["profiles.online.batch: max 8 -> 16"]


def test_reasons_use_the_specs_names(built):
    spec = yaml.safe_load((built / "engines.yaml").read_text())
    spec["models"]["m"]["torch"]["key"] = "ema"
    spec["models"]["m"]["inputs"]["x"] |= {"shape": ["batch", 9], "range": [0, 1]}
    with built.edited("engines.yaml", yaml.safe_dump(spec)):
        assert {reason.partition(":")[0] for reason in why(built)} == {"torch.key", "inputs.x.shape", "inputs.x.range"}


def test_a_clone_runs_nothing_but_sees_its_own_neighbours(built, tmp_path):
    Project(built.root.parent / "outside", built.cache).clone(tmp_path / "outside")
    clone = built.clone(tmp_path / "project")
    clone.env = built.env
    with clone.edited("../outside/more.json", "5"):
        assert clone.make("-n", "--no-check").steps["export:m"]["source"] is None
    assert not clone.make("--no-check").built
    assert clone.digest("build/m/m.fp32.ada.engine") == built.digest("build/m/m.fp32.ada.engine")


def test_the_same_graph_stops_after_export_and_a_revert_restores(built):
    with built.edited("models/blocks.py", BLOCKS + "\nUNUSED = 1"):
        assert built.make("--no-check").built == {"export:m"}
    run = built.make("--no-check")
    assert (run.built, run.having("restored")) == (set(), {"export:m"})


def test_a_stale_pyc_hides_no_edit(built):
    before = built.digest("build/m/m.fp32.onnx")
    py_compile.compile(built / "models/late.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    with built.edited("models/late.py", "FACTOR = 5"):
        built.make(*ONNX)
        assert built.digest("build/m/m.fp32.onnx") != before
    built.make("--no-check")


def test_our_own_code_is_no_input_when_we_are_installed(project, tmp_path):
    """A .pt2 program is wrapped in a torch module of ours. An upgrade of enginebuild must not export it again."""
    site = tmp_path / "site-packages"
    shutil.copytree(REPO / "enginebuild", site / "enginebuild", ignore=shutil.ignore_patterns("__pycache__"))
    project.write(site / "enginebuild-1.0.dist-info/RECORD", "enginebuild/__init__.py,,\n")
    project.env["PYTHONPATH"] = os.pathsep.join([str(site), project.env["PYTHONPATH"]])
    project.python("""
        import torch
        torch.export.save(torch.export.export(torch.nn.Linear(8, 4), (torch.ones(2, 8),)), "m.pt2")
    """)
    project.spec({"m": {"torch": {"program": "m.pt2"}, "export": {"exporter": "torchscript"}}}, targets={"ada": ADA})
    assert "export:m" in project.make(*ONNX).built
    assert list(site.glob("enginebuild/pytorch/__pycache__/*"))  # so it was the installed copy that exported

    (site / "enginebuild-1.0.dist-info").rename(site / "enginebuild-1.1.dist-info")
    for path in site.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"\nUPGRADED = True\n")
    assert not project.make("-n", *ONNX).having("stale")
