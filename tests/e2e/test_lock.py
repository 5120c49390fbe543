"""The lock file, and what is pulled by it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.models import ADA, AMPERE, hooked, linear, onnx_model
from tests.project import REPO, base_install

TARGETS = {"ada": ADA, "ampere": AMPERE}
ENGINE = "build/m/m.fp16.ada.engine"


def model(**keys):
    return {"m": onnx_model(precisions=["fp16"], graph={"surgery": "hook.py:edit"}, deps="data/*", **keys)}


@pytest.fixture(scope="module")
def origin(shared):
    shared.write("m.onnx", linear())
    shared.write("hook.py", "import helper\ndef edit(graph): pass")
    shared.write("helper.py", "X = 1")
    shared.write("data/a", "")
    shared.spec(model(), targets=TARGETS, remote="../remote")
    shared.run("lock")
    return shared


def strip(project):
    for name in ("m.onnx", "hook.py", "helper.py", "data/a"):
        (project / name).unlink()


def locked(project):
    return json.loads((project / "engines.lock").read_text())["artifacts"]


def test_it_is_sorted_stable_and_free_of_machine_paths(origin, checkout):
    text = (origin / "engines.lock").read_text()
    assert str(origin.root.parent) not in text
    assert sys.prefix not in text
    assert list(locked(origin)) == sorted(origin.manifest)
    assert set(locked(origin)["m/m.fp16.ada.engine"]["inputs"]) == {
        "code:helper.py",
        "code:hook.py",
        "file:data/a",
        "file:m.onnx",
    }
    assert not origin.make().having("restored")
    checkout.run("lock")
    assert (checkout / "engines.lock").read_text() == text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", linear(1), "m.onnx changed"),
        ("helper.py", "X = 2", "helper.py changed"),
        ("data/b", "", "data/b is a new input"),
    ],
)
def test_a_changed_input_is_drift(checkout, name, content, cause):
    checkout.write(name, content)
    for command in (["lock", "--check"], ["make", "--locked"], ["pull"]):
        assert cause in checkout.run(*command, code=1).err
    assert not (checkout / "build").exists()


def test_a_changed_spec_is_drift_for_the_artifacts_that_it_bears_on(checkout):
    retuned = {"ada": None, "ampere": {"profiles": {"online": {"batch": [1, 6, 8]}}}}
    checkout.spec(model(targets=retuned), targets=TARGETS, remote="../remote")
    drift = checkout.run("lock", "--check", "--json", code=1).json["drift"]
    assert drift == {"m/m.fp16.ampere.engine": ["`profiles` changed in the spec"]}
    checkout.run("pull", code=1)
    checkout.run("pull", "--target", "ada")


def test_a_wider_profile_is_drift_for_the_graph_too(checkout):
    wider = {"ada": None, "ampere": {"profiles": {"online": {"batch": [1, 4, 16]}}}}
    checkout.spec(model(targets=wider), targets=TARGETS, remote="../remote")
    drift = checkout.run("lock", "--check", "--json", code=1).json["drift"]
    assert "must be checked at other sizes" in drift["m/m.fp16.onnx"][0]


def test_comments_and_lfs_pointers_are_no_drift(checkout):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{checkout.digest('m.onnx')}\nsize 1\n"
    checkout.write("m.onnx", pointer)
    checkout.write("helper.py", "X = 1  # one")
    checkout.run("lock", "--check")


@pytest.mark.plain
def test_pull_needs_no_inputs_and_neither_torch_nor_tensorrt(origin, checkout, tmp_path):
    strip(checkout)
    python = base_install(tmp_path / "bare")
    command = [python, "-m", "enginebuild", "pull", "--target", "ada"]
    subprocess.run(command, cwd=checkout.root, env={**checkout.env, "PYTHONPATH": str(REPO)}, check=True)
    assert checkout.manifest == {"m/m.fp16.ada.engine": origin.manifest["m/m.fp16.ada.engine"]}
    checkout.assert_sound()
    assert "nothing to do" in checkout.run("pull", "--target", "ada").out

    def there(*args):
        options = {"cwd": checkout.root, "env": {**checkout.env, "PYTHONPATH": str(REPO)}, "text": True}
        return subprocess.run([python, "-m", "enginebuild", *args], capture_output=True, **options)

    assert "as engines.lock pins it" in there("status", "--target", "ada").stdout
    assert "only `pull` does without" in there("lock", "--check").stderr
    assert there("make").returncode == 1
    checkout.assert_sound()


def test_pull_places_nothing_unless_all_is_sound(origin, checkout, tmp_path):
    next(tmp_path.glob(f"remote/v1/blobs/*/{origin.digest(ENGINE)}")).write_bytes(b"other")
    assert "no sound copy" in checkout.run("pull", code=1).err
    assert not (checkout / "build").exists()


def test_a_lock_cannot_name_a_path_outside(checkout):
    document = json.loads((checkout / "engines.lock").read_text())
    entry = document["artifacts"]["m/m.fp16.ada.engine"]["manifest"]
    entry["beside"] = {"m/../../escaped": entry["sha256"]}
    checkout.write("engines.lock", json.dumps(document))
    assert "damaged" in checkout.run("pull", code=2).err
    assert not (checkout / "escaped").exists()


def test_the_locks_digest_outranks_a_local_record(origin, checkout, tmp_path):
    """So small an engine may come out the same twice, so the other runner's is this one with a byte more."""
    checkout.make()
    checkout.write("theirs", (checkout / ENGINE).read_bytes() + b"\0")
    theirs = checkout.digest("theirs")
    checkout.write(f"../remote/v1/blobs/{theirs[:2]}/{theirs}", (checkout / "theirs").read_bytes())
    checkout.write("engines.lock", (checkout / "engines.lock").read_text().replace(origin.digest(ENGINE), theirs))
    for flags in ([], ["--locked"]):
        shutil.rmtree(checkout / "build")
        assert not checkout.make("--no-check", *flags).built
        assert checkout.digest(ENGINE) == theirs
        checkout.assert_sound()


def test_runners_build_from_onnx_and_their_locks_merge(origin, checkout, tmp_path):
    targets = {**TARGETS, "turing": {**ADA, "gpu": "sm75"}, "blackwell": {**ADA, "gpu": "sm120"}}
    checkout.spec(model(), targets=targets, remote="../remote")
    for name in ("turing", "blackwell"):
        runner = checkout.clone(tmp_path / name, tmp_path / f"{name}-cache")
        strip(runner)
        run = runner.run("lock", "--from", "onnx", "--target", name, "--json")
        assert {step for step in run.built if not step.startswith(("verify", "reference"))} == {f"engine:m:fp16:{name}"}
        assert runner.manifest[f"m/m.fp16.{name}.engine"]["check"] == origin.manifest["m/m.fp16.onnx"]["check"]
    checkout.run("lock", "--check", code=1)
    checkout.run("lock", "--merge", "../turing/engines.lock", "../blackwell/engines.lock")
    checkout.run("lock", "--check")
    assert not checkout.make().built
    checkout.write("m.onnx", linear(1))
    assert "m.onnx changed" in checkout.run("make", "--from", "onnx", code=1).err


def test_pruning_keeps_what_the_given_locks_name(origin, checkout, tmp_path):
    shutil.copy(checkout / "engines.lock", tmp_path / "old.lock")
    checkout.write("m.onnx", linear(1))
    checkout.make("--no-check", "--target", "ada")
    dropped = checkout.digest(ENGINE)
    assert list(tmp_path.glob(f"remote/v1/blobs/*/{dropped}"))
    assert checkout.run("cache", "prune", "--keep", "engines.lock", "--max-age", "1h", "--json").json["files"] == 0
    checkout.write("engines.lock", '{"version": 1, "pins": {}, "artifacts": {}}')
    checkout.run("cache", "prune", "--keep", "engines.lock", "../old.lock")
    assert not list(tmp_path.glob(f"remote/v1/blobs/*/{dropped}"))
    rollback = origin.clone(tmp_path / "rollback", tmp_path / "rollback-cache")
    rollback.run("pull", "--onnx")
    assert rollback.manifest == origin.manifest


@pytest.mark.plain
def test_code_is_checked_where_it_is_not_installed(project):
    hooked(project, ["import net", "os.path.expanduser('~')", "try: import overrides", "except ImportError: pass"])
    project.write("src/net.py", "X = 1")
    path = os.pathsep.join([str(project / "src"), project.env["PYTHONPATH"]])
    assert "no remote is set" in project.run("lock", env={"PYTHONPATH": path}).out
    assert "uploaded" in project.run("lock", "--remote", "../remote", env={"PYTHONPATH": path}).out
    project.run("lock", "--check", env={"HOME": "/another/machine"})
    for name, cause in {"src/net.py": "src/net.py changed", "overrides.py": "overrides.py appeared"}.items():
        with project.edited(name, "X = 2"):
            assert cause in project.run("lock", "--check", code=1).err
