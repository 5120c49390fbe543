"""Several -f flags handle each spec, and several -C flags chain, as in Make."""

import json
import signal

import pytest
import yaml

from enginebuild.cli import dispatch
from enginebuild.commands import selection
from enginebuild.commands.session import Options
from enginebuild.plan.goals import NoMatch
from tests.models import ADA, AMPERE, hooked, linear, onnx_model
from tests.project import linux_only, wait_until

BOTH = ("-f", "a/engines.yaml", "-f", "b/engines.yaml")
GRAPHS = ("--until", "onnx", "--no-check")


def write_specs(project):
    """Two specs, each with a model that is named after its folder; one that fails to build; and one that is invalid."""
    for name, targets in {"a": {"ada": ADA}, "b": {"ampere": AMPERE}, "failing": {"ada": ADA}}.items():
        spec = {"version": 1, "targets": targets, "models": {name: onnx_model()}}
        project.write(f"{name}/engines.yaml", yaml.safe_dump(spec))
        project.write(f"{name}/m.onnx", b"" if name == "failing" else linear())
    project.write("invalid/engines.yaml", "modles: {}")
    return project


@pytest.fixture(scope="module")
def built(shared):
    shared.first = write_specs(shared).make(*BOTH)
    return shared


@pytest.fixture
def unbuilt(built, tmp_path):
    """A checkout with no outputs, and a warm cache."""
    return built.clone(tmp_path / "clone")


def handled(run):
    return [document["spec"] for document in run.json["specs"]]


def test_make_builds_each_spec_and_prints_one_document(built):
    document = built.first.json
    first, second = document["specs"]
    assert handled(built.first) == ["a/engines.yaml", "b/engines.yaml"]
    assert document["ok"] and document["steps"] == first["steps"] + second["steps"]
    for step in ("engine:a:fp32:ada", "engine:b:fp32:ampere"):
        assert (built / built.first.steps[step]["path"]).is_file()
    assert built.run("make", "-q", *BOTH).text == ""
    assert built.make("-f", "a").json.keys() == {"version", "ok", "steps"}


def test_the_commands_that_look(built):
    assert {each["model"] for each in built.run("status", "--json", *BOTH).json["artifacts"]} == {"a", "b"}
    assert built.run("explain", *BOTH).out.splitlines()[::2] == ["==> a/engines.yaml <==", "==> b/engines.yaml <=="]
    assert built.run("validate", "--json", "-f", "a", "b").json["goals"] == ["a:fp32:ada", "b:fp32:ampere"]
    findings = built.run("doctor", "--json", *BOTH, code=None).json
    assert findings["targets"].keys() == {"ada", "ampere"}
    assert findings["cache"]["size"] == findings["specs"][0]["cache"]["size"]
    assert built.run("log", "engine:b", *BOTH).out.startswith("==> b/engines.yaml: engine:b:fp32:ampere <==\n")
    assert "no step 'export'" in built.run("log", "export", *BOTH, code=2).err


def test_bench_answers_for_each_spec(built):
    run = built.run("bench", "--json", *BOTH, code=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert ["needs an NVIDIA GPU" in document["error"] for document in run.json["specs"]] == [True, True]


def test_a_check_looks_at_every_spec(unbuilt):
    unbuilt.run("lock", "-f", "b")
    checked = unbuilt.run("lock", "--check", "--json", *BOTH, code=1)
    assert [checked.json["ok"], *(document["ok"] for document in checked.json["specs"])] == [False, False, True]
    assert "a/engines.yaml: there is no engines.lock" in checked.err
    unbuilt.run("make", "-q", *BOTH, code=1)
    assert handled(unbuilt.make("-q", "-f", "invalid", "-f", "a", code=2)) == ["invalid", "a"]


def test_lock_clean_and_pull(unbuilt):
    def engines():
        return sorted(path.name for path in unbuilt.root.glob("*/build/*/*.engine"))

    unbuilt.run("lock", *BOTH)
    unbuilt.run("lock", "--check", *BOTH)
    unbuilt.run("clean", "b", *BOTH)
    assert engines() == ["a.fp32.ada.engine"]
    unbuilt.run("clean", *BOTH)
    assert engines() == []
    unbuilt.run("pull", *BOTH)
    assert engines() == ["a.fp32.ada.engine", "b.fp32.ampere.engine"]


def test_make_stops_after_a_failed_spec_unless_told_to_keep_going(unbuilt):
    assert handled(unbuilt.make("-f", "failing", "-f", "a", *GRAPHS, code=1)) == ["failing"]
    assert "unknown key" in unbuilt.make("-f", "a", "-f", "invalid", *GRAPHS, code=2).json["error"]
    assert not (unbuilt / "a/build").exists()
    going = unbuilt.make("-k", "-f", "invalid", "-f", "failing", "-f", "a", *GRAPHS, code=2)
    assert [document["ok"] for document in going.json["specs"]] == [False, False, True]
    assert (unbuilt / "a/build/a/a.fp32.onnx").is_file()


@linux_only
@pytest.mark.plain
def test_an_interrupt_ends_the_run_and_keeps_the_steps_of_earlier_specs(unbuilt, tmp_path):
    started = tmp_path / "started"
    hooked(unbuilt, [f"os.mkdir({str(started)!r})", "time.sleep(1000)"])
    process = unbuilt.start("make", "-k", "--json", "-f", "a", "-f", ".", "-f", "b")
    wait_until(started.exists)
    process.send_signal(signal.SIGTERM)
    document = json.loads(process.communicate()[0])
    assert (process.returncode, document["ok"], document["error"]) == (130, False, "interrupted")
    assert {step["model"] for step in document["steps"]} == {"a", "m"}


@pytest.fixture
def choose(project, monkeypatch):
    """The goals and targets that each spec gets, worked out in this process."""
    monkeypatch.chdir(write_specs(project).root)
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", str(project.cache))

    def chosen(goals=(), targets=(), files=("a", "b")):
        found = selection.choose(files, Options(goals=goals, targets=targets))
        return {file: [*options.goals, *options.targets] for file, options in found.options.items()}

    return chosen


def test_a_spec_gets_the_goals_and_targets_that_match_in_it(choose):
    assert choose() == {"a": [], "b": []}
    assert choose(["b", "a", "*:fp32"]) == {"a": ["a", "*:fp32"], "b": ["b", "*:fp32"]}
    assert choose(["b"]) == {"b": ["b"]}
    assert choose(targets=["ada"]) == {"a": ["ada"]}
    assert choose(["a", "b"], ["ampere"]) == {"b": ["b", "ampere"]}
    assert choose(files=["a", "a/engines.yaml"]) == {"a": []}
    assert choose(["c"], files=["a", "invalid"]) == {"invalid": ["c"]}


@pytest.mark.parametrize(("goals", "targets"), [(["a", "typo"], []), ([], ["ada", "typo"]), (["a"], ["ampere"])])
def test_what_matches_in_no_spec_is_an_error(choose, goals, targets):
    with pytest.raises(NoMatch, match=f"nothing matches '{[*goals, *targets][-1]}' in any of the specs"):
        choose(goals, targets)


@pytest.mark.parametrize("command", ["init m.onnx", "diagnose", "graph", "report", "cache prune --keep engines.lock"])
def test_some_commands_take_one_spec(command, capsys):
    assert dispatch.parse([*command.split(), "-f", "a"]).file == "a"
    with pytest.raises(SystemExit, match="2"):
        dispatch.parse([*command.split(), *BOTH])
    assert "takes one spec" in capsys.readouterr().err


def test_merge_takes_one_spec(built):
    assert "one spec" in built.run("lock", *BOTH, "--merge", "other.lock", code=2).err


def test_each_directory_is_relative_to_the_last(built):
    assert built.run("validate", "--json", "-C", "a", "-C", "../b").json["goals"] == ["b:fp32:ampere"]
