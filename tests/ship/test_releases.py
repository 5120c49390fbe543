"""Releases through a real registry, and what goes wrong on the way."""

import copy
import hashlib
import json
import shutil
import subprocess

import pytest

from enginebuild.commands.pull import pull
from enginebuild.commands.push import push
from enginebuild.errors import Error
from tests.models import linear
from tests.project import REPO, base_install, wait_until
from tests.ship.conftest import BIG, MODELS, TARGETS, Recorder

ENGINE = "m/m.fp16.ada.engine"


def locked_files(project):
    """The digest of each file of the locked engines and Triton models."""
    entries = [
        record["manifest"] for record in json.loads((project / "engines.lock").read_text())["artifacts"].values()
    ]
    served = [entry for entry in entries if entry["kind"] != "onnx"]
    return {
        path: digest for entry in served for path, digest in {entry["path"]: entry["sha256"], **entry["beside"]}.items()
    }


def published(project):
    return {path: project.digest(f"build/{path}") for path in locked_files(project)}


def test_two_releases_and_a_rollback(released, ci, host, registry, tmp_path):
    python = base_install(tmp_path / "bare")

    def deploy(release, tag):
        for name in ("engines.yaml", "engines.lock"):
            shutil.copy(release / name, host / name)
        shutil.rmtree(host.cache, ignore_errors=True)
        command = [python, "-m", "enginebuild", "pull", "--remote", registry.url(f"engines:{tag}")]
        return subprocess.run(command, cwd=host.root, env={**host.env, "PYTHONPATH": str(REPO)}, capture_output=True)

    first = ci.run("push", registry.url("engines:v1"), "--require-checked", "--json").json
    assert all(layer["uploaded"] for layer in first["layers"])
    assert deploy(released, "v1").returncode == 0
    first_files = published(host)
    assert first_files == locked_files(released)

    ci.write("m.onnx", linear(1))
    models = copy.deepcopy(MODELS)
    models["m"]["targets"]["ada"]["triton"] |= {"version": 2, "keep": 2}
    ci.spec(models, targets=TARGETS)
    assert "m.onnx changed" in ci.run("push", registry.url("engines:v2"), code=1).err
    ci.run("lock", env={"CUDA_VISIBLE_DEVICES": ""})
    changes = ci.run("diff", released / "engines.lock", "--json").json["artifacts"]
    changed = {each["path"] for each in changes if each["status"] != "unchanged" and each["kind"] != "onnx"}
    before = len(registry.uploads())
    second = ci.run("push", registry.url("engines:v2"), "--json").json
    assert {layer["path"] for layer in second["layers"] if layer["uploaded"]} == {*changed, "manifest.json"}
    assert [layer["path"] for layer in second["layers"] if not layer["uploaded"]] == [BIG]
    new = {layer["digest"] for layer in second["layers"]} - {layer["digest"] for layer in first["layers"]}
    config = json.loads(registry.crane("manifest", "@/engines:v2"))["config"]["digest"]
    wait_until(lambda: config in registry.uploads())
    assert sorted(registry.uploads()[before:]) == sorted([*new, config])

    wrong_tag = deploy(ci, "v1")
    assert wrong_tag.returncode == 1
    assert b"check that the image was pushed from this lock file" in wrong_tag.stderr
    assert {path: host.digest(f"build/{path}") for path in first_files} == first_files
    assert deploy(ci, "v2").returncode == 0
    assert published(host) == locked_files(ci)
    assert published(host)["triton/ada/m/1/model.plan"] == first_files[ENGINE] != published(host)[ENGINE]

    assert deploy(released, "v1").returncode == 0
    assert published(host) == first_files
    assert not (host / "build/triton/ada/m/2").exists()
    host.assert_sound()


def test_crane_reads_back_an_ordinary_image(ci, registry, call, released):
    pushed = call(push, ci, registry.url(), None)
    assert b"PASS" in registry.crane("validate", "--remote", "@/engines:v1")
    assert registry.crane("digest", "@/engines:v1").decode().strip() == pushed.image.digest
    files = registry.files("engines:v1")
    listed = json.loads(files.pop("models/manifest.json"))["artifacts"]
    found = {name.removeprefix("models/"): hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert found == locked_files(ci)
    assert "triton/ada/m/config.pbtxt" in found
    assert listed == [{**each, "spec": "engines.yaml"} for each in released.manifest.values() if each["kind"] != "onnx"]

    manifest = json.loads(registry.crane("manifest", "@/engines:v1"))
    annotations = {layer["annotations"]["enginebuild.path"]: layer["annotations"] for layer in manifest["layers"]}
    assert list(annotations) == [*(entry["path"] for entry in listed), "manifest.json"]
    builder = f"tensorrt-rtx {released.manifest[ENGINE]['builder_version']}"
    assert [annotations[ENGINE][f"enginebuild.{key}"] for key in ("gpu", "builder", "precision")] == [
        "sm89",
        builder,
        "fp16",
    ]
    assert manifest["annotations"]["enginebuild.gpu"] == "portable; sm86; sm89"


def test_the_same_lock_gives_the_same_digest_on_another_machine(ci, host, registry, call):
    first = call(push, ci, registry.url(), None)
    second = call(push, host, registry.url("mirror/engines:other"), None, remote=registry.url())
    assert second.image.digest == first.image.digest
    assert not any(layer.uploaded for layer in call(push, ci, registry.url(), None).layers)


def test_goals_choose_the_layers_and_a_digest_names_an_image(ci, host, registry, call):
    pushed = call(push, ci, registry.url(), None, goals=["m"], targets=["ampere"])
    assert [layer.path for layer in pushed.layers] == ["m/m.fp16.ampere.engine", "manifest.json"]
    with pytest.raises(Error, match="with this goal"):
        call(pull, host, False, remote=f"oci://{pushed.image.name}")
    assert not (host / "build").exists()
    call(pull, host, False, remote=f"oci://{pushed.image.name}", targets=["ampere"])
    host.assert_sound()


def test_nothing_is_pushed_without_every_engine_or_a_required_check(ci, host, registry, call):
    with pytest.raises(Error, match="it is not in the cache, and no remote is set"):
        call(push, host, registry.url(), None)
    with pytest.raises(Error, match="was never run on a GPU"):
        call(push, ci, registry.url(), None, require_verified=True)
    assert registry.uploads() == []


@pytest.mark.parametrize("blow", ["registry killed", "Ctrl-C"])
@pytest.mark.plain
def test_an_interrupted_push_leaves_the_tag(ci, registry, call, blow):
    old = call(push, ci, registry.url(), None, goals=["m"]).image.digest

    def strike(done, total):
        if done > 1 << 20 and blow == "Ctrl-C":
            raise KeyboardInterrupt
        if done > 1 << 20:
            registry.kill()

    with pytest.raises(KeyboardInterrupt if blow == "Ctrl-C" else Error) as failure:
        call(push, ci, registry.url(), None, listener=Recorder(strike))
    if blow == "registry killed":
        assert f"can't push to {registry.host}/engines:v1" in str(failure.value)
        registry.start()
    assert registry.crane("digest", "@/engines:v1").decode().strip() == old
    assert call(push, ci, registry.url(), None).image.digest != old
    assert b"PASS" in registry.crane("validate", "--remote", "@/engines:v1")


@pytest.mark.plain
def test_a_registry_killed_during_a_pull_publishes_nothing(ci, host, registry, call):
    call(push, ci, registry.url(), None)
    killer = Recorder(lambda done, total: registry.kill() if total > 1 << 20 else None)
    with pytest.raises(Error, match=r"can't restore .*can't use the remote oci://"):
        call(pull, host, False, remote=registry.url(), listener=killer)
    assert not (host / "build").exists()
    registry.start()
    call(pull, host, False, remote=registry.url())
    assert published(host) == locked_files(ci)


@pytest.mark.parametrize("place", ["engine", "tar header", "config"])
def test_a_flipped_byte_publishes_nothing(ci, host, registry, call, place):
    pushed = call(push, ci, registry.url(), None, goals=["m"])
    digest = next(layer.digest for layer in pushed.layers if layer.path == "m/m.fp16.ampere.engine")
    if place == "config":
        digest = json.loads(registry.blob(pushed.image.digest).read_bytes())["config"]["digest"]
    data = bytearray(registry.blob(digest).read_bytes())
    data[len(data) // 2 if place == "engine" else 30] ^= 1
    registry.blob(digest).write_bytes(data)
    heard = Recorder()
    with pytest.raises(Error, match="can't restore"):
        call(pull, host, False, remote=registry.url(), goals=["m"], listener=heard)
    assert ("is damaged" if place == "tar header" else "is corrupt") in " ".join(heard.warnings)
    assert not (host / "build").exists()


def test_a_mistyped_tag_is_named(host, registry, call):
    with pytest.raises(Error, match="the registry has no such image"):
        call(pull, host, False, remote=registry.url("engines:v9"))
