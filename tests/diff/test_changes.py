"""What `diff` makes of each kind of difference between two lock files."""

import json

import pytest

from enginebuild.commands.diff import reasons
from enginebuild.outputs.lock import Lock
from enginebuild.outputs.spec_values import SpecValues, digest_of
from tests.diff.conftest import ENGINE, GRAPH, OLD_LOCK


def test_equal_files_pass_every_limit(pair):
    run = pair.run("--max-error", "0", "--max-size", "0%", "--max-latency", "0%")
    assert run.code == 0
    assert run.out.startswith("No artifact changed")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("file:m.onnx", ("weights", "m.onnx changed")),
        ("file:net.params", ("weights", "net.params changed")),
        ("pin:org/net@main", ("weights", "org/net@main moved from aaaa to bbbb")),
        ("code:net.py", ("code", "net.py changed")),
        ("file:rows.npz", ("data", "rows.npz changed")),
        ("env:SCALE", ("input", "environment variable SCALE changed")),
    ],
)
def test_an_input_is_named_with_its_role(pair, name, reason):
    for draft, value in ((pair.old, "aaaa"), (pair.new, "bbbb")):
        draft.set("source", {"factory": "net.py:build", "weights": {"url": "net.params"}})
        draft.set("calibration", {"files": ["rows.npz"]})
        draft.records[0]["inputs"][name] = value
    assert pair.of(GRAPH, "reasons") == [reason]
    assert pair.of(GRAPH, "status") == "same file"
    assert pair.of(ENGINE, "status") == "unchanged"


@pytest.mark.parametrize(
    ("key", "old", "new", "text"),
    [
        ("options", None, {"level": 0}, "options.level: unset -> 0"),
        ("options", {"tf32": False}, None, "options.tf32: false -> unset"),
        ("outputs", ["y", "z"], ["y"], "outputs: [y, z] -> [y]"),
        ("profiles", [["a", {"n": [1, 2, 4]}]], [["a", {"n": [1, 3, 4]}]], "profiles.a.n: [1, 2, 4] -> [1, 3, 4]"),
        ("inputs", [["a", {}], ["b", {}]], [["b", {}], ["a", {}]], "inputs: in another order"),
    ],
)
def test_a_key_has_its_old_and_new_value(pair, key, old, new, text):
    pair.old.set(key, old)
    pair.new.set(key, new)
    assert pair.of(ENGINE, "reasons") == [("spec", text)]


def test_a_value_that_was_edited_by_hand_is_not_believed(pair):
    pair.new.set("outputs", ["y"])
    (edited,) = pair.new.document["values"]["outputs"].values()
    edited.append("z")
    assert pair.of(GRAPH, "reasons") == [("spec", "outputs: unset -> not recorded")]


@pytest.mark.parametrize("value", ["https://me:it's secret@host/m.onnx", float("inf"), list(range(2000))])
def test_a_value_that_is_unfit_for_a_lock_file_is_left_out(value):
    values = SpecValues()
    values.add("key", json.dumps(value))
    assert values.to_json([{"key": digest_of(json.dumps(value))}]) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_file_as_powershell_saves_it(encoding):
    saved = OLD_LOCK.read_text().replace("\n", "\r\n").encode(encoding)
    assert Lock.parse(saved, OLD_LOCK).artifacts == Lock.read(OLD_LOCK).artifacts


def test_the_builder_and_a_mere_rebuild(pair):
    pair.new.engine["sha256"] = pair.new.records[1]["step"]["files"]["model.engine"] = "0" * 64
    assert "built again from the same graph" in pair.of(ENGINE, "reasons")[0][1]
    version = pair.old.engine["builder_version"]
    pair.new.engine["builder_version"] = pair.new.records[1]["tools"]["tensorrt-rtx"] = "9.9"
    assert pair.of(ENGINE, "reasons") == [("builder", f"tensorrt-rtx {version} -> tensorrt-rtx 9.9")]


def test_another_choice_of_best_is_named(pair):
    pair.old.engine["chosen"] = {"name": "fp16"}
    pair.new.engine["chosen"] = {"name": "int8"}
    old, new = (draft.records[1] for draft in (pair.old, pair.new))
    assert [each.text for each in reasons.between(old, new, SpecValues())] == ["the choice of best: fp16 -> int8"]


def test_added_and_removed_artifacts_have_not_grown(pair):
    del pair.old.document["artifacts"][ENGINE]
    del pair.new.document["artifacts"][GRAPH]
    assert (pair.of(ENGINE, "status"), pair.of(GRAPH, "status")) == ("added", "removed")
    assert pair.run("--max-error", "0%", "--max-size", "0%").code == 0


def test_a_signature_stands_out(pair):
    pair.new.engine["inputs"][0]["dtype"] = "float16"
    pair.new.engine["outputs"][0]["name"] = "logits"
    pair.new.engine["profiles"] = {"small": {"batch": [1, 2, 4]}, "large": {"batch": [6, 8, 8]}}
    assert [text for kind, text in pair.of(ENGINE, "alerts") if kind == "signature"] == [
        "the input x went from float32[batch, 8] to float16[batch, 8]",
        "the output y is gone",
        "there is a new output logits, float32[-1, 8]",
        "it takes fewer sizes of batch: 1 to 8 -> 1 to 4 and 6 to 8",
    ]


def test_a_range_that_is_only_split_is_no_alert(pair):
    pair.new.engine["profiles"] = {"small": {"batch": [1, 2, 4]}, "large": {"batch": [5, 8, 16]}}
    assert pair.of(ENGINE, "alerts") == []


@pytest.mark.parametrize(
    ("l2", "top1", "alerts"),
    [
        ({"max": 0.9}, {"min": 0.9}, ["the tolerance of y was loosened from 0.02 to 0.9"]),
        ({}, {"min": 0.9}, ["the error of y is no longer judged; it was at most 0.02"]),
        ({"max": 0.02}, {"min": 0.5}, ["top1 of y was loosened from at least 0.9 to at least 0.5"]),
        ({"max": 0.02}, None, ["top1 of y is no longer judged; it was at least 0.9"]),
        ({"max": 0.015}, {"min": 0.95}, []),
    ],
)
def test_a_looser_bound_stands_out_and_a_tighter_one_does_not(pair, l2, top1, alerts):
    pair.old.check(l2={"value": 0.01, "max": 0.02}, top1={"value": 0.99, "min": 0.9})
    pair.new.check(l2={"value": 0.01, **l2}, **({"top1": {"value": 0.99, **top1}} if top1 else {}))
    assert pair.of(GRAPH, "alerts") == [("bound", text) for text in alerts]


def test_a_skipped_check_stands_out_hides_no_bound_and_fails_the_gate(pair):
    pair.new.skip_check()
    pair.new.set("tolerance", {"*": 0.9})
    assert pair.of(GRAPH, "alerts") == [
        ("bound", "the tolerance was loosened from 0.02 to 0.9"),
        ("check", "the check was skipped (--no-check)"),
    ]
    assert pair.run().code == 0
    run = pair.run("--max-error", "1000%")
    assert (run.code, "is no longer measured" in run.out) == (1, True)


def test_a_larger_budget_stands_out(pair):
    pair.old.set("budget", {"latency": 2.0, "memory": 100, "size": 100})
    pair.new.set("budget", {"latency": 3.0, "size": 50})
    assert pair.of(ENGINE, "alerts") == [
        ("bound", "the budget for latency was loosened"),
        ("bound", "the budget for memory was removed"),
    ]


def test_weaker_checks_stand_out(pair):
    pair.new.check(checked=2, l2={"value": 0.01, "max": 0.02})
    assert pair.of(GRAPH, "alerts") == [("check", "it is checked on fewer samples: 8 -> 2")]
    pair.old.verify(1.0)
    pair.new.check(inputs="random", l2={"value": 0.01, "max": 0.02})
    assert [text for _, text in pair.of(ENGINE, "alerts")] == [
        "it is no longer verified on a GPU (no GPU here)",
        "it is checked on random inputs, and was on real samples",
    ]
    assert pair.run("--max-latency", "50%").code == 1


@pytest.mark.parametrize(
    ("metric", "old", "new", "code"),
    [
        ("l2", 0.038, 0.063, 1),
        ("l2", 0.01, 0.011, 0),
        ("l2", 0.01, 0.001, 0),
        ("l2", 0.0, 0.001, 1),
        ("l2", 1e-7, 3e-7, 0),
        ("l2", 0.01, float("nan"), 1),
        ("top1", 0.99, 0.98, 1),
        ("top1", 0.98, 0.99, 0),
        ("psnr", 40.0, 38.0, 1),
        ("psnr", 40.0, 39.9, 0),
        ("accuracy_drop", -0.01, -0.001, 0),
        ("own.py:score", 1.0, 2.0, 0),
    ],
)
def test_the_limit_on_errors(pair, metric, old, new, code):
    for draft, value in ((pair.old, old), (pair.new, new)):
        draft.check(**{"l2": {"value": 0.01}, metric: {"value": value}})
    run = pair.run("--max-error", "10%", "--json")
    assert run.code == code
    assert json.loads(run.out, parse_constant=pytest.fail)["ok"] == (code == 0)


@pytest.mark.parametrize(
    ("timed", "code", "text"),
    [
        ({}, 1, "latency of online 1 ms -> 1.5 ms (+50.0%) is past --max-latency 20%"),
        ({"profile": "renamed"}, 1, "latency of renamed 1 ms -> 1.5 ms"),
        ({"gpu": "T4"}, 0, "--max-latency was not applied: it was timed on L4, and now on T4"),
        ({"batch": 8}, 0, "--max-latency was not applied: it was timed at other sizes"),
    ],
)
def test_latency_is_compared_only_like_with_like(pair, timed, code, text):
    pair.old.verify(1.0)
    pair.new.verify(1.5, **timed)
    run = pair.run("--max-latency", "20%")
    assert (run.code, text in run.out) == (code, True)


def test_a_graphs_size_has_its_weights(pair):
    for draft, digit in ((pair.old, "0"), (pair.new, "1")):
        draft.graph["beside"] = {"m/weights.data": digit * 64}
    pair.new.records[0]["weights_size"] = 2 << 30
    run = pair.run("--max-size", "10%")
    assert (run.code, "old.lock does not record the size of a graph" in run.out) == (0, True)
    pair.old.records[0]["weights_size"] = 1 << 30
    assert "size 1.0 GiB -> 2.0 GiB (+100.0%) is past --max-size 10%" in pair.run("--max-size", "10%").out


@pytest.mark.parametrize("limit", ["10", "0.1", "ten%", "2,5%", "nan%", ""])
def test_a_limit_must_be_in_percent(pair, capsys, limit):
    with pytest.raises(SystemExit, match="2"):
        pair.run("--max-error", limit)
    assert "such as 10%" in capsys.readouterr().err


def test_the_comment_has_alerts_first_escapes_names_and_fits(pair):
    pair.new.engine["outputs"][0]["name"] = "<b>|\x1b[2J"
    comment = pair.run("--markdown").out
    assert comment.index("there is a new output &lt;b&gt;\\|") < comment.index("| artifact |")
    assert "\x1b" not in comment
    pair.new.engine["outputs"] += [{"name": f"out{index}", "dtype": "int8", "shape": []} for index in range(2000)]
    comment = pair.run("--markdown").out
    assert len(comment) < 65_536
    assert "does not fit" in comment
