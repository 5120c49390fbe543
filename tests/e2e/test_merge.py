"""`lock --merge`, mostly in a job that lacks the inputs, as they are often not in git."""

import json
import shutil

import pytest

from tests.models import ADA, AMPERE, linear, onnx_model
from tests.project import Project


@pytest.fixture(scope="module")
def locks(shared, tmp_path_factory):
    """`base`; and from it, for weights 1 `ada` and `ampere`, and for weights 2 `rival`, which locked ada."""
    folder = tmp_path_factory.mktemp("locks")
    shared.write("m.onnx", linear())
    shared.spec({"m": onnx_model()}, targets={"ada": ADA, "ampere": AMPERE}, remote=str(folder / "remote"))

    def lock(name, start, seed, *flags):
        if start:
            shutil.copy(folder / start, shared / "engines.lock")
        shared.write("m.onnx", linear(seed))
        shared.run("lock", "--no-check", *flags)
        shutil.copy(shared / "engines.lock", folder / name)

    lock("base", None, 0)
    lock("ada", "base", 1, "--target", "ada")
    lock("ampere", "base", 1, "--target", "ampere")
    lock("rival", "base", 2, "--target", "ada")
    lock("reverted", "ada", 0)
    return folder


@pytest.fixture
def job(shared, locks, tmp_path):
    job = Project(tmp_path / "job", tmp_path / "cache")
    shutil.copy(shared / "engines.yaml", job.root)
    shutil.copy(locks / "base", job / "engines.lock")
    return job


def weights(path):
    """The digest of the source that each artifact was made from."""
    return {name: each["inputs"]["file:m.onnx"] for name, each in json.loads(path.read_text())["artifacts"].items()}


@pytest.mark.parametrize(
    "merges",
    [[["ada", "ampere"]], [["ada"], ["ampere"]], [["ampere"], ["base"], ["ada"], ["ampere", "base"]]],
    ids=["at once", "in turn", "with an old one"],
)
def test_the_newer_records_win_in_any_order(job, locks, merges):
    for names in merges:
        job.run("lock", "--merge", *(locks / name for name in names))
    assert set(weights(job / "engines.lock").values()) == {weights(locks / "ada")["m/m.fp32.onnx"]}
    job.run("pull")
    job.write("m.onnx", linear(1))
    job.run("lock", "--check")


def test_until_every_runner_is_merged_the_old_engine_is_not_pulled(job, locks):
    assert "m/m.fp32.ampere.engine" in job.run("lock", "--merge", locks / "ada").out
    job.run("pull", "--target", "ampere", code=1)
    job.run("pull", "--target", "ada")


def test_a_return_to_earlier_weights_is_newer_than_what_it_reverts(job, locks):
    job.run("lock", "--merge", locks / "reverted")
    job.run("lock", "--merge", locks / "ada")
    assert weights(job / "engines.lock") == weights(locks / "base")


@pytest.mark.parametrize("names", [["ada", "rival"], ["ampere", "rival"]])
def test_it_stops_where_neither_came_after_the_other(job, locks, names):
    assert "can't tell which record" in job.run("lock", "--merge", *(locks / name for name in names), code=1).err
    assert (job / "engines.lock").read_bytes() == (locks / "base").read_bytes()


def test_the_inputs_decide_where_they_are_at_hand(job, locks):
    job.write("m.onnx", linear(2))
    job.run("lock", "--merge", locks / "ada", locks / "rival")
    job.run("lock", "--check", "--target", "ada")


def test_records_without_a_history_are_not_guessed_at(job, locks):
    document = json.loads((locks / "ada").read_text())
    for record in document["artifacts"].values():
        record.pop("replaces", None)
    job.write("old-release.lock", json.dumps(document))
    job.run("lock", "--merge", "old-release.lock", code=1)
    job.write("m.onnx", linear(1))
    job.run("lock", "--merge", "old-release.lock")
    job.run("lock", "--check", "--target", "ada")


def paths_in(value, path=()):
    """The path of keys to each value of a JSON document."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from paths_in(item, (*path, key))


@pytest.mark.parametrize("damage", ["remove", None, 7, "text", [], {}], ids=str)
def test_no_damage_to_a_record_gives_a_traceback(job, locks, monkeypatch, capsys, damage):
    """In this process, as there are hundreds of cases. Any exception but our own fails the test."""
    from enginebuild.cli import dispatch
    from enginebuild.errors import Error

    monkeypatch.chdir(job.root)
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", str(job.cache))
    text = (locks / "ada").read_text()
    refused = 0
    for *parents, key in [path for path in paths_in(json.loads(text)) if "m/m.fp32.ampere.engine" not in path]:
        document = holder = json.loads(text)
        for parent in parents:
            holder = holder[parent]
        if damage == "remove":
            del holder[key]
        else:
            holder[key] = damage
        job.write("engines.lock", json.dumps(document))
        for words in (["pull", "--onnx", "--target", "ada"], ["status"], ["make", "-n", "--from", "onnx"]):
            args = dispatch.parse(words)
            try:
                args.run(args)
            except Error as error:
                refused += "is damaged" in str(error)
                break
    capsys.readouterr()
    assert refused > 30
