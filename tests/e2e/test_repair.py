"""Repairs through the real command. tests/surgery has each kind of fault."""

import numpy as np
import yaml

from tests.project import REPO
from tests.surgery.workshop import model, run

PROFILES = {"default": {"n": [1, 2, 4]}}
ENGINE = "m/m.fp32.default.engine"


def test_repairs_are_checked_and_reported(project):
    text = """(float[n, 1, 8, 8] x) => (float[n, 1, 3, 3] y) {
        g = com.microsoft.Gelu(x)  y = Resize<mode="linear", antialias=1, axes=[2, 3]>(g, "", "", size) }"""
    project.write("m.onnx", model(text, 18, size=[3, 3]))
    project.spec({"m": {"onnx": "m.onnx", "profiles": PROFILES}})
    made = project.run("make")
    assert "onnxruntime_fusions" in made.text and "resize_antialias" in made.text
    engine, graph = project.manifest[ENGINE], project.manifest["m/m.fp32.onnx"]
    assert [rewrite["name"] for rewrite in graph["rewrites"]] == ["onnxruntime_fusions"]
    assert [rewrite["name"] for rewrite in engine["rewrites"]] == ["onnxruntime_fusions", "resize_antialias"]
    assert (engine["check"]["status"], engine["check"]["against"]) == ("passed", "source")


def test_the_setting_that_an_error_names_works(project):
    project.write("m.onnx", model("(float[n, 2, 2] x) => (float[n, 4] y) { y = Reshape(x, s) }", s=[1, 4]))
    project.spec({"m": {"onnx": "m.onnx", "profiles": PROFILES}})
    setting = yaml.safe_load(project.make(code=1).error.splitlines()[-1])
    project.spec({"m": {"onnx": "m.onnx", "profiles": PROFILES, **setting}})
    project.make()
    assert project.manifest[ENGINE]["check"]["against"] == "baseline"


def test_surgery_is_tracked_like_any_input(project):
    project.write("m.onnx", model("(float[2] x) => (float[2] y) { y = Relu(x) }"))
    project.write("edits.py", "from choice import OP\n\ndef swap(graph):\n    graph.nodes[0].op = OP\n")
    project.spec({"m": {"onnx": "m.onnx", "graph": {"surgery": "edits.py:swap"}}})
    for op, result in (("Neg", [1, -2]), ("Abs", [1, 2])):
        project.write("choice.py", f"OP = {op!r}")
        assert "prepare:m" in project.make("--until", "onnx").built
        assert run(project / "build/m/m.fp32.onnx", {"x": np.float32([-1, 2])})[0].tolist() == result
    assert not project.make("--until", "onnx").built


def test_the_surgery_in_the_manual(project):
    manual = (REPO / "docs/repairs.md").read_text(encoding="utf-8")
    project.write("edits.py", manual.split("```python\n")[1].split("```")[0])
    project.write("m.onnx", model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    project.spec({"m": {"onnx": "m.onnx", "profiles": PROFILES, "graph": {"surgery": ["edits.py:normalise"]}}})
    project.make()
    assert run(project / "build/m/m.fp32.onnx", {"pixels": np.uint8([0, 255])})[0].tolist() == [0, -1]
