"""`diff`, the report's section and `--require-checked`, on lock files that `lock` wrote."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.diff.conftest import ENGINE, GRAPH, OLD_LOCK
from tests.models import simple
from tests.project import Project


def write_project(project, seed=0, tolerance=0.05):
    simple(project, seed, precisions=["fp16"], samples="data/*.npz", tolerance=tolerance, triton=True)
    (project / "data").mkdir(exist_ok=True)
    for index in range(2):
        np.savez(project / f"data/{index}.npz", x=np.random.default_rng(index).standard_normal((4, 8), np.float32))


def git(project, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *words], cwd=project.root, check=True, capture_output=True)


@pytest.fixture(scope="module")
def origin(shared):
    """The spec is in a folder of a repository. HEAD has the first release, and the checkout has the second."""
    project = Project(shared / "models", shared.cache)
    git(shared, "init")
    git(shared, "commit", "--allow-empty", "-m", "start")
    write_project(project)
    project.run("lock")
    shutil.copy(project / "engines.lock", shared / "first.lock")
    git(project, "add", "engines.lock")
    git(project, "commit", "-m", "first")
    write_project(project, seed=1, tolerance=0.9)
    project.run("lock")
    return project


def by_path(run):
    return {each["path"]: each for each in run.json["artifacts"]}


def test_two_releases_by_their_lock_files_alone(origin, project):
    shutil.copy(origin / "../first.lock", project / "a.lock")
    shutil.copy(origin / "engines.lock", project / "b.lock")
    engine = by_path(project.run("diff", "a.lock", "b.lock", "--json"))[ENGINE]
    assert [(each["kind"], each["subject"], each["old"], each["new"]) for each in engine["reasons"]] == [
        ("weights", "m.onnx", None, None),
        ("spec", "tolerance", 0.05, 0.9),
    ]
    assert engine["alerts"] == [{"kind": "bound", "text": "the tolerance of y was loosened from 0.05 to 0.9"}]
    error, size = engine["measures"]
    assert error["new"] == origin.manifest[ENGINE]["check"]["errors"]["y"]
    assert size["new"] == origin.manifest[ENGINE]["size"]
    worse = ["a.lock", "b.lock"] if error["growth"] > 0 else ["b.lock", "a.lock"]
    assert "is past --max-error 0%" in project.run("diff", *worse, "--markdown", "--max-error", "0%", code=1).err
    assert not project.cache.exists()


def test_git_revisions(origin, shared):
    expected = origin.run("diff", "../first.lock", "--json").json
    assert origin.run("diff", "HEAD", "--json").json == expected
    assert shared.run("diff", "HEAD", "-f", "models/engines.yaml", "--json").json == expected
    assert shared.run("diff", "HEAD:models/engines.lock", "models/engines.lock", "--json").json == expected
    first = origin.run("diff", "HEAD^", "HEAD").out
    assert "3 added" in first
    assert "HEAD^ has no engines.lock" in first


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["typo.lock"], "typo.lock is neither a file nor a git revision"),
        (["engines.yaml"], "not a lock file (it is not JSON: Expecting value: line 1"),
        (["HEAD", "HEAD^"], "HEAD^ has no engines.lock"),
        (["HEAD:engines.lock"], "HEAD has no file engines.lock"),
        (["HEAD", "-f", "other.yaml"], "there is no other.lock"),
    ],
)
def test_a_mistake_exits_with_2_which_no_limit_does(origin, words, message):
    assert message in origin.run("diff", *words, code=2).err


def test_a_lock_file_of_release_91e2b92(origin):
    same = by_path(origin.run("diff", OLD_LOCK, "../first.lock", "--json"))[GRAPH]
    assert not [each for each in same["reasons"] if each["kind"] in ("spec", "data", "input")]
    assert not same["alerts"]
    run = origin.run("diff", OLD_LOCK)
    assert "tolerance: not recorded -> 0.9" in run.out
    assert "may have been loosened" in run.out
    assert "does not record the spec's tolerance" in run.out


def test_values_are_added_to_an_earlier_lock_file_and_survive_a_merge(origin, tmp_path):
    project = origin.clone(tmp_path / "project")
    document = json.loads((origin / "engines.lock").read_text())
    assert list(document.pop("values")["tolerance"].values()) == [{"*": 0.9}]
    for command in (["lock"], ["lock", "--merge", origin / "engines.lock"]):
        project.write("engines.lock", json.dumps(document))
        project.run("lock", "--check")
        project.run(*command)
        assert project.digest("engines.lock") == origin.digest("engines.lock")


def test_the_report_has_the_change_before_and_after_the_next_lock(origin, tmp_path):
    page = origin.run("report", "-o", "-").out
    assert "from the previous engines.lock to this build: 3 changed" in page
    assert "loosened from 0.05 to 0.9" in page
    with origin.edited("engines.lock", (origin / "../first.lock").read_bytes()):
        markdown = origin.run("report", "--markdown").out
    assert "from engines.lock to this build: 3 changed" in markdown
    assert "spec: tolerance: 0.05 -> 0.9" in markdown


def test_what_was_never_checked_is_a_warning_or_refused(origin, tmp_path):
    assert "never checked" not in origin.run("lock", "--check", "--require-checked").err
    project = origin.clone(tmp_path / "project")
    write_project(project, seed=2)
    project.run("lock", "--no-check", "--require-checked", code=1)
    assert project.digest("engines.lock") == origin.digest("engines.lock")
    assert ENGINE in project.run("lock", "--no-check", "--json").json["unchecked"]
    shutil.rmtree(project / "build")
    for command in (["lock", "--check"], ["pull"]):
        assert "never checked" in project.run(*command, "--require-checked", code=1).err
        assert not (project / "build").exists()
        assert "warning: these were never checked" in project.run(*command).err
