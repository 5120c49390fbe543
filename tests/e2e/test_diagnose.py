import os

import onnx
import pytest

from enginebuild.commands.diagnose import FILES
from tests.surgery.workshop import model, noise

SECRET = noise(2, 2, 2, 2)


def chain(middle):
    before = "  ".join(f"a{i + 1} = Relu(a{i})" for i in range(3))
    text = f"(float[n, 2, 4, 4] a0) => (float[?, ?, ?, ?] y) {{ {before}  b = {middle}  y = Tanh(b) }}"
    return model(text, w=SECRET)


def diagnose(project, middle, *flags, code=0):
    project.write("m.onnx", chain(middle))
    project.spec({"m": {"onnx": "m.onnx", "profiles": {"default": {"n": [1, 2, 4]}}}})
    return project.run("diagnose", "m", *flags, code=code)


def test_a_refused_node_is_cut_out_and_reported(project):
    shown = diagnose(project, "acme.Warp(a3, w)", "--randomise").out
    assert "from 5 nodes to 1" in shown and "has no acme.Warp operator" in shown
    folder = project / "build/diagnosis/m.fp32.default"
    small = onnx.load(folder / "model.onnx").graph
    assert [node.op_type for node in small.node] == ["Warp"]
    assert not (onnx.numpy_helper.to_array(small.initializer[0]) == SECRET).any()
    report = (folder / "README.md").read_text()
    assert "--maxShapes=a3:4x2x4x4" in report and "- tensorrt" in report
    assert "Warp" in (folder / "build.log").read_text()
    assert {path.name for path in folder.iterdir()} == set(FILES)

    # A second diagnosis replaces the first, but not once the small graph is the model's source.
    diagnose(project, "acme.Warp(a3, w)")
    assert (onnx.numpy_helper.to_array(onnx.load(folder / "model.onnx").graph.initializer[0]) == SECRET).all()
    project.spec({"m": {"onnx": "build/diagnosis/m.fp32.default/model.onnx"}})
    assert "model.onnx is the spec or one of its inputs" in project.run("diagnose", code=1).err


def test_a_file_of_the_users_is_refused_before_any_step(project):
    readme = project.write("README.md", "mine")
    refusal = diagnose(project, "acme.Warp(a3, w)", "-o", ".", code=1).err
    assert refusal.startswith("enginebuild: README.md was not written by enginebuild")
    assert readme.read_text() == "mine"
    assert not (project / "model.onnx").exists()
    assert project.run("diagnose", "-o", "README.md", code=1).err.startswith("enginebuild: README.md is a file")


def test_a_failure_that_names_no_node_is_found_by_bisection(project):
    found = diagnose(project, "ConvTranspose<strides=[2, 2], dilations=[2, 2]>(a3, w)", "--json").json
    assert found["reproduced"] and len(found["nodes"]) == 1 and "ConvTranspose_b" in found["nodes"][0]


def test_a_graph_that_builds(project):
    assert "nothing to diagnose" in diagnose(project, "Neg(a3)").out
    assert not (project / "build/diagnosis").exists()


@pytest.mark.plain
def test_a_crash_is_hunted_like_a_refusal(project):
    """No graph is known to crash this builder, so the crash is a fake: any try with a Softsign aborts."""
    project.write(
        "fake/sitecustomize.py",
        """
        import os, pathlib, sys
        if "attempt.serve" in str(sys.orig_argv) and b"Softsign" in pathlib.Path(sys.orig_argv[-2]).read_bytes():
            os.abort()
        """,
    )
    project.env["PYTHONPATH"] += os.pathsep + str(project / "fake")
    found = diagnose(project, "Softsign(a3)", "--json").json
    assert "crashed" in found["failure"] and len(found["nodes"]) == 1 and "Softsign_b" in found["nodes"][0]
