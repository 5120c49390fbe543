"""What is in each key and what is not, and what happens to the output folder."""

import numpy as np
import onnx
import pytest

from tests.models import ADA, hooked, linear, onnx_model, simple

ENGINE = "build/m/m.fp32.ada.engine"
ONNX = ("--until", "onnx", "--no-check")
SCALE = "next(t for t in graph.tensors().values() if t.name == 'w').values = __import__('numpy').eye(8, dtype='f') * {}"


def weight(project, path="build/m/m.fp32.onnx"):
    return onnx.numpy_helper.to_array(onnx.load(project / path).graph.initializer[0])[0, 0]


def test_external_data_is_an_input(project):
    simple(project)
    onnx.save(linear(width=64), project / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    project.make(*ONNX)
    project.write("m.data", np.full((64, 64), 7, np.float32).tobytes())
    assert project.make(*ONNX).steps["prepare:m"]["reasons"] == ["m.data changed"]
    assert weight(project) == 7


def test_each_input_is_in_just_the_keys_that_it_affects(project):
    keys = {"samples": "data/*.npz"}
    (project / "data").mkdir()
    np.savez(project / "data/0.npz", x=np.ones((2, 8), np.float32))
    simple(project, **keys).make()
    np.savez(project / "data/1.npz", x=np.zeros((2, 8), np.float32))
    run = project.make()
    assert run.built - {"verify:m:fp32:ada", "reference:m:fp32:ada"} == {"reference:m", "check:m:fp32"}
    assert run.steps["check:m:fp32"]["reasons"] == ["data/1.npz is a new input"]
    run = simple(project, **keys, options={"workspace": "1GiB"}, timeout="1h", tolerance=0.1).make()
    assert run.built - {"verify:m:fp32:ada"} == {"engine:m:fp32:ada"}
    assert run.steps["engine:m:fp32:ada"]["reasons"] == ["options.workspace: unset -> 1073741824"]


def test_the_builders_version_is_in_the_key_of_engines_alone(project, tmp_path):
    """The newer version is a fake: an empty metadata folder, earlier on the path."""
    simple(project).make()
    (tmp_path / "site/tensorrt_rtx-9.9.dist-info").mkdir(parents=True)
    run = project.make("-n", env={"PYTHONPATH": f"{tmp_path / 'site'}:{project.env['PYTHONPATH']}"})
    assert run.having("stale") - {"verify:m:fp32:ada"} == {"engine:m:fp32:ada"}
    version = project.manifest["m/m.fp32.ada.engine"]["builder_version"]
    assert f"tensorrt-rtx {version} -> 9.9" in run.steps["engine:m:fp32:ada"]["reasons"]


def test_models_and_targets_that_come_to_the_same_step_share_it(project):
    project.write("m.onnx", linear())
    project.spec({"a": onnx_model(), "b": {"extends": "a"}}, targets={"ada": ADA, "twin": ADA})
    kinds = [name.split(":")[0] for name in project.make("--no-check").built]
    assert sorted(kinds) == ["convert", "engine", "prepare"]
    assert len({entry["sha256"] for entry in project.manifest.values()}) == 2


def test_one_models_utils_is_never_served_to_another(project):
    project.write("m.onnx", linear())
    for name, scale in {"a": 2, "b": 3}.items():
        project.write(f"{name}/utils.py", f"SCALE = {scale}")
        project.write(f"{name}/hook.py", f"import utils\ndef edit(graph):\n    {SCALE.format('utils.SCALE')}")
    project.spec({name: onnx_model(graph={"surgery": f"{name}/hook.py:edit"}) for name in "ab"})
    project.make("-j1", *ONNX)
    assert [weight(project, f"build/{name}/{name}.fp32.onnx") for name in "ab"] == [2, 3]


@pytest.mark.parametrize("declared", [False, True])
def test_an_input_edited_during_its_step_is_not_recorded(project, declared):
    """The step itself stands in for the editor, by way of a shell that is not traced."""
    body = [SCALE.format("int(open('scale').read())"), "os.system('grep -q 2 scale && echo 3 > scale')"]
    hooked(project, body, deps=["scale"] * declared).write("scale", "2\n")
    assert "scale changed while the step ran" in project.make(*ONNX).err
    assert weight(project) == 3
    project.write("scale", "2\n")
    assert project.make("-n", *ONNX).steps["prepare:m"]["source"] is None


def test_an_input_that_never_stops_changing_fails(project):
    hooked(project, ["open('log').read()", "os.system('echo more >> log')"]).write("log", "")
    assert "log changed while the step ran" in project.make(*ONNX, code=1).error


def test_outputs_are_put_back_and_never_poison_the_store(project):
    simple(project).make()
    good = project.digest(ENGINE)
    with (project / ENGINE).open("r+b") as file:
        file.write(b"edited")
    (project / "build/m/m.fp32.onnx").unlink()
    project.run("make", "-q", code=1)
    run = project.make()
    assert not run.built
    assert run.steps["engine:m:fp32:ada"]["reasons"] == [f"{ENGINE} was edited"]
    assert run.steps["convert:m:fp32"]["status"] == "restored"
    assert project.digest(ENGINE) == good
    project.run("cache", "verify")


def test_outputs_that_left_the_spec_are_removed_and_only_ours(project):
    project.write("m.onnx", linear())
    project.spec({"m": onnx_model(), "old": onnx_model(), "kept": onnx_model()}, targets={"ada": ADA})
    project.make()
    project.write("build/kept/notes.txt", "mine")
    project.write("build/kept/kept.fp32.onnx", "edited by hand")
    project.write("other.yaml", "models: {other: {onnx: m.onnx, profiles: {p: {batch: 1}}}}")
    project.make("-f", "other.yaml", *ONNX)
    simple(project).make()
    left = {path.relative_to(project / "build").as_posix() for path in (project / "build").glob("[!.]*/*")}
    assert left == {*project.manifest, "kept/notes.txt", "kept/kept.fp32.onnx"}
    assert set(project.manifest) == {"m/m.fp32.onnx", "m/m.fp32.ada.engine", "other/other.fp32.onnx"}
