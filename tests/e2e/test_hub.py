"""Hub revisions, against a fake hub on loopback; and, when slow tests are asked for, the real models."""

import json
import shutil
from importlib.util import find_spec

import pytest

from tests.project import REPO, Project
from tests.servers import http_server

pytestmark = pytest.mark.plain


def test_a_revision_is_resolved_once(project, tmp_path):
    def commit(*args):
        project.run(*args, "--until", "onnx", code=1)  # the fake has no model to export
        journal = json.loads((project / "build/.enginebuild/journal.json").read_text())
        return journal["steps"]["fetch:m"]["result"]["facts"]["commit"]

    answer = "../hub/api/models/org/tiny/revision/main"
    project.write(answer, json.dumps({"id": "org/tiny", "sha": "a" * 40}))
    # A class that can't be imported ends the export before it looks for any weights.
    project.spec({"m": {"huggingface": {"repo": "org/tiny", "class": "os.Nothing"}, "inputs": {"x": [1]}}})
    with http_server(tmp_path / "hub") as (address, asked):
        project.env |= {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        assert commit("make") == "a" * 40
        project.write(answer, json.dumps({"id": "org/tiny", "sha": "b" * 40}))
        shutil.rmtree(project / "build")
        assert (commit("make"), sum("/revision/" in path for path in asked)) == ("a" * 40, 1)
        assert commit("lock", "--update") == "b" * 40


def test_a_mistyped_name_or_a_missing_library_gets_one_line(project, tmp_path):
    project.write("../hub/api/models/org/other/revision/main", "{}")
    with http_server(tmp_path / "hub") as (address, _):
        project.env |= {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        (line,) = project.run("init", "org/mistyped", code=2).text.splitlines()
    assert "org/mistyped is no folder here, and the hub offers no such model" in line
    if not find_spec("timm"):
        project.write("saved/config.json", '{"architecture": "resnet18"}')
        (line,) = project.run("init", "saved", code=None).text.splitlines()
        assert 'install "enginebuild[timm]"' in line
    assert not (project / "engines.yaml").exists()


def test_an_adapter_and_its_base_are_both_pinned(project, tmp_path):
    for name, commit in (("base", "a" * 40), ("adapter", "b" * 40)):
        project.write(f"../hub/api/models/org/{name}/revision/main", json.dumps({"id": f"org/{name}", "sha": commit}))
    source = {"repo": "org/base", "adapter": "org/adapter", "class": "os.Nothing"}
    project.spec({"m": {"huggingface": source, "inputs": {"x": [1]}}})
    with http_server(tmp_path / "hub") as (address, _):
        project.env |= {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        project.run("make", "-k", "--until", "onnx", code=1)  # the fake has no model to export
    steps = json.loads((project / "build/.enginebuild/journal.json").read_text())["steps"]
    assert [steps[name]["result"]["facts"]["commit"][0] for name in ("fetch:m", "fetch-adapter:m")] == ["a", "b"]


@pytest.mark.slow
def test_the_pretrained_example(tmp_path):
    project = Project(REPO / "examples/pretrained", tmp_path / "cache").clone(tmp_path / "project")
    assert len([name for name in project.make().built if name.startswith("engine:")]) == 8
    assert not project.make(env={"HF_HUB_OFFLINE": "1"}).built
    assert "export:minilm" in project.make("-B", "minilm:fp32", "--until", "onnx", env={"HF_HUB_OFFLINE": "1"}).built
