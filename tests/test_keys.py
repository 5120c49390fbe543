"""No cache key changes by accident, and none stays the same when it should not.

A key that changes costs every user hours of builds. A key that stays when its step's code has changed gives them
stale graphs. docs/architecture.md says what to do when one of these tests fails.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest

from enginebuild.plan import kinds
from tests import models, tritonserver
from tests.keys import golden, revisions
from tests.project import REPO, Project

RELEASES = ["91e2b92", "0744e52", "456c175", "f57b6cf"]
"""The commits whose caches, lock files and remotes must keep giving the same engines."""


def test_keys_are_the_golden_ones(tmp_path, monkeypatch):
    found = golden.records(tmp_path, monkeypatch)
    if os.environ.get("UPDATE_KEYS"):
        golden.write(found)
    expected = json.loads(golden.GOLDEN.read_text("utf-8"))
    new = [json.loads(json.dumps(record)) for key, record in found.items() if key not in expected]
    gone = [record for key, record in expected.items() if key not in found]
    assert new == gone, "these steps have other keys, so every user would run them again"
    assert found.keys() == expected.keys(), "the same records now hash to other keys"


def test_the_golden_keys_cover_every_kind_that_has_a_key():
    covered = {record["function"] for record in json.loads(golden.GOLDEN.read_text("utf-8")).values()}
    assert set(kinds.KINDS) - covered == {"absorb", "describe"}  # which run outside any build


def test_the_code_of_each_kind_is_what_its_revision_stands_for():
    changes = revisions.unconfirmed()
    lines = [f"{kind}: {', '.join(changed)}" for kind, changed in changes.items()]
    assert not changes, "\n".join([*lines, "", revisions.__doc__])


def test_the_table_has_the_revisions_that_keys_get():
    used = {name: kind.revision for name, kind in kinds.KINDS.items()} | {"tracer": kinds.TRACER_REVISION}
    assert {kind: entry["revision"] for kind, entry in revisions.current().items()} == used


@pytest.fixture
def copy(tmp_path):
    """A copy of the package to edit, with a table that is up to date."""
    shutil.copytree(REPO / "enginebuild", tmp_path / "enginebuild", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / revisions.TABLE).parent.mkdir(parents=True)
    revisions.confirm(repo=tmp_path)
    return tmp_path


def replace_in(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new, 1), "utf-8")


def test_a_changed_rewrite_is_unconfirmed_until_its_revision_is_raised(copy):
    before = revisions.current(copy)
    replace_in(copy / "enginebuild/surgery/families/norms.py", '"Mul"', '"Div"')
    changes = revisions.unconfirmed(copy)
    assert changes["prepare"] == changes["adapt"] == ["enginebuild.surgery.families.norms"]
    assert not changes.keys() & {"export", "convert", "verify"}

    revisions.confirm(["prepare"], copy)
    assert not revisions.unconfirmed(copy)
    after = revisions.current(copy)
    assert {kind for kind in after if after[kind]["revision"] != before[kind]["revision"]} == {"prepare"}
    assert after["prepare"]["revision"] == before["prepare"]["revision"] + 1


def test_comments_and_docstrings_need_no_confirming(copy):
    replace_in(copy / "enginebuild/surgery/families/norms.py", '"""', '# A comment.\n"""Other words. ')
    assert not revisions.unconfirmed(copy)


# What an earlier release stored. Engines are never checked in, so that release is taken from git, and run.

NEEDS_ADAPTING = """
<ir_version: 8, opset_import: ["": 18]>
g (float[batch, 1, 8, 8] x) => (float[batch, 1, 3, 3] y) <int64[2] size = {3, 3}> {
    y = Resize<mode="linear", antialias=1, axes=[2, 3]>(x, "", "", size)
}
"""


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """A project after `lock` by an earlier release, with its cache and its remote."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", request.param, "enginebuild"], cwd=REPO, capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's history: {archive.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "release", filter="data")
    project = Project(folder / "project", folder / "cache")
    project.write("m.onnx", models.linear())
    project.write("adapted.onnx", onnx.parser.parse_model(NEEDS_ADAPTING))
    project.write("model.py", "import torch\n\ndef build():\n    return torch.nn.Linear(8, 8)\n")
    np.savez(project / "samples.npz", x=np.random.default_rng(0).standard_normal((4, 8), np.float32))
    spec = {
        "m": models.onnx_model(precisions=["fp32", "fp16", "int8"], calibration="samples*.npz"),
        "adapted": models.onnx_model("adapted.onnx", triton=True),
        "torch": models.torch_model(),
    }
    project.spec(spec, targets={"ada": models.ADA})
    old = {"PYTHONPATH": os.pathsep.join([str(folder / "release"), project.env["PYTHONPATH"]])}
    steps = project.run("lock", "--json", "--remote", folder / "remote", env=old, plain=True).steps
    assert steps["adapt:adapted:fp32:ada"]["status"] == "built"
    which = [sys.executable, "-c", "import enginebuild; print(enginebuild.__file__)"]
    assert str(folder / "release") in subprocess.check_output(which, cwd=project.root, env=project.env | old, text=True)
    return project


def engines(project):
    return {path: entry["sha256"] for path, entry in project.manifest.items() if entry["kind"] != "onnx"}


@pytest.mark.parametrize("kept", ["output folder", "cache", "remote", "lock file"])
def test_what_a_release_stored_builds_no_engine(released, kept, tmp_path):
    project = released.clone(tmp_path / "project", tmp_path / "cache")
    flags = []
    if kept != "lock file":
        (project / "engines.lock").unlink()
    if kept in ("output folder", "cache"):
        shutil.copytree(released.cache, project.cache)
    if kept == "output folder":
        shutil.copytree(released / "build", project / "build")
    if kept in ("remote", "lock file"):
        shutil.copytree(released.root.parent / "remote", tmp_path / "remote")
        flags = ["--remote", tmp_path / "remote"]
    if kept == "lock file":  # so that only the lock file says which engine is which
        shutil.rmtree(tmp_path / "remote/v1/records")
    built = project.make(*flags).built
    # A lock file pins the engine of the adapted graph, and not the refusal of the first, which is asked for again.
    refused = {"engine:adapted:fp32:ada"} if kept == "lock file" else set()
    assert {name for name in built if name.startswith("engine:")} == refused
    assert engines(project) == engines(released)
    assert len(engines(project)) == 6
    project.assert_sound()
    project.run("make", "-q")
    if tritonserver.SERVER.exists():
        assert tritonserver.rejections(project / "build/triton/ada") == {}


def test_a_lock_file_of_a_release_still_checks_and_pulls(released, tmp_path):
    released.clone(tmp_path / "checkout", tmp_path / "cache").run("lock", "--check")
    host = Project(tmp_path / "host", tmp_path / "host-cache")
    for name in ("engines.yaml", "engines.lock"):
        shutil.copy(released / name, host.root)
    host.run("pull", "--remote", released.root.parent / "remote")
    assert engines(host) == engines(released)
    host.assert_sound()


def test_a_host_sees_that_a_record_of_a_release_was_made_from_older_samples(released, tmp_path):
    checkout = released.clone(tmp_path / "checkout", tmp_path / "cache")
    remote = shutil.copytree(released.root.parent / "remote", tmp_path / "remote")
    np.savez(checkout / "samples.npz", x=np.ones((4, 8), np.float32))
    checkout.run("lock", "m:fp32", "--remote", remote)
    (checkout / "samples.npz").unlink()
    refusal = checkout.run("pull", "m:int8", "--remote", remote, code=1).err
    assert re.search(r"older (samples\.npz|set of samples\*\.npz)", refusal)  # 91e2b92 listed each file
    checkout.run("pull", "m:fp32", "--remote", remote)
