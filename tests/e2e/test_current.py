"""No command calls an artifact current unless it is, whatever sequence of commands came before."""

import json
import os
import shutil
import sys

import pytest

from tests.models import ADA, AMPERE, linear, onnx_model, simple
from tests.project import Project, linux_only, wait_until

GRAPH = "m/m.fp32.onnx"
ENGINE = "m/m.fp32.ada.engine"
ONNX = ("--until", "onnx")

WAITING_COMPARE = """
import subprocess

def error(expected, actual):
    # In a subprocess, so that these files are no inputs. Only the first build waits.
    script = "if mkdir ../waiting; then until [ -e ../waiting/go ]; do sleep 0.05; done; fi"
    subprocess.run(["sh", "-c", script], stderr=subprocess.DEVNULL)
    return 0.0
"""


def sized(*batch):
    return {"online": {"batch": list(batch)}}


def states(project, *flags):
    listed = project.run("status", "--json", *flags).json["artifacts"]
    return {each["path"].removeprefix("build/"): each["status"] for each in listed}


def vouched_for(project):
    return {path for path, entry in project.manifest.items() if entry["up_to_date"]}


def host_of(project, folder):
    """A serving host: the spec and the lock file, and nothing else."""
    host = Project(folder / "host", folder / "host-cache")
    for name in ("engines.yaml", "engines.lock"):
        shutil.copy(project / name, host.root)
    return host


def interpreter(project, name, path=""):
    project.write(name, f'#!/bin/sh\nPYTHONPATH={path} exec {sys.executable} "$@"\n').chmod(0o755)
    return name


def test_a_graph_that_was_checked_at_other_sizes_is_not_built_from(project):
    simple(project).run("lock", *ONNX)
    simple(project, profiles=sized(2, 4, 8))
    assert "must be checked at other sizes" in project.run("lock", "--from", "onnx", code=1).err
    project.run("lock", "--check", *ONNX, code=1)
    project.run("lock", *ONNX)
    project.run("lock", "--from", "onnx")


def test_the_profiles_of_an_earlier_lock_are_known_from_its_engines(project):
    simple(project).run("lock")
    document = json.loads((project / "engines.lock").read_text())
    for record in document["artifacts"].values():
        del record["sizes"]
    project.write("engines.lock", json.dumps(document))
    assert "does not say which sizes" in project.run("make", "--from", "onnx").err
    simple(project, profiles=sized(2, 4, 8)).run("make", "--from", "onnx", code=1)


def test_an_engine_is_not_current_once_its_graph_has_been_replaced(project):
    """The inputs are all the same here. The graph differs as it may under another version of a tool."""
    edit = "graph.name = subprocess.check_output(['cat', '../name'], text=True)"
    project.write("hook.py", f"import subprocess\ndef edit(graph): {edit}")
    project.write("../name", "one")
    simple(project, graph={"surgery": "hook.py:edit"}).run("lock")
    project.write("../name", "two")
    project.run("lock", "-B", *ONNX)
    assert vouched_for(project) == {GRAPH}
    for command in (["lock", "--check"], ["make", "--locked"], ["pull"]):
        assert "made from another m.fp32.onnx" in project.run(*command, code=1).err


@linux_only
@pytest.mark.plain
def test_another_builder_is_seen_behind_a_targets_interpreter(project, tmp_path):
    project.write("m.onnx", linear())
    project.write("../other/tensorrt_rtx-1.99.0.dist-info/METADATA", "")
    project.spec({"m": onnx_model()}, targets={"ada": {**ADA, "python": interpreter(project, "envs/python")}})
    project.run("lock")
    interpreter(project, "envs/python", tmp_path / "other")
    for command in (["make", "--locked"], ["lock", "--check"]):
        assert "1.99.0 is installed" in project.run(*command, code=1).err
    project.make(*ONNX)
    assert vouched_for(project) == {GRAPH}
    assert "will not load under that version" in project.run("pull").err


@linux_only
@pytest.mark.parametrize("pulled", [False, True])
def test_an_engine_that_cannot_be_built_here_is_still_judged(project, pulled):
    targets = {"ada": ADA, "far": {**AMPERE, "python": interpreter(project, "envs/python")}}
    far = "m/m.fp32.far.engine"
    project.write("m.onnx", linear())
    project.spec({"m": onnx_model()}, targets=targets)
    project.run("lock")
    shutil.rmtree(project / "envs")
    if pulled:
        shutil.rmtree(project / "build")
        project.run("pull")
    project.make("--skip-unavailable")
    assert far in vouched_for(project)
    project.spec({"m": onnx_model(targets={"ada": None, "far": {"options": {"level": 1}}})}, targets=targets)
    project.run("make", "-q", "--skip-unavailable", code=1)
    project.make("--skip-unavailable")
    assert vouched_for(project) == {GRAPH, ENGINE}
    project.run("make", "-q", "--skip-unavailable")


def test_artifacts_outside_the_goals_are_judged_too(project):
    project.write("hook.py", "def edit(graph): pass")
    keys = {"precisions": ["fp32", "fp16"], "graph": {"surgery": "hook.py:edit"}}
    simple(project, **keys).make(*ONNX)
    project.write("hook.py", "def edit(graph): return None")  # which gives the same graph
    project.make("m:fp32", *ONNX)
    assert vouched_for(project) == {GRAPH, "m/m.fp16.onnx"}
    simple(project, tolerance={"fp16": 1e-9}, **keys).make("m:fp32", *ONNX)
    assert vouched_for(project) == {GRAPH}


def test_dry_runs_count_all_that_make_would_change(project):
    project.write("m.onnx", linear())
    project.spec({"m": onnx_model(), "old": onnx_model()})
    project.run("lock", *ONNX)
    project.spec({"m": onnx_model()})
    for flags in (ONNX, ("--locked", *ONNX)):
        project.run("make", "-q", *flags, code=1)
        assert "build/old/old.fp32.onnx has left the spec" in project.run("make", "-n", *flags).out
    assert states(project, *ONNX) == {GRAPH: "fresh", "old/old.fp32.onnx": "stale"}
    project.make(*ONNX)
    with project.edited("m.onnx", None):
        project.make(*ONNX, code=1)
    project.run("make", "-q", *ONNX, code=1)  # the manifest still has it as out of date
    project.make(*ONNX)
    project.run("make", "-q", *ONNX)


@linux_only
@pytest.mark.parametrize("change", ["weights", "spec"])
@pytest.mark.parametrize("command", ["make", "lock"])
@pytest.mark.plain
def test_a_slow_build_does_not_publish_over_a_newer_one(project, tmp_path, command, change):
    project.write("compare.py", WAITING_COMPARE)
    simple(project, compare="compare.py:error")
    slow = project.start(command, *ONNX)
    wait_until((tmp_path / "waiting").exists)
    if change == "weights":
        project.write("m.onnx", linear(1))
    else:
        project.spec({"m": onnx_model(outputs=["y"]), "new": onnx_model()})
    project.run(command, *ONNX)
    newer = project.manifest
    (tmp_path / "waiting/go").touch()
    assert "during the build" in slow.communicate()[1]
    assert slow.returncode == 1
    assert project.manifest == newer
    project.assert_sound()
    project.run(*(["lock", "--check"] if command == "lock" else ["make", "-q"]), *ONNX)


def test_a_model_whose_source_is_an_artifact_is_refused(project):
    project.write("m.onnx", linear())
    project.spec({"m": onnx_model(), "next": onnx_model(f"build/{GRAPH}")})
    assert "also where the graph of m is published" in project.run("make", code=2).err


def test_a_model_whose_code_reads_an_artifact_is_built_after_it(project):
    edit = f"graph.name = str(os.path.exists(p := 'build/{GRAPH}') and zlib.crc32(open(p, 'rb').read()))"
    project.write("hook.py", f"import os, zlib\ndef edit(graph): {edit}")
    project.write("next.onnx", linear(9))
    project.spec({"m": onnx_model(), "next": onnx_model("next.onnx", graph={"surgery": "hook.py:edit"})})
    seen = set()
    for seed in (0, 1):
        project.write("m.onnx", linear(seed))
        project.make("--no-check", *ONNX)
        project.assert_sound()
        project.run("make", "-q", "--no-check", *ONNX)
        seen.add(project.digest("build/next/next.fp32.onnx"))
    assert len(seen) == 2
    project.write("m.onnx", linear(2))
    project.make("m", "--no-check", *ONNX)
    assert vouched_for(project) == {GRAPH}


def test_a_pulled_artifact_is_fresh_until_the_lock_moves_on(project, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    simple(project).run("lock", *remote)
    host = host_of(project, tmp_path)
    host.run("pull", *remote)
    assert states(host) == {GRAPH: "missing", ENGINE: "fresh"}
    host.make(code=1)
    assert vouched_for(host) == {ENGINE}
    simple(project, seed=1).run("lock", *remote)
    host_of(project, tmp_path)
    assert states(host)[ENGINE] == "stale"
    host.run("pull", "--onnx", *remote)
    assert states(host) == {GRAPH: "fresh", ENGINE: "fresh"}
    host.write(f"build/{ENGINE}", "edited")
    assert states(host)[ENGINE] == "stale"


def test_a_host_knows_which_records_are_behind_the_others(project, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    simple(project, precisions=["fp32", "fp16"]).run("lock", *remote)
    project.write("m.onnx", linear(1))
    project.run("lock", "m:fp32", *remote)
    host = host_of(project, tmp_path)
    assert "made from an older m.onnx" in host.run("pull", *remote, code=1).err
    host.run("pull", "m:fp32", *remote)
    project.run("lock", *remote)
    assert "latest" not in json.loads((project / "engines.lock").read_text())


def test_a_removed_input_counts_where_the_model_could_be_built(project):
    for name in ("a", "b"):
        project.write(f"data/{name}", name)
    simple(project, deps="data").run("lock")
    (project / "data/b").unlink()
    assert "data/b was removed" in project.run("pull", code=1).err
    (project / "m.onnx").unlink()
    project.run("pull")


def test_hidden_files_are_no_drift_for_a_lock_that_never_saw_them(project):
    project.write("data/a", "")
    simple(project, deps="data").run("lock", *ONNX)
    project.write("data/.gitignore", "")
    project.run("lock", "--check", *ONNX, code=1)
    document = json.loads((project / "engines.lock").read_text())
    del document["artifacts"][GRAPH]["sizes"]
    project.write("engines.lock", json.dumps(document))
    project.run("lock", "--check", *ONNX)


@pytest.mark.plain
def test_two_locks_at_once_keep_both_records(project):
    project.write("m.onnx", linear())
    project.spec({"a": onnx_model(), "b": onnx_model(precisions=["fp16"])})
    processes = [project.start("lock", model, *ONNX) for model in "ab"]
    assert [process.communicate() and process.returncode for process in processes] == [0, 0]
    project.run("lock", "--check", *ONNX)
    assert os.path.exists(project / "build/a/a.fp32.onnx")
