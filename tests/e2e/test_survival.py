"""After any accident the next build is right, with no cleaning up by hand."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.models import ADA, AMPERE, hooked, linear, onnx_model, simple
from tests.project import Project, linux_only, wait_until

pytestmark = pytest.mark.plain


@pytest.fixture(scope="module")
def origin(shared):
    simple(shared, precisions=["fp16"]).make()
    return shared


@pytest.fixture
def warm(origin, tmp_path):
    """A fresh checkout, with its own copy of a full cache."""
    shutil.copytree(origin.cache, tmp_path / "cache")
    return origin.clone(tmp_path / "clone", tmp_path / "cache")


def blob(project, digest):
    return project.cache / "blobs" / digest[:2] / digest


def test_a_truncated_engine_is_built_again_and_nothing_else(origin, warm):
    os.truncate(blob(warm, origin.manifest["m/m.fp16.ada.engine"]["sha256"]), 10)
    assert warm.make("--no-check").built == {"engine:m:fp16:ada"}
    warm.assert_sound()


def test_with_every_blob_damaged_all_is_built_again(warm):
    for path in warm.cache.glob("blobs/*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert {"prepare:m", "convert:m:fp16", "engine:m:fp16:ada"} <= warm.make().built
    warm.assert_sound()


def test_verify_finds_and_removes_a_flipped_byte(origin, warm):
    path = blob(warm, origin.manifest["m/m.fp16.onnx"]["sha256"])
    path.write_bytes(b"x" + path.read_bytes()[1:])
    assert warm.run("cache", "verify", "--json", code=1).json["damaged"] == [path.name]
    warm.run("cache", "verify")


def test_a_corrupt_database_costs_a_warning(warm):
    warm.make()
    for path in warm.cache.glob("records-*/cache.db*"):
        path.write_bytes(random.Random(0).randbytes(8192))
    run = warm.make()
    assert "damaged" in run.err
    assert not run.built
    assert "damaged" not in warm.make().err


def test_a_pickle_in_the_database_is_never_loaded(warm):
    payload = f"cos\nmkdir\n(V{warm / 'ran'}\ntR.".encode()
    with sqlite3.connect(next(warm.cache.glob("records-*/cache.db"))) as database:
        assert database.execute("UPDATE Cache SET mode = 4, value = ?", [payload]).rowcount
    warm.make("--until", "onnx", "--no-check")
    assert not (warm / "ran").exists()


def test_outputs_outlive_the_cache(warm):
    warm.make()
    shutil.rmtree(warm.cache)
    assert not warm.make("--no-check").built
    warm.spec({"m": onnx_model(precisions=["fp16"])}, targets={"ada": ADA, "ampere": AMPERE})
    assert warm.make("--no-check").built == {"engine:m:fp16:ampere"}


def test_gc_keeps_to_its_limits_and_drops_the_oldest_first(warm):
    def size():
        return warm.run("cache", "info", "--json").json["size"]

    old = size()
    assert warm.run("cache", "gc", "--max-age", "1d", "--json").json["files"] == 0
    simple(warm, seed=1, precisions=["fp16"]).make()
    new = size() - old
    warm.run("cache", "gc", "--max-size", new)
    assert size() == new
    shutil.rmtree(warm / "build")
    assert not warm.make().built
    warm.run("cache", "gc", "--max-age", "0s")
    assert size() == 0


def test_gc_is_safe_beside_a_running_build(project):
    process = simple(project, precisions=["fp32", "fp16"]).start("make")
    while process.poll() is None:
        project.run("cache", "gc", "--max-size", "0")
    assert process.returncode == 0, process.communicate()
    assert process.communicate()[1].count("built    engine") == 2
    project.assert_sound()


def test_four_builds_at_once_run_each_step_once(project, tmp_path):
    hooked(project, ["time.sleep(1)"])
    checkouts = [project, project, project.clone(tmp_path / "b"), project.clone(tmp_path / "c")]
    processes = [checkout.start("make", "--no-check") for checkout in checkouts]
    printed = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * 4, printed
    assert (printed.count("built    prepare:m"), printed.count("built    engine:m")) == (1, 1)
    assert len({checkout.digest("build/m/m.fp32.ada.engine") for checkout in checkouts}) == 1
    project.assert_sound()


@linux_only
def test_a_killed_build_leaves_no_lock_and_no_litter(project, tmp_path):
    marker = tmp_path / "started"
    hooked(project, [f"if os.system('test -e {marker} || ! touch {marker}'): time.sleep(1000)"])
    process = project.start("make")
    wait_until(marker.exists)
    process.kill()
    process.communicate()
    project.make()
    assert not list(project.cache.glob("work/*"))


@linux_only
@pytest.mark.parametrize("full", ["cache", "project/build"])
def test_a_full_disk(project, tmp_path, full):
    simple(project).write("m.onnx", linear(width=512))
    (tmp_path / full).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", tmp_path / full]).returncode:
        pytest.skip("can't mount a small disk here")
    try:
        run = project.run("make", "--no-check", code=1)
        assert "space" in run.err
        assert "Traceback" not in run.err
        subprocess.run(["mount", "-o", "remount,size=100m", tmp_path / full], check=True)
        project.make("--no-check")
        project.assert_sound()
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / full], check=True)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    project = Project(folder / "project", folder / "cache")
    project.write("model.py", """
        from torch import nn

        def build():
            pairs = [(nn.Linear(4096, 4096), nn.LayerNorm(4096)) for _ in range(36)]
            return nn.Sequential(*(part for pair in pairs for part in pair))
    """)  # fmt: skip
    project.python("import model, torch; torch.save(model.build().state_dict(), 'weights.pt')")
    torch = {"factory": "model.py:build", "weights": "weights.pt"}
    model = {"torch": torch, "inputs": {"x": [1, 4096]}, "precisions": ["fp32", "fp16"]}
    project.spec({"m": model}, targets={"ada": ADA})
    return project


def peak_memory(project):
    """Of the hungriest process of a build, as a multiple of the checkpoint's size."""
    process = project.start("make", "-j1", stdout=sys.stdout, stderr=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    size = (project / "weights.pt").stat().st_size
    if status or size <= 2**31:
        pytest.fail(f"status {status}, with {size:,} bytes")
    print(f"peak memory: {usage.ru_maxrss * 1024 / size:.2f} x {size / 1e9:.2f} GB")
    return usage.ru_maxrss * 1024 / size


@pytest.mark.slow
@linux_only
def test_a_model_over_2_gb_takes_under_three_times_its_size(large):
    assert peak_memory(large) < 3
    large.assert_sound()
    assert large.manifest["m/m.fp32.ada.engine"]["size"] > 2**31
