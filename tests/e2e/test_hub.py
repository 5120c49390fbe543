"""Hub revisions, against a fake hub on loopback; and, when slow tests are asked for, the real models."""

import json
import shutil

import pytest

from tests.project import REPO, Project
from tests.servers import http_server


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


@pytest.mark.slow
def test_the_pretrained_example(tmp_path):
    project = Project(REPO / "examples/pretrained", tmp_path / "cache").clone(tmp_path / "project")
    assert len([name for name in project.make().built if name.startswith("engine:")]) == 8
    assert not project.make(env={"HF_HUB_OFFLINE": "1"}).built
    assert "export:minilm" in project.make("-B", "minilm:fp32", "--until", "onnx", env={"HF_HUB_OFFLINE": "1"}).built
