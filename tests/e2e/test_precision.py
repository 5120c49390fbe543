"""Precisions through the real command."""

import numpy as np

from tests.precision.bench import TOLERANCE, mlp, rand
from tests.precision.test_mend import fragile

PROFILES = {"default": {"batch": [1, 2, 4]}}


def spec(project, source, **settings):
    project.write("net.onnx", source)
    for index in range(2):
        np.savez(project / f"sample{index}.npz", x=rand(4, 64, seed=index))
    targets = {name: {"builder": "tensorrt-rtx", "gpu": gpu} for name, gpu in (("a", "sm89"), ("b", "sm120"))}
    net = {"onnx": "net.onnx", "profiles": PROFILES, "calibration": "*.npz", **settings}
    project.spec({"net": net}, targets=targets)


def test_every_precision_builds_and_calibration_is_shared(project):
    spec(project, mlp(), precisions=list(TOLERANCE))
    run = project.make()
    assert [name for name in run.built if name.startswith("calibrate")] == ["calibrate:net"]
    for precision, tolerance in TOLERANCE.items():
        for target in "ab":
            check = project.manifest[f"net/net.{precision}.{target}.engine"]["check"]
            assert (check["status"], check["inputs"]) == ("passed", "real")
            assert check["errors"]["y"] < tolerance


def test_a_new_calibration_file_reaches_only_what_is_calibrated(project):
    spec(project, mlp(), precisions=["fp16", "int8"])
    project.make("--until", "onnx", "--no-check")
    np.savez(project / "more.npz", x=3 * rand(4, 64, seed=9))
    run = project.make("--until", "onnx", "--no-check")
    assert run.built == {"calibrate:net", "convert:net:int8"}
    assert run.steps["convert:net:int8"]["reasons"] == ["more.npz is a new input"]


def test_a_miss_is_mended_and_reported(project):
    spec(project, fragile(), precisions=["int8"])
    assert "mend:net:int8" in project.make("--until", "onnx").built
    artifact = project.manifest["net/net.int8.onnx"]
    assert (artifact["kept"], artifact["share"]) == (["h2"], 0.75)


def test_a_miss_that_cannot_be_mended_lists_the_nodes_and_publishes_nothing(project):
    spec(project, mlp(), precisions=["int8"], tolerance={"int8": 0.003})
    error = project.make("--until", "onnx", code=1).error
    assert "under 50% of the weights in int8" in error
    assert "h0: " in error
    assert not (project / "build/net/net.int8.onnx").exists()


def test_a_generator_is_tracked_and_its_bad_data_named(project):
    script = "import numpy as np\ndef data():\n    yield {{'x': np.random.default_rng(0).normal(size=(8, {}))}}\n"
    spec(project, mlp(), precisions=["int8"], calibration="feed.py:data")
    project.write("feed.py", script.format(64))
    project.make("--until", "onnx")
    project.write("feed.py", script.format(640))
    assert "sample 1 of feed.py:data: 'x' has shape [8, 640]" in project.make("--until", "onnx", code=1).error
