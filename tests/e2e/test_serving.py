"""Releases on their way to a serving host: what is uploaded, what the host holds, and Triton's earlier versions."""

import json
import os
import shutil

import pytest

from enginebuild.outputs.lock import Lock
from enginebuild.store import files
from enginebuild.store.remotes.remote import Remote
from tests import tritonserver
from tests.models import ADA, linear, onnx_model
from tests.project import Project, linux_only

pytestmark = linux_only

ENGINE = "build/m/m.fp16.ada.engine"
TRITON = "build/triton/ada/m"


def release(project, version, seed=None, keep=2, width=8):
    project.write("m.onnx", linear(version if seed is None else seed, width))
    model = onnx_model(precisions=["fp16"], triton={"version": version, "keep": keep})
    project.spec({"m": model}, targets={"ada": ADA}, remote="../remote")


@pytest.fixture(scope="module")
def origin(shared):
    """It has locked versions 1 to 3. `releases/N` has the spec, the lock file and the engine of each."""
    for version in (1, 2, 3):
        release(shared, version)
        shared.last = shared.run("lock")
        (shared / f"releases/{version}").mkdir(parents=True)
        for name in ("engines.yaml", "engines.lock", ENGINE):
            shutil.copy(shared / name, shared / f"releases/{version}")
    return shared


class Host(Project):
    def __init__(self, origin, folder):
        super().__init__(folder / "host", folder / "cache")
        self.origin = origin
        self.env["ENGINEBUILD_REMOTE"] = str(origin / "../remote")

    def pull(self, version, *flags, **options):
        for name in ("engines.yaml", "engines.lock"):
            shutil.copy(self.origin / f"releases/{version}/{name}", self.root)
        return self.run("pull", *flags, **options)

    def copies(self, version):
        """How many files of their own have a release's engine, in the output folder and the cache."""
        content = engine_of(self.origin, version)
        paths = (path for path in self.root.parent.rglob("*") if path.is_file() and path.read_bytes() == content)
        return len({path.stat().st_ino for path in paths})


@pytest.fixture
def host(origin, tmp_path):
    return Host(origin, tmp_path)


@pytest.fixture
def hard_links(tmp_path):
    (tmp_path / "probe").write_text("x")
    if files.reflink(tmp_path / "probe", tmp_path / "reflink"):
        pytest.skip("this disk has reflinks, whose sharing can't be seen")


def engine_of(origin, version):
    return (origin / f"releases/{version}/m.fp16.ada.engine").read_bytes()


def versions(project):
    return {int(path.parent.name): path.read_bytes() for path in (project / TRITON).glob("*/model.plan")}


def uploaded(remote):
    timing = set(Remote(str(remote), True, pytest.fail).read("timing.json").values())
    return {path.name for path in remote.glob("v1/blobs/*/*")} - timing


def test_lock_uploads_what_is_pulled_and_the_rest_on_request(origin, tmp_path):
    project = origin.clone(tmp_path / "project")
    needed = Lock.read(project / "engines.lock").blobs()
    project.run("lock")
    assert uploaded(tmp_path / "remote") == needed
    project.run("lock", "--upload-all")
    assert uploaded(tmp_path / "remote") > needed


def test_a_command_that_only_reads_does_not_create_a_mistyped_remote(origin, host, tmp_path):
    shutil.copytree(origin.cache / "timing", host.cache / "timing")  # a build would have something to upload
    assert "there is no such folder" in host.pull(1, "--remote", "../typo", code=1).err
    host.run("make", "--from", "onnx", "--remote", "../typo", code=1)
    assert not (tmp_path / "typo").exists()


def test_a_host_holds_each_engine_once_through_a_release_and_a_rollback(origin, host, hard_links):
    host.pull(2)
    assert (host.copies(1), host.copies(2)) == (1, 1)
    assert "nothing to do" in host.pull(2).out
    assert "kept build/triton/ada/m/2/model.plan as an earlier version" in host.pull(3).out
    assert versions(host) == {2: engine_of(origin, 2), 3: engine_of(origin, 3)}
    assert (host.copies(1), host.copies(2), host.copies(3)) == (1, 1, 1)
    host.pull(2, "--remote", "")
    assert versions(host) == {1: engine_of(origin, 1), 2: engine_of(origin, 2)}
    assert (host / ENGINE).read_bytes() == engine_of(origin, 2)
    host.assert_sound()


def test_writing_into_a_shared_file_is_seen_under_both_names_and_undone(origin, host, hard_links):
    host.pull(1)
    assert not (host / ENGINE).stat().st_mode & 0o222
    before = (host / ENGINE).stat()
    (host / ENGINE).chmod(0o644)
    with (host / ENGINE).open("r+b") as file:
        file.write(b"edit")
    os.utime(host / ENGINE, ns=(before.st_atime_ns, before.st_mtime_ns))
    standing = [each for each in host.run("status", "--json").json["artifacts"] if each["path"].endswith(("e", "n"))]
    assert [(each["status"], each["up_to_date"]) for each in standing] == [("stale", False)] * 2
    assert "no remote is set" in host.pull(1, "--remote", "", code=1).err
    assert "had been edited" in host.pull(1).out
    host.assert_sound()
    assert host.copies(1) == 1


@pytest.mark.parametrize("name", [ENGINE, f"{TRITON}/1/model.plan"])
def test_replacing_one_name_leaves_the_other_which_then_restores_it(origin, host, hard_links, name):
    host.pull(1)
    host.write("mine", b"mine").replace(host / name)
    assert host.copies(1) == 1
    host.pull(1, "--remote", "")
    host.assert_sound()
    assert (host / ENGINE).samefile(host / TRITON / "1/model.plan")
    assert b"mine" in [path.read_bytes() for path in (host / "build/.enginebuild/edited").rglob("*") if path.is_file()]


def test_a_pulled_file_is_known_as_ours_after_the_manifest_is_lost(host):
    host.pull(1)
    (host / "build/manifest.json").unlink()
    host.pull(3)
    host.assert_sound()
    assert sorted(versions(host)) == [2, 3]


def test_pull_leaves_a_builders_cache_whole(origin, tmp_path):
    project = origin.clone(tmp_path / "project")
    blobs = set(origin.cache.glob("blobs/*/*"))
    project.run("pull", "--remote", origin / "../remote")
    assert set(origin.cache.glob("blobs/*/*")) == blobs


def test_triton_is_told_to_load_the_kept_versions(origin):
    assert versions(origin) == {2: engine_of(origin, 2), 3: engine_of(origin, 3)}
    assert "num_versions: 2" in (origin / TRITON / "config.pbtxt").read_text()
    assert "removed" not in origin.last.out
    origin.run("make", "-q")
    if tritonserver.SERVER.exists():
        assert tritonserver.rejections(origin / "build/triton/ada") == {}


def test_a_new_version_is_one_change_in_diff(origin):
    artifacts = origin.run("diff", "releases/2/engines.lock", "--json").json["artifacts"]
    (triton,) = (each for each in artifacts if each["kind"] == "triton")
    texts = [reason["text"] for reason in triton["reasons"]]
    assert texts == ["m.onnx changed", "triton.version: 2 -> 3", "earlier versions: [1] -> [2]"]


@pytest.mark.slow
def test_a_version_that_was_only_built_does_not_displace_a_locked_one(origin, tmp_path):
    project = origin.clone(tmp_path / "project")
    for version in (4, 5):
        release(project, version, seed=1)
        project.make()
    assert sorted(versions(project)) == [4, 5]
    project.run("lock")
    assert versions(project)[3] == engine_of(origin, 3)
    assert sorted(versions(project)) == [3, 5]
    release(project, 5, seed=1, keep=1)
    project.run("lock")
    assert sorted(versions(project)) == [5]
    assert "keep" not in json.dumps(json.loads((project / "engines.lock").read_text())["values"])


@pytest.mark.slow
def test_a_version_that_the_new_config_does_not_fit_is_dropped(origin, tmp_path):
    project = origin.clone(tmp_path / "project")
    release(project, 4, width=16)
    assert "version 3 is not kept beside version 4: they would share a config.pbtxt" in project.make("--no-check").err
    assert sorted(versions(project)) == [4]
