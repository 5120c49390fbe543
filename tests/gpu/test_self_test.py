"""`doctor --self-test`: on the real GPU, with the real RTX and no GPU, and on a fake machine that has faults."""

import getpass
import json
import os
import shutil
from pathlib import Path

import pytest

from enginebuild.cli import dispatch
from enginebuild.commands import self_test
from enginebuild.commands.self_test import privacy
from enginebuild.commands.self_test.workspace import Workspace
from enginebuild.common import gpu, precisions
from enginebuild.common.builders import CLASSIC, RTX
from enginebuild.common.gpu import Gpu
from enginebuild.core import toolchain
from tests.trt import fake
from tests.trt.fake import rtx as fake_rtx

STAGES = ("build", "verify", "load")
CACHE_CASES = {CLASSIC: "timing cache", RTX: "runtime cache"}

T4 = 'tests.trt.fake.nvml.CARDS["T4"] = ("Tesla T4", 75, 2560, 15360)\n'
"""A card without bf16 and fp8, which the fakes can't run."""

ONLY_FP32 = """
import sys
if "--self-test" in sys.orig_argv:
    from enginebuild.commands.self_test import trial
    trial.VARIANTS = [variant for variant in trial.VARIANTS if variant.precision == "fp32"]
"""

FORGETFUL_TIMING_CACHE = """
from tests.trt.fake.tensorrt import ITimingCache
serialize = ITimingCache.serialize
def forget(self):
    self._entries.clear()
    return serialize(self)
ITimingCache.serialize = forget
"""

FAULTY_LOADER = """
import os, sys
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    from enginebuild.trt.runtime import loader
    honest = loader.Engine.__call__
    def call(self, x):
        if x.ndim == 4:
            os.abort()
        return {"y": 1.5 * honest(self, x)["y"]}
    loader.Engine.__call__ = call
"""


def cases_of(findings, status):
    """The message of each case with this status, by builder and name."""
    return {(case["builder"], case["name"]): case["message"] for case in findings["cases"] if case["status"] == status}


@pytest.fixture
def fake_machine(project, tmp_path):
    """Two fake T4s and both fake builders. Returns a function that adds code to the start of every process."""
    site = fake.site(tmp_path / "site")
    fake_rtx.site(site)
    project.env.pop("CUDA_VISIBLE_DEVICES", None)
    project.env["FAKE_GPUS"] = "T4,T4"
    project.env["PYTHONPATH"] = f"{site}{os.pathsep}{project.env['PYTHONPATH']}"

    def add(code):
        with (site / "sitecustomize.py").open("a") as file:
            file.write(code)

    add(T4)
    return add


@pytest.mark.gpu
def test_it_passes_on_the_real_gpu(project, builder):
    run = project.run("doctor", "--self-test", "--json", code=None)
    print(json.dumps(run.json, indent=1))
    assert cases_of(run.json, "failed") == {}
    assert run.code == 0
    passed = cases_of(run.json, "passed")
    card = gpu.visible()[0]
    for precision in precisions.PRECISIONS:
        if not precisions.unsupported(precision, card.sm):
            assert {(builder, f"{stage} dense {precision}") for stage in STAGES} <= passed.keys()
    assert (builder, "load conv fp16") in passed
    assert (builder, CACHE_CASES[builder]) in passed


@pytest.mark.plain
def test_without_a_gpu_rtx_builds_and_the_rest_is_skipped_and_nothing_is_left(project, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    for name in ("temporary", "remote", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "site/torch.py").write_text("import os\nos.abort()\n")
    project.write("engines.yaml", "not a spec")
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "TMPDIR": str(tmp_path / "temporary"),
        "ENGINEBUILD_REMOTE": str(tmp_path / "remote"),
        "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{project.env['PYTHONPATH']}",
    }
    findings = project.run("doctor", "--self-test", "--json", env=env).json

    assert findings["ok"]
    assert RTX in findings["versions"]
    passed = {name for _, name in cases_of(findings, "passed")}
    assert passed >= {"build dense fp32", "build dense fp16", "build dense bf16", "build conv fp16"}
    if not findings["versions"][RTX].startswith("1.4."):
        assert passed >= {"build dense int8", "build dense fp8", "build dense int4"}
    assert all(name.startswith("build ") for name in passed)
    skipped = cases_of(findings, "skipped")
    for name in ("verify dense fp16", "load dense fp16", "runtime cache"):
        assert skipped[RTX, name] == "no GPU here"

    assert not project.cache.exists()
    assert os.listdir(project.root) == ["engines.yaml"]
    assert os.listdir(tmp_path / "remote") == []
    assert list((tmp_path / "temporary").glob("enginebuild*")) == []


def test_on_a_fake_gpu_every_builder_passes_what_the_card_has(project, fake_machine):
    findings = project.run("doctor", "--self-test", "--json").json
    passed = cases_of(findings, "passed")
    skipped = cases_of(findings, "skipped")
    for builder, cache in CACHE_CASES.items():
        assert (builder, cache) in passed
        for stage in STAGES:
            for variant in ("dense fp32", "dense fp16", "dense int8", "dense int4", "conv fp32", "conv fp16"):
                assert (builder, f"{stage} {variant}") in passed
            assert "needs sm80" in skipped[builder, f"{stage} dense bf16"]
            assert "needs sm89" in skipped[builder, f"{stage} dense fp8"]
    assert (CLASSIC, "load conv int8") in passed
    assert "no int8 convolutions" in skipped[RTX, "build conv int8"]
    assert findings["gpus"][0].startswith("Tesla T4")
    (warning,) = findings["warnings"]
    assert "does not list the Tesla T4" in warning


def test_a_wrong_engine_fails_with_its_message_and_no_private_path(project, fake_machine, tmp_path):
    fake_machine(ONLY_FP32)
    shutil.rmtree(next((tmp_path / "site").glob("tensorrt-*.dist-info")))
    (tmp_path / "temporary").mkdir()
    run = project.run("doctor", "--self-test", code=1, env={"FAKE_FAULT": "off", "TMPDIR": str(tmp_path / "temporary")})
    assert f"failed: {RTX}: verify dense fp32\n    verify: the engine is wrong on Tesla T4" in run.out
    assert "skipped  verify dense fp32 failed" in run.out
    assert "2 passed, 2 failed, 4 skipped" in run.out
    assert "driver 580.1" in run.out
    assert str(tmp_path) not in run.text


def test_caches_that_do_not_work_fail(project, fake_machine):
    fake_machine(ONLY_FP32 + FORGETFUL_TIMING_CACHE)
    findings = project.run("doctor", "--self-test", "--json", code=1, env={"FAKE_RUNTIME_CACHE": "refused"}).json
    failed = cases_of(findings, "failed")
    assert failed.keys() == set(CACHE_CASES.items())
    assert "lacks a layer" in failed[CLASSIC, "timing cache"]
    assert "<temporary>" in failed[RTX, "runtime cache"]
    assert not findings["ok"]


@pytest.mark.plain
def test_a_wrong_output_or_a_crash_in_the_serving_process_fails_that_case(project, fake_machine, tmp_path):
    fake_machine(ONLY_FP32 + FAULTY_LOADER)
    shutil.rmtree(next((tmp_path / "site").glob("tensorrt-*.dist-info")))
    failed = cases_of(project.run("doctor", "--self-test", "--json", code=1).json, "failed")
    assert "the error is 0.5, over the tolerance" in failed[RTX, "load dense fp32"]
    assert "SIGABRT" in failed[RTX, "load conv fp32"]
    assert (RTX, "runtime cache") in failed


@pytest.mark.parametrize(
    ("packages", "expected"),
    [
        ({}, "no builder is installed"),
        ({RTX: "1.3.0"}, "too old"),
        ({RTX: "1.7.1"}, 'onnx is not installed: pip install "enginebuild[onnx]"'),
    ],
)
def test_an_installation_that_can_build_nothing_fails(monkeypatch, capsys, packages, expected):
    python = toolchain.own()
    python.packages = {name: (version, "") for name, version in packages.items()}
    monkeypatch.setattr(toolchain, "own", lambda: python)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", "mine")
    args = dispatch.parse(["doctor", "--self-test", "--json"])
    assert args.run(args) == 1
    (message,) = cases_of(json.loads(capsys.readouterr().out), "failed").values()
    assert expected in message
    assert os.environ["ENGINEBUILD_CACHE_DIR"] == "mine"


def test_a_bug_of_ours_is_a_failed_case(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(Workspace, "write_graphs", lambda self: 1 / 0)
    message = cases_of(self_test.run(), "failed")[RTX, "all"]
    assert "ZeroDivisionError" in message
    assert 'File "<enginebuild>' in message


def test_it_takes_no_spec(project):
    assert "leave out -f" in project.run("doctor", "--self-test", "-f", "engines.yaml", code=2).err


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('File "/home/ada/code/x.py"', 'File "~/code/x.py"'),
        ("/home/ada/tmp/test/project/m.onnx", "<temporary>/project/m.onnx"),
        ("/scratch/pytest-of-ada/x, ada_b, ada@lab7", "/scratch/pytest-of-<user>/x, <user>_b, <user>@<host>"),
        ("lab7.example.com: adapt failed", "<host>: adapt failed"),
        ("GPU-1234 refused hf_abcdefgh", "<gpu> refused <secret>"),
        ("at https://me:word@example.com/x", "at https://example.com/x"),
    ],
)
def test_messages_name_nobody(monkeypatch, message, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(privacy.platform, "node", lambda: "lab7.example.com")
    scrub = privacy.Scrubber(Path("/home/ada/tmp/test"), [Gpu("GPU-1234", "Card", 89, 1, 1, "580", "13.0")])
    assert scrub(message) == expected
