"""The contract of `make`: goals, flags, exit statuses, the JSON document and the manifest."""

import os

import onnx
import pytest
import tensorrt_rtx as trt

from enginebuild.common import gpu
from enginebuild.store import timing
from tests.models import ADA, AMPERE, BATCH, linear, onnx_model, simple
from tests.project import bare_python, linux_only


def two_models(project, targets=None):
    project.write("a.onnx", linear(1))
    project.write("b.onnx", linear(2))
    models = {"a": onnx_model("a.onnx", precisions=["fp32", "fp16"]), "b": onnx_model("b.onnx")}
    project.spec(models, targets=targets or {"ada": ADA, "ampere": AMPERE})
    return project


@pytest.fixture(scope="module")
def built(shared):
    shared.first = two_models(shared).make()
    return shared


def engines(run):
    return {name.removeprefix("engine:") for name in run.steps if name.startswith("engine:")}


def test_builds_the_matrix(built):
    assert engines(built.first) == {f"{m}:{t}" for m in ("a:fp32", "a:fp16", "b:fp32") for t in ("ada", "ampere")}
    step = built.first.steps["engine:a:fp16:ada"]
    assert step.items() >= {"kind": "engine", "model": "a", "precision": "fp16", "target": "ada", "error": None}.items()
    assert (step["status"], step["path"]) == ("built", "build/a/a.fp16.ada.engine")
    assert step["seconds"] > 0
    built.assert_sound()


def test_the_manifest_describes_each_artifact(built):
    entry = built.manifest["a/a.fp16.ada.engine"]
    assert (entry["builder"], entry["builder_version"], entry["gpu"]) == ("tensorrt-rtx", trt.__version__, "sm89")
    assert entry["size"] == (built / "build/a/a.fp16.ada.engine").stat().st_size
    assert entry["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}]
    assert entry["profiles"] == BATCH
    assert 0 < entry["check"]["errors"]["y"] < 0.02
    weights = onnx.load(built / "build/a/a.fp16.onnx").graph.initializer
    assert {weight.data_type for weight in weights} == {onnx.TensorProto.FLOAT16}


def test_a_second_run_does_nothing_and_says_so_in_a_line(built):
    assert {step["status"] for step in built.make().steps.values()} <= {"fresh", "skipped"}
    run = built.run("make")
    assert run.text.startswith("nothing to do: 6 engines up to date")
    assert run.text.count("\n") == 1
    assert built.run("make", "-q").text == ""


@pytest.mark.plain
def test_with_nothing_to_do_nothing_heavy_is_imported(built):
    log = built.run("make", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "enginebuild.core.scheduler" in imported
    assert not imported & {"hashlib", "datetime", "locale", "signal", "threading", "enginebuild.common.detection"}
    assert not imported & {"pydantic", "rich", "yaml", "diskcache", "numpy", "filelock", "subprocess", "dataclasses"}
    assert not imported & {"enginebuild.commands.status", "enginebuild.outputs.figures"}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["b"], {"b:fp32:ada", "b:fp32:ampere"}),
        (["a:fp16:am*", "b::ada"], {"a:fp16:ampere", "b:fp32:ada"}),
        (["*:fp32", "--target", "ada"], {"a:fp32:ada", "b:fp32:ada"}),
    ],
)
def test_goals_choose_engines(built, args, expected):
    assert engines(built.make(*args)) == expected


@pytest.mark.parametrize(
    "args", [["c"], ["b:fp16"], ["--target", "x"], ["a:fp16:ada:x"], ["-j", "0"], ["-f", "no.yaml"]]
)
def test_bad_usage_exits_with_2(built, args):
    assert "Traceback" not in built.run("make", *args, code=2).text


def test_the_spec_can_be_elsewhere(built):
    assert (
        built.make("-C", "..", "-f", "project/engines.yaml").steps["engine:b:fp32:ada"]["path"].startswith("project/")
    )


def test_dry_runs_change_nothing(built):
    before = (built / "build/manifest.json").read_bytes()
    with built.edited("b.onnx", linear(3)):
        built.run("make", "-q", code=1)
        built.run("make", "-q", "a")
        step = built.make("-n").steps["engine:b:fp32:ada"]
    assert (step["status"], step["reasons"]) == ("stale", ["b.onnx changed"])
    assert (built / "build/manifest.json").read_bytes() == before
    for name, content in [("engines.yaml", "models: 3"), ("b.onnx", None)]:
        with built.edited(name, content):
            built.run("make", "-q", code=2)


def test_a_change_rebuilds_one_model_and_a_new_target_only_its_engines(built, tmp_path):
    project = built.clone(tmp_path / "clone")
    assert not project.make().built
    project.write("b.onnx", linear(4))
    assert {name.split(":")[1] for name in project.make().built} == {"b"}
    project.write("engines.yaml", (project / "engines.yaml").read_text().replace("sm86", "sm120"))
    assert project.make().built == {"engine:a:fp32:ampere", "engine:a:fp16:ampere", "engine:b:fp32:ampere"}


def test_always_make_runs_everything_and_the_new_engine_stays(project):
    simple(project).make()
    first = project.make("-B")
    assert {"prepare:m", "engine:m:fp32:ada"} <= first.built
    digest = project.digest("build/m/m.fp32.ada.engine")
    assert not project.make().having("restored")
    assert project.digest("build/m/m.fp32.ada.engine") == digest


def test_a_failure_stops_the_build_unless_told_to_keep_going(project):
    two_models(project, {"ada": ADA}).write("a.onnx", b"not a graph")
    stopped = project.make("-j1", code=1)
    assert (stopped.json["ok"], stopped.having("failed"), stopped.built) == (False, {"prepare:a"}, set())
    going = project.make("-k", code=1)
    assert "engine:b:fp32:ada" in going.built
    assert going.steps["engine:a:fp16:ada"]["reasons"] == ["prepare:a failed"]


def test_a_failed_step_leaves_the_last_good_output_marked(project):
    simple(project).make()
    good = project.digest("build/m/m.fp32.ada.engine")
    with project.edited("m.onnx", None):
        assert "m.onnx does not exist" in project.make(code=1).error
        assert project.digest("build/m/m.fp32.ada.engine") == good
        assert not any(entry["up_to_date"] for entry in project.manifest.values())
        assert "failed" in project.run("status").out
    assert not project.make().built
    project.assert_sound()


def test_the_manifest_does_not_vouch_for_what_a_partial_build_left_behind(project):
    simple(project).make()
    project.write("m.onnx", linear(1))
    project.make("--until", "onnx")
    assert {path: entry["up_to_date"] for path, entry in project.manifest.items()} == {
        "m/m.fp32.onnx": True,
        "m/m.fp32.ada.engine": False,
    }


def test_a_target_that_cannot_be_built_fails_at_once_or_is_skipped(project):
    two_models(project, {"ada": ADA, "old": {**ADA, "version": "1.0"}})
    run = project.make(code=1)
    assert not run.built
    assert f"needs tensorrt-rtx 1.0, and {trt.__version__} is installed" in run.error
    run = project.make("b", "--skip-unavailable")
    assert run.steps["engine:b:fp32:old"]["status"] == "skipped"
    assert "engine:b:fp32:ada" in run.built
    project.make("--skip-unavailable", "--target", "old", code=1)
    assert not engines(project.make("b", "--until", "onnx"))


def test_without_a_gpu_nothing_is_verified(built):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    if built.manifest["b/b.fp32.ada.engine"]["verified"]:
        pytest.skip("a GPU has verified it")
    assert built.make(env=hidden).steps["verify:b:fp32:ada"]["status"] == "skipped"
    assert "not verified" in built.make("--require-verified", env=hidden, code=1).error
    built.make()


def test_a_dimension_without_a_range_gets_the_lines_to_write(project):
    error = simple(project, profiles={}).make(code=1).error
    assert "profiles:\n    default: {batch: [1, 4, 8]}" in error


def test_profiles_go_into_one_engine_and_a_fixed_dimension_is_static(project):
    project.write("m.onnx", linear())
    two = {"online": {"batch": [1, 2, 4]}, "bulk": {"batch": 32}}
    project.spec({"two": onnx_model(profiles=two), "one": onnx_model(profiles={"p": {"batch": 3}})})
    assert "builder auto is tensorrt" in project.make().err
    assert list(project.manifest["two/two.fp32.default.engine"]["profiles"]) == ["online", "bulk"]
    assert project.manifest["one/one.fp32.onnx"]["inputs"][0]["shape"] == [3, 8]


def test_the_python_api(built):
    printed = built.python("""
        import sys, enginebuild
        spec = enginebuild.load_spec("engines.yaml")
        build = enginebuild.make(spec, "b", target="ada")
        print(spec.models, build.ok, [step.status for step in build.steps if step.kind == "engine"])
        try:
            enginebuild.make(goals=["nothing"])
        except enginebuild.Error as error:
            print(error)
    """)
    assert printed.startswith("('a', 'b') True ['fresh']\nnothing matches 'nothing'")


@linux_only
def test_a_terminal_gets_a_live_view_with_the_builders_phases(project):
    import pty

    simple(project)
    ours, theirs = pty.openpty()
    process = project.start("make", env={"TERM": "xterm"}, stderr=theirs)
    os.close(theirs)
    seen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            seen += terminal.read(4096)
    assert "m.fp32.ada.engine  built" in process.communicate()[0]
    assert b"\x1b[?25l" in seen
    assert b"engine:m:fp32:ada" in seen


@pytest.mark.plain
def test_a_missing_extra_is_one_line_with_the_command(project, tmp_path):
    python, _ = bare_python(tmp_path / "bare")
    torch = {"torch": {"factory": "m.py:build"}, "inputs": {"x": [1]}, "python": str(python)}
    project.spec({"one": torch, "two": torch})
    failures = [line for line in project.run("make", code=1).err.splitlines() if "install" in line]
    assert len(failures) == 1
    assert 'pip install "enginebuild[torch]"' in failures[0]


@pytest.mark.parametrize("slow", "ab")
def test_the_longest_path_starts_first(project, slow):
    timing.record_durations(
        project.cache, next((card.identity for card in gpu.visible()), None), {f"convert:{slow}:fp32": 99}
    )
    printed = two_models(project).run("make", "-j1", "*:fp32", "--until", "onnx", "--no-check").err
    assert printed.startswith(f"started  prepare:{slow}")
