"""`load_engine` on a model's folder, `pull --for-gpu` and `inspect`, where there is a GPU."""

import json
import shutil

import numpy as np
import pytest

from enginebuild.common import gpu
from enginebuild.common.builders import RTX
from enginebuild.errors import Error
from enginebuild.trt.runtime import header
from enginebuild.trt.runtime.loader import load_engine
from tests.gpu.test_make import MODEL, machine
from tests.trt.graphs import LINEAR, expected, model

__all__ = ["machine"]

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def loaded(folder):
    """The name of the engine that is loaded from a folder, once it has given the right answer."""
    with load_engine(folder) as engine:
        np.testing.assert_allclose(engine(X)["y"], expected(LINEAR, {"x": X})["y"], rtol=0.01, atol=0.01)
        return repr(engine).split()[1].removesuffix(":")


def test_best_wins_among_precisions_and_nothing_else_is_guessed(build, tmp_path):
    engine = build(LINEAR).path
    folder = tmp_path / "build/m"
    folder.mkdir(parents=True)
    with pytest.raises(Error, match="there is no engine in the folder"):
        load_engine(folder)
    shutil.copy(engine, folder / "m.fp32.here.engine")
    (folder / "m.int8.here.engine").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert loaded(folder) == "m.fp32.here.engine"
    with pytest.raises(Error, match=r"name one of its folders \(m\)"):
        load_engine(folder.parent)
    shutil.copy(engine, folder / "m.fp16.here.engine")
    with pytest.raises(Error, match=r"several engines .*\n  m.fp16.here.engine\n  m.fp32.here.engine$"):
        load_engine(folder)
    shutil.copy(engine, folder / "m.best.here.engine")
    assert loaded(folder) == "m.best.here.engine"
    shutil.copy(engine, folder / "other.fp16.here.engine")
    with pytest.raises(Error, match=r"several engines .*\n  m.best.here.engine\n  other.fp16.here.engine$"):
        load_engine(folder)


def test_a_manifest_decides_between_engines_of_fake_classic_tensorrt(faked, tmp_path):
    engine = faked(LINEAR).path
    (tmp_path / "m").mkdir()
    common = {"model": "m", "precision": "fp32", "builder": "tensorrt", "builder_version": "10.16.1.11"}
    common |= {"size": engine.stat().st_size, "sha256": "", "inputs": [], "outputs": [], "up_to_date": True}
    l4 = {"gpu": "NVIDIA L4, sm89, 7424 cores, 22 GiB"}
    h100 = {"gpu": "NVIDIA H100, sm90, 16896 cores, 80 GiB"}
    entries = {
        "l4": l4,
        "ampere_plus": h100 | {"options": {"hardware_compatibility": "ampere_plus"}},
        "l40s": {"gpu": "NVIDIA L40S, sm89, 18176 cores, 45 GiB"},
        "failed": l4 | {"up_to_date": False},
        "h100": h100,
        "older": l4 | {"builder_version": "10.3.0"},
        "replaced": l4 | {"size": 1},
    }
    listed = [{**common, "path": f"m/{name}.engine", "target": name, **own} for name, own in entries.items()]
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "artifacts": listed}))
    for name in [*entries, "stray"]:
        shutil.copy(engine, tmp_path / f"m/{name}.engine")
    for name in ("l4", "ampere_plus"):
        assert loaded(tmp_path / "m") == f"{name}.engine"
        (tmp_path / f"m/{name}.engine").unlink()
    for name, warning in {"l40s": "may be slow or fail on the NVIDIA L4", "failed": "is out of date"}.items():
        with pytest.warns(UserWarning, match=warning):
            assert loaded(tmp_path / "m") == f"{name}.engine"
        (tmp_path / f"m/{name}.engine").unlink()
    with pytest.raises(
        Error, match=r"h100.*sm90.*\n.*older.*10\.3\.0.*\n.*replaced.*not the file.*\n.*stray.*not list"
    ):
        load_engine(tmp_path / "m")


def test_inspect_asks_tensorrt(machine, project, tmp_path):
    project.make()
    report = project.run("inspect", "build/m/m.fp32.default.engine", "--json").json
    assert (report["loads"], list(report["profiles"])) == (True, ["small", "large"])

    engine = shutil.copy(project / "build/m/m.fp32.default.engine", tmp_path / "theirs.plan")
    alone = project.run("inspect", engine, "--json").json
    assert (alone["loads"], alone["manifest"], alone["builder"]) == (True, None, report["builder"])
    assert alone["inputs"] == [{"name": "x", "dtype": "float32", "shape": [-1, 4]}]
    assert list(alone["profiles"].values()) == list(report["profiles"].values())

    data = engine.read_bytes()
    engine.write_bytes(data[:64] + bytes(len(data) - 64))
    assert project.run("inspect", engine, "--json").json["loads"] is False


@pytest.mark.gpu
def test_a_mixed_fleet_of_rtx_engines(project, builder, tmp_path):
    if builder != RTX:
        pytest.skip("only RTX builds for a GPU that is not here")
    other = 86 if gpu.visible()[0].sm != 86 else 89
    targets = {"here": {"gpu": "local"}, "other": {"gpu": f"sm{other}"}, "any": {}}
    targets = {name: {"builder": RTX, **keys} for name, keys in targets.items()}
    project.write("m.onnx", model(LINEAR))
    project.spec({"m": MODEL}, targets=targets)
    project.run("lock")
    headers = {name: header.read(project / f"build/m/m.fp32.{name}.engine").capabilities for name in targets}
    assert (headers["other"], headers["any"]) == ((other,), ())
    assert headers["here"] in (None, (gpu.visible()[0].sm,))

    host = project.clone(tmp_path / "host")
    host.run("pull", "--for-gpu")
    assert set(host.manifest) == {"m/m.fp32.here.engine", "m/m.fp32.any.engine"}
    assert loaded(host / "build/m") == "m.fp32.here.engine"

    for name in ("here", "any"):
        assert loaded(project / "build/m") == f"m.fp32.{name}.engine"
        (project / f"build/m/m.fp32.{name}.engine").unlink()
    with pytest.raises(Error, match=rf"no engine in .*\n  m.fp32.other.engine: it is for sm{other}"):
        load_engine(project / "build/m")
