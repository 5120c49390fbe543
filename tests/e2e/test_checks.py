"""The CPU check through the real command."""

from tests.precision.bench import mlp, model
from tests.precision.test_mend import measured

ONNX = ("--until", "onnx")


def spec(project, **settings):
    net = {"onnx": "net.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "precisions": ["fp16"]}
    project.spec({"net": {**net, **settings}})


def test_a_changed_tolerance_measures_nothing_again(project):
    project.write("net.onnx", mlp())
    spec(project)
    project.make(*ONNX)
    check = project.manifest["net/net.fp16.onnx"]["check"]
    assert (check["status"], check["inputs"]) == ("passed", "random")
    spec(project, tolerance={"fp16": {"y": 2 * check["errors"]["y"]}})
    assert project.make(*ONNX).built == set()


def test_an_overflow_that_onnxruntime_would_hide_is_seen_and_mended(project):
    project.write("net.onnx", measured("overflow"))
    spec(project)
    assert "mend:net:fp16" in project.make(*ONNX).built
    assert project.manifest["net/net.fp16.onnx"]["kept"] == ["b", "c"]


def test_the_users_measure_decides(project):
    project.write("net.onnx", mlp())
    project.write("checks.py", "def strict(expected, actual):\n    return {'boxes': 0.5}\n")
    spec(project, precisions=["fp32"], compare="checks.py:strict")
    assert "boxes" in project.make(*ONNX, code=1).error


def test_a_graph_with_a_plugin_is_unchecked(project):
    project.write("net.onnx", model("(float[batch, 4] x) => (float[batch, 4] y) { y = acme.Thing(x) }"))
    spec(project)
    project.make(*ONNX)
    check = project.manifest["net/net.fp16.onnx"]["check"]
    assert check["status"] == "unchecked"
    assert "Thing" in check["reason"]
