"""What is in each key and what is not, and what happens to the output folder."""

import os
import shutil

import numpy as np
import onnx
import pytest

from tests.models import ADA, hooked, linear, onnx_model, simple
from tests.project import linux_only
from tests.trt.test_options import plugin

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


@pytest.mark.plain
def test_the_builders_version_is_in_the_key_of_engines_alone(project, tmp_path):
    """The newer version is a fake: an empty metadata folder, earlier on the path."""
    simple(project).make()
    (tmp_path / "site/tensorrt_rtx-9.9.dist-info").mkdir(parents=True)
    run = project.make("-n", env={"PYTHONPATH": f"{tmp_path / 'site'}:{project.env['PYTHONPATH']}"})
    assert run.having("stale") - {"verify:m:fp32:ada"} == {"engine:m:fp32:ada"}
    version = project.manifest["m/m.fp32.ada.engine"]["builder_version"]
    assert f"tensorrt-rtx {version} -> 9.9" in run.steps["engine:m:fp32:ada"]["reasons"]


def test_a_plugin_library_is_in_the_key_of_engines_alone(project):
    simple(project, options=plugin(project.root, "int version = 1;")).make("--no-check")
    (library,) = plugin(project.root, "int version = 2;")["plugins"]
    run = project.make("--no-check")
    assert run.built == {"engine:m:fp32:ada"}
    assert run.steps["engine:m:fp32:ada"]["reasons"] == [f"{library} changed"]


@linux_only
@pytest.mark.plain
def test_the_platform_is_in_the_key_of_engines_alone(project, tmp_path):
    """The other CPU is a fake: only its name."""
    simple(project).make("--no-check")
    project.write(
        tmp_path / "site/sitecustomize.py", "import os; os.uname = lambda u=os.uname(): type(u)([*u[:4], 'z80'])"
    )
    run = project.make("-n", "--no-check", env={"PYTHONPATH": f"{tmp_path / 'site'}:{project.env['PYTHONPATH']}"})
    assert run.having("stale") == {"engine:m:fp32:ada"}
    assert run.steps["engine:m:fp32:ada"]["reasons"][0].endswith("-> linux-z80")


@pytest.mark.plain
def test_a_touch_changes_nothing_and_nor_does_a_disk_that_comes_back_with_other_inodes(project, tmp_path):
    """That is the most that a reboot can do to files. It also ends the shell, and its variables."""
    hooked(project, ["open('m.onnx').close()"]).make()
    for name in ("m.onnx", "hook.py", "engines.yaml", ENGINE):
        (project / name).touch()
    project.run("make", "-q")
    for folder in (project.root, project.cache):
        shutil.copytree(folder.rename(tmp_path / f"old-{folder.name}"), folder)
    project.run("make", "-q", env={"SHLVL": "7", "XDG_SESSION_ID": "2", "TMPDIR": str(tmp_path)})


def test_models_and_targets_that_come_to_the_same_step_share_it(project):
    project.write("m.onnx", linear())
    project.spec({"a": onnx_model(), "b": {"extends": "a"}}, targets={"ada": ADA, "twin": ADA})
    kinds = [name.split(":")[0] for name in project.make("--no-check").built]
    assert sorted(kinds) == ["convert", "engine", "prepare"]
    assert len({entry["sha256"] for entry in project.manifest.values()}) == 2


@pytest.mark.plain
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


@pytest.mark.plain
def test_code_that_goes_through_the_whole_environment(project):
    hooked(project, ["dict(os.environ).get('GAIN')"])
    assert "all of os.environ" in project.run("lock", "--until", "onnx").err
    project.run("make", "-q", "--until", "onnx", env={"OLDPWD": "/elsewhere"})
    (reason,) = project.make("-n", env={"GAIN": "3"}).steps["prepare:m"]["reasons"]
    assert reason.endswith("in which GAIN changed")
    project.run("lock", "--check", "--until", "onnx", env={"HOME": "/another/machine"})


@pytest.mark.parametrize("how", ["literal", "variable", "installed"])
@pytest.mark.plain
def test_a_copy_that_reads_the_original_checkout_is_not_served_its_own_files(project, tmp_path, how):
    folder = {"literal": repr(str(project / "src")), "variable": "os.environ['DATA']", "installed": "net.__path__[0]"}
    hooked(project, ["import net", f"open(os.path.join({folder[how]}, 'gain')).read()"])
    package = "src/net" if how == "installed" else "net"
    for name in ("src/gain", f"{package}/gain", f"{package}/__init__.py"):
        project.write(name, "1")
    path = os.pathsep.join([str(project / "src")] * (how == "installed") + [project.env["PYTHONPATH"]])
    project.env |= {"DATA": str(project / "src"), "PYTHONPATH": path}
    project.make("--until", "onnx", "--no-check")
    copy = project.clone(tmp_path / "copy")
    copy.env = project.env
    if how == "installed":
        own = {"PYTHONPATH": path.replace(str(project.root), str(copy.root))}
        assert copy.make("-n", env=own).steps["prepare:m"]["source"] == "the cache"
    for name in ("src/gain", f"{package}/gain"):
        project.write(name, "2")
    assert "prepare:m" in copy.make("--until", "onnx", "--no-check").built


def test_a_reason_is_only_its_cause(project):
    simple(project).make("--until", "onnx", "--no-check")
    steps = simple(project, seed=1).make("--until", "onnx", "--no-check").steps
    assert steps["convert:m:fp32"]["reasons"] == ["m.onnx changed"]


def test_a_tighter_tolerance_is_a_reason(project):
    simple(project, precisions=["fp16"]).make()
    simple(project, precisions=["fp16"], tolerance={"fp16": 1e-6})
    for artifact in project.run("status", "--json").json["artifacts"]:
        assert artifact["status"] == "stale"
        assert "over the tolerance of 1e-06" in artifact["reasons"][0]


def test_a_failed_build_does_not_remove_what_it_was_to_replace(project):
    simple(project).make("--no-check")
    project.spec({"m": onnx_model()}, targets={"card": ADA, "big": {"builder": "tensorrt", "gpu": "H100"}})
    assert "--skip-unavailable" in project.make("--no-check", code=1).err
    assert (project / ENGINE).exists()
    assert not project.manifest["m/m.fp32.ada.engine"]["up_to_date"]
    project.make("--no-check", "--skip-unavailable")
    assert not (project / ENGINE).exists()


def test_two_specs_with_one_output_folder(project):
    simple(project).make(*ONNX)
    project.write("other.yaml", (project / "engines.yaml").read_text().replace("m.onnx", "other.onnx"))
    project.make("-f", "other.yaml", *ONNX, code=1)
    project.assert_sound()
    project.write("other.onnx", linear(1))
    assert "replaces what engines.yaml built" in project.make("-f", "other.yaml", *ONNX).err


def test_a_folder_in_an_outputs_place_is_named(project):
    simple(project).write("build/m/m.fp32.onnx/notes", "")
    assert "m.fp32.onnx is a folder" in project.run("make", *ONNX, code=1).err


def test_explain_promises_no_restore_of_what_is_gone(project):
    simple(project).make(*ONNX)
    project.run("cache", "gc", "--max-size", "0")
    (project / "build/m/m.fp32.onnx").unlink()
    step = project.make("-n", *ONNX).steps["convert:m:fp32"]
    assert (step["status"], step["source"]) == ("stale", None)
