"""Installed outside the checkout, as users would install it, it builds the example."""

import subprocess
import sys

import pytest

from tests.project import REPO, Project


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_builds_the_example(tmp_path, origin):
    source = f"git+file://localhost{REPO}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, REPO], check=True)
        source = next(tmp_path.glob("*.whl")).as_uri()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = ["install", "--quiet", "--constraint", REPO / "constraints.txt", f"enginebuild[torch,rtx] @ {source}"]
    subprocess.run([tmp_path / "venv/bin/pip", *install], check=True)
    project = Project(REPO / "examples", tmp_path / "cache").clone(tmp_path / "project")
    del project.env["PYTHONPATH"]
    subprocess.run([tmp_path / "venv/bin/enginebuild", "make"], cwd=project.root, env=project.env, check=True)
    assert sum(entry["kind"] == "engine" for entry in project.manifest.values()) == 6
    project.assert_sound()
