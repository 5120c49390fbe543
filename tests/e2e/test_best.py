"""`precisions: [best]`, `budget`, and the warning of a slow quantised engine.

The graphs, the checks on the CPU and the builder are real. The GPU is a FAKE, which has figures for each variant.
tests/gpu/test_best.py runs a search on a real one.
"""

import json
import os

import numpy as np
import pytest

from tests.models import ADA
from tests.precision.bench import mlp, rand

ENGINE = "m/m.best.ada.engine"
TUNE = "tune:m:best:ada"

FAKE_GPU = """
import json, os, sys
if "FAKE_FIGURES" in os.environ:
    from enginebuild.common import gpu
    figures = json.loads(os.environ["FAKE_FIGURES"])
    name = figures.get("gpu", "NVIDIA L4")
    gpu.visible = lambda: [gpu.Gpu(os.environ["FAKE_UUID"], name, 89, 7424, 24, "580.0", "13.0")]
    if "enginebuild.core.worker" in " ".join(sys.orig_argv):
        from enginebuild.errors import StepError
        from enginebuild.steps import bench, race, verify

        def of(context):
            variant = context.get("kernels") or context["precision"]
            found = {"ms": 9.0, "error": 0.001, **figures.get(variant, {})}
            if "fails" in found:
                raise MemoryError if found["fails"] == "memory" else StepError(found["fails"])
            return found

        def run_verify(job):
            found = of(job.context)
            timed = {"sizes": {"batch": 2}, "median_ms": found["ms"], "memory": 1 << 20}
            latency = {} if job.params.get("untimed") else dict.fromkeys(job.context["profile_names"], timed)
            errors = {"y": found["error"]}
            return {"errors": errors, "worst": {"y": "batch=1"}, "problems": [], "cases": 1, "latency": latency}

        def run_race(job):
            figures = [of(each)["ms"] for each in job.context["contestants"]]
            by_size = zip(*(ms if isinstance(ms, list) else [ms] * len(job.params["sizes"]) for ms in figures))
            return {"turns": [{"leader_ms": [one] * 4, "challenger_ms": [other] * 4} for one, other in by_size]}

        verify.run = run_verify
        bench.run = lambda job: {"latency": run_verify(job)["latency"]}
        race.run = run_race
"""


def gpu(**figures):
    """The environment of a machine with a GPU. `fp16_exact=1` is that variant's latency; any other takes 9 ms."""
    by_name = {key.replace("_", "."): {"ms": it} if isinstance(it, int | float) else it for key, it in figures.items()}
    return {"FAKE_FIGURES": json.dumps(by_name), "FAKE_UUID": f"GPU-fake-{os.getpid()}"}


def set_up(project, **keys):
    m = {"onnx": "m.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "precisions": ["best"], "samples": "x.npz"}
    project.spec({"m": {**m, "tune": {"precisions": ["fp16"]}, "options": {"level": 3}, **keys}}, targets={"ada": ADA})


@pytest.fixture(autouse=True)
def small_model(project, tmp_path):
    project.write("m.onnx", mlp())
    np.savez(project / "x.npz", x=rand(4, 64))
    set_up(project)
    project.run_at_start(FAKE_GPU, tmp_path / "site")


def chosen(project):
    return project.manifest[ENGINE]["chosen"]["name"]


def verdicts(project):
    return {each["name"]: each["verdict"] for each in project.manifest[ENGINE]["tried"]}


def test_the_fastest_accurate_variant_is_published_and_every_loser_has_its_reason(project):
    set_up(project, tune={}, options={}, calibration="x.npz", tolerance={"best": 0.1}, triton=True)
    env = gpu(
        fp16=2,
        fp16_exact=1.5,
        int8_exact=1,
        fp8_exact={"fails": "no kernel for this"},
    )
    text = project.run("make", env=env).text
    assert verdicts(project) == {
        "fp16": "slower",
        "fp16.exact": "slower",
        "int8.exact": "chosen",
        "fp8.exact": "failed",
        "int4.exact": "inaccurate",
        "int8.exact.qdq-layers": "tie",
        "fp16.exact.level5": "tie",
    }
    for words in ("m:best:ada is int8.exact", "1.50 times as slow as int8.exact", "no kernel for this", "not mended"):
        assert words in text
    entry = project.manifest[ENGINE]
    assert entry["profiles"] == {"default": {"batch": [1, 2, 4]}, "default-exact": {"batch": [2, 2, 2]}}
    assert (entry["verified"], entry["onnx_sha256"]) == (True, project.digest("build/m/m.best.onnx"))
    assert project.digest("build/triton/ada/m/1/model.plan") == entry["sha256"]
    project.assert_sound()
    project.assert_nothing_to_do(env=env)
    project.assert_nothing_to_do()
    project.run("make", "-q", env=env)
    project.run("report", "-o", "report.html", env=env)
    page = (project / "report.html").read_text()
    assert "error against latency" in page
    assert "no kernel for this" in page


def test_a_bolder_variant_must_win_by_more_than_the_noise(project):
    project.make(env=gpu(fp16=1, fp16_exact=0.99))
    assert verdicts(project) == {"fp16": "chosen", "fp16.exact": "tie"}


def test_a_gain_in_one_profile_outweighs_a_loss_in_another_unless_that_is_slower_than_fp16(project):
    profiles = {"online": {"batch": [1, 1, 2]}, "bulk": {"batch": [2, 4, 4]}}
    set_up(project, profiles=profiles, tune={"precisions": ["fp16", "bf16", "int4"]}, tolerance={"best": 0.5})
    figures = {"fp16": [2, 10], "fp16_exact": [1, 8], "bf16_exact": [1.1, 6], "int4_exact": [2.2, 1]}
    project.make(env=gpu(**{name: {"ms": ms} for name, ms in figures.items()}))
    assert chosen(project) == "bf16.exact"
    assert project.manifest[ENGINE]["tried"][-1]["reason"] == "1.10 times as slow as fp16 in the profile online"


def test_a_graph_that_misses_is_mended_once_it_has_shown_its_speed(project):
    set_up(project, tune={"precisions": ["fp16", "int4"]}, tolerance={"fp16": 0.11})
    run = project.make(env=gpu(fp16=2, int4_exact=1))
    assert "mend:m:best.int4" in run.built
    assert chosen(project) == "int4.exact"
    assert project.manifest[ENGINE]["kept"]
    assert project.manifest[ENGINE]["check"]["errors"]["y"] <= 0.11


def test_it_falls_back_on_wider_types_or_says_why_nothing_passes(project):
    set_up(project, tune={}, tolerance={"best": 1e-5})
    wrong = {"error": 0.5}
    figures = dict.fromkeys(["fp16", "fp16_exact", "bf16_exact", "int4_exact"], wrong)
    project.make(env=gpu(**figures, fp32_exact={"error": 0}))
    assert chosen(project) == "fp32.exact"
    error = project.make("-B", env=gpu(**figures, fp32_exact=wrong), code=1).error
    assert "no variant of the model is fit to publish" in error
    assert "fp32.exact: inaccurate" in error
    assert not project.manifest[ENGINE]["up_to_date"]


def test_with_no_gpu_and_no_choice_it_is_unavailable(project):
    set_up(project, precisions=["fp16", "best"])
    assert "No choice is cached" in project.make("-k", code=1).error
    assert "--no-check was given" in project.make("--no-check", "m:best", env=gpu(), code=1).error
    skipped = project.make("--skip-unavailable").steps["engine:m:best:ada"]
    assert (skipped["status"], skipped["reasons"][0][:19]) == ("skipped", "`best` is chosen by")
    assert f"not yet locked: {ENGINE}\nskipped m:best:ada: `best` is chosen by" in project.run("lock").text
    locked = (project / "engines.lock").read_text()
    assert "No choice is cached" in project.run("lock", "m:best", "--skip-unavailable", code=1).err
    assert (project / "engines.lock").read_text() == locked
    assert set(project.manifest) == {"m/m.fp16.onnx", "m/m.fp16.ada.engine", "m/m.best.onnx"}
    statuses = {each["path"]: each["status"] for each in project.run("status", "--json", code=None).json["artifacts"]}
    assert statuses[f"build/{ENGINE}"] == "unavailable"


def test_each_model_of_gpu_has_its_choice_until_the_lock_pins_one(project, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    on_l4 = gpu(fp16_exact=1)
    on_l40 = gpu(gpu="NVIDIA L40", fp16=1)
    project.make(*remote, env=on_l4)
    without_gpu = project.clone(tmp_path / "cpu", tmp_path / "cpu-cache")
    assert without_gpu.make(*remote).built == set()
    assert without_gpu.manifest[ENGINE]["sha256"] == project.manifest[ENGINE]["sha256"]

    project.make(env=on_l40)
    assert chosen(project) == "fp16"
    assert project.run("lock", "--json", *remote, env=on_l4).built == set()
    assert chosen(project) == "fp16.exact"
    locked = (project / "engines.lock").read_text()
    project.run("lock", *remote, env=on_l4)
    assert (project / "engines.lock").read_text() == locked

    other = project.clone(tmp_path / "other", tmp_path / "other-cache")
    other.env = project.env | {"ENGINEBUILD_CACHE_DIR": str(other.cache)}
    assert not {step for step in other.make(env=on_l40).built if step.startswith(("race", "tune"))}
    assert chosen(other) == "fp16.exact"
    host = project.clone(tmp_path / "host", tmp_path / "host-cache")
    host.run("pull", *remote)
    assert host.manifest[ENGINE]["tried"] == project.manifest[ENGINE]["tried"]
    set_up(project, tune={"minutes": 1})
    assert "`tune` changed" in project.run("lock", "--check", code=1).text


def test_a_gpu_runner_searches_from_the_locked_graph(project, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    project.run("lock", "--until", "onnx", *remote)
    runner = project.clone(tmp_path / "runner", tmp_path / "runner-cache")
    runner.env = project.env | {"ENGINEBUILD_CACHE_DIR": str(runner.cache)}
    (runner / "m.onnx").unlink()
    runner.run("lock", "--from", "onnx", *remote, env=gpu(fp16_exact=1))
    assert chosen(runner) == "fp16.exact"


def test_new_weights_try_the_last_winner_even_with_no_time(project):
    set_up(project, tune={"precisions": ["fp16", "bf16"]})
    env = gpu(bf16_exact=1)
    project.make(env=env)
    project.write("m.onnx", mlp(w0=rand(64, 64, seed=5, scale=0.2)))
    set_up(project, tune={"precisions": ["fp16", "bf16"], "minutes": 0})
    project.make(env=env)
    assert list(verdicts(project).items()) == [
        ("bf16.exact", "chosen"),
        ("fp16", "slower"),
        ("fp16.exact", "out of time"),
        ("fp16.exact.attention", "out of time"),
    ]


def test_a_choice_that_misses_on_new_samples_is_made_again(project):
    project.make(env=gpu(fp16_exact=1))
    np.savez(project / "x.npz", x=rand(4, 64, seed=1))
    assert TUNE not in project.make(env=gpu(fp16_exact=1)).built
    np.savez(project / "x.npz", x=rand(4, 64, seed=2))
    env = gpu(fp16_exact={"ms": 1, "error": 3})
    assert TUNE in project.make(env=env).built
    assert verdicts(project) == {"fp16.exact": "inaccurate", "fp16": "chosen"}
    project.assert_nothing_to_do(env=env)


def test_a_fault_of_the_machine_decides_nothing(project):
    assert "memory" in project.make("-k", env=gpu(fp16_exact={"fails": "memory"}), code=1).error
    project.make(env=gpu(fp16_exact=1))
    assert chosen(project) == "fp16.exact"


def test_a_variant_over_the_budget_loses(project):
    set_up(project, budget={"latency": "2ms"})
    project.make(env=gpu(fp16=2.01, fp16_exact=2))
    assert verdicts(project) == {"fp16": "over budget", "fp16.exact": "chosen"}


def test_a_budget_fails_an_engine_without_building_it_again(project):
    env = gpu(fp16=1.5)
    set_up(project, precisions=["fp16"], budget={"latency": "1500us", "size": "1MiB", "memory": "1MiB"})
    assert "its latency and memory could not be held against the `budget`" in project.run("make").text
    assert "budget" not in project.run("make", env=env).text
    set_up(project, precisions=["fp16"], budget={"latency": "1ms", "size": "1KiB", "memory": "1023KiB"})
    for run in (project.make(env=env, code=1), project.make(code=1)):
        assert run.built == set()
        for words in ("is 1.5 ms, and may be 1 ms", "and may be 1.0 KiB", "is 1.0 MiB, and may be 1023.0 KiB"):
            assert words in run.error
    assert not project.manifest["m/m.fp16.ada.engine"]["up_to_date"]


def test_a_quantised_engine_that_is_no_faster_than_fp16_is_a_warning_in_every_build(project):
    set_up(project, precisions=["fp16", "int8", "int4"], calibration="x.npz")
    env = gpu(fp16=1, int8=1.25, int4=0.5)
    for run in (project.make(env=env), project.make("m:int8", "m:int4")):
        (warning,) = run.steps["engine:m:int8:ada"]["warnings"]
        assert "int8 is no faster than fp16 on the NVIDIA L4: 1.25 ms against 1 ms" in warning
        assert warning in run.err
        assert run.steps["engine:m:int4:ada"]["warnings"] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budget": {"latency": 2}}, "write it like 2ms"),
        ({"budget": {"size": 0}}, "greater than 0"),
        ({"tune": {"precisions": ["best"]}}, "tune.precisions"),
        ({"tune": {"precisions": ["int8"]}}, "int8 needs real inputs"),
    ],
)
def test_mistakes_in_the_spec(project, keys, message):
    set_up(project, **keys)
    assert message in project.run("validate", code=2).text
