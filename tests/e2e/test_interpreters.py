"""One spec, two interpreters."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import tensorrt_rtx

from tests.models import ADA, linear, onnx_model
from tests.project import REPO, bare_python

pytestmark = pytest.mark.plain

OLD = REPO / ".tools/rtx-1.4/bin/python"


@pytest.mark.skipif(not OLD.exists(), reason="needs tensorrt-rtx 1.4 in .tools/rtx-1.4, which .ci/run installs")
def test_two_versions_of_the_builder(project):
    project.write("m.onnx", linear())
    project.spec({"m": onnx_model()}, targets={"new": ADA, "old": {**ADA, "version": "1.4", "python": str(OLD)}})
    assert {"engine:m:fp32:new", "engine:m:fp32:old"} <= project.make("--no-check").built
    versions = [project.manifest[f"m/m.fp32.{target}.engine"]["builder_version"] for target in ("new", "old")]
    assert versions == [tensorrt_rtx.__version__, "1.4.0.76"]
    assert not project.make("--no-check").built


def test_each_model_gets_its_own_interpreters_packages(project, tmp_path):
    project.write("m.onnx", linear())
    project.write("hook.py", "import library\ndef edit(graph):\n    graph.outputs[0].name = library.NAME")
    models = {}
    for version in "12":
        python, site = bare_python(tmp_path / version)
        (site / "ours.pth").write_text(str(Path(onnx.__file__).parents[1]))
        (site / "library.py").write_text(f"NAME = 'v{version}'")
        (site / f"library-{version}.dist-info").mkdir()
        (site / f"library-{version}.dist-info/RECORD").write_text("library.py,,")
        assert subprocess.run([python, "-c", "import library"]).returncode == 0
        models[f"m{version}"] = onnx_model(python=str(python), graph={"surgery": "hook.py:edit"})
    project.spec(models)
    project.make("--until", "onnx", "--no-check")
    assert [entry["outputs"][0]["name"] for entry in project.manifest.values()] == ["v1", "v2"]


def test_an_editable_install_is_followed_to_its_source(project, tmp_path):
    """For a package that is not under src/, setuptools installs a finder, and puts nothing on the path."""
    python, site = bare_python(tmp_path / "venv")
    (site / "ours.pth").write_text(str(Path(onnx.__file__).parents[1]))
    project.write(
        "../lib/pyproject.toml", '[project]\nname = "lib"\nversion = "1"\n[tool.setuptools]\npackages = ["lib"]'
    )
    project.write("../lib/lib/__init__.py", "")
    project.write("../lib/lib/edits.py", "def edit(graph): pass")
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--editable", tmp_path / "lib"]
    subprocess.run([python, "-m", "pip", *install], check=True)
    assert list(site.glob("__editable__*finder.py"))
    for runner, keys in [(sys.executable, {"python": str(python)}), (python, {})]:
        project.write("m.onnx", linear())
        project.spec({"m": onnx_model(graph={"surgery": "lib.edits:edit"}, **keys)})
        command = [runner, "-m", "enginebuild", "make", "--until", "onnx", "--no-check"]
        subprocess.run(command, cwd=project.root, env=project.env, check=True)
        with project.edited("../lib/lib/edits.py", "def edit(graph): return graph"):
            printed = subprocess.check_output([*command, "-n"], cwd=project.root, env=project.env, text=True)
        assert printed.startswith("prepare:m: lib/edits.py changed\n")
