"""What is said when the real builder refuses a graph."""

import re

import numpy as np
import pytest
import yaml

from enginebuild.surgery.families import RULES
from tests.project import REPO
from tests.surgery.workshop import Prepared, model, noise


def lines_to_write(message):
    return yaml.safe_load(message.splitlines()[-1])


def test_all_unsupported_operators_at_once_with_their_modules(tmp_path):
    source = model("""(float[n, 2, 2] x) => (float[n] y) {
        r = Relu(x)  a = acme.Warp(r)  b = acme.Warp(a)  y = Det(b) }""")
    source.graph.node[1].name = "/neck/layer1/layer1.0/Warp_3"
    message = Prepared(tmp_path, source).refusal()
    assert message.startswith("node '/neck/layer1/layer1.0/Warp_3' (acme.Warp: float32[n, 2, 2] -> ")
    assert "PyTorch module neck.layer1.0" in message
    assert "'Warp_b'" in message and "has no Det operator" in message and "plugins" in message


def test_the_cut_that_is_offered_builds(tmp_path):
    source = model(
        """(float[1, 8, 4] x) => (int64[?, 3] kept, float[1, 8, 4] extra) {
        boxes = com.microsoft.Gelu(x)  t = Transpose<perm=[0, 2, 1]>(x)  scores = Sigmoid(t)  extra = Neg(x)
        kept = NonMaxSuppression(boxes, scores, most) }""",
        most=[3],
    )
    message = Prepared(tmp_path, source).refusal()
    assert "depends on the data" in message
    assert lines_to_write(message) == {"graph": {"cut": ["boxes", "scores", "extra"]}}
    Prepared(tmp_path, source, **lines_to_write(message)).build()


def test_the_freeze_that_is_offered_builds(tmp_path):
    source = model(
        """(float[1, 1, 4, 4] x, float[2] zoom) => (float[1, 1, ?, ?] y) {
        s = Concat<axis=0>(ones, zoom)  y = Resize(x, "", s) }""",
        ones=np.ones(2, np.float32),
    )
    message = Prepared(tmp_path, source).refusal()
    assert message.startswith("node 'Resize_y'")
    assert Prepared(tmp_path, source, **lines_to_write(message)).build()["outputs"][0]["shape"] == [1, 1, 8, 8]


def test_branches_of_different_rank(tmp_path):
    source = model(
        """(float[n, k] x) => (float[?] y) {
        s = Shape(x)  d = Gather(s, one)  c = Equal(d, one)
        y = If(c) <then_branch = yes () => (float[n] a) { a = Squeeze(x, one) },
                   else_branch = no () => (float[n, k] b) { b = Identity(x) }> }""",
        one=[1],
    )
    message = Prepared(tmp_path, source).refusal(k=[1, 1, 3])
    assert lines_to_write(message) == {"profiles": {"default": {"n": [1, 2, 4], "k": 1}}}
    Prepared(tmp_path, source, fixed={"k": 1}).build()


def test_a_size_at_which_the_graph_can_not_run(tmp_path):
    source = model(
        "(float[n, 2] x) => (float[?, 2] y) { n = Shape<end=1>(x)  p = Slice(table, zero, n)  y = Add(x, p) }",
        table=noise(3, 2),
        zero=[0],
    )
    message = Prepared(tmp_path, source).refusal(n=[2, 2, 5])
    assert message.startswith("node 'Add_y' (Add: float32[5, 2], float32[3, 2]") and "at n=5" in message


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (model("(float[4000] x) => (float[4000] y) { y, i = TopK(x, k) }", k=[4000]), "and K is 4000"),
        (model("(float[40, 40] x) => (float y) { y = Det(x) }"), "a fixed size, of at most 32 rows"),
        (model("(float[2, 3] x) => (float[2, 2] y) { y = MatMul(x, x) }"), "not valid ONNX"),
        (
            model("(float[1, 1, 4] x) => (int64[1, 1, 3] y) { p, y = MaxPool<kernel_shape=[2]>(x) }"),
            "only the first output",
        ),
        (
            model(
                "(float[1, 1, h, h] x) => (float[1, 1, 2, 2] y) {"
                'y = Resize<mode="linear", antialias=1>(x, "", "", s) }',
                18,
                s=[1, 1, 2, 2],
            ),
            "Fix the height and width",
        ),
    ],
    ids=["large k", "large matrix", "invalid", "second output", "antialias"],
)
def test_causes(tmp_path, source, words):
    message = Prepared(tmp_path, source).refusal()
    assert message.startswith(f"node '{source.graph.node[0].name}'") and words in message


def test_a_size_that_is_computed_from_the_data(tmp_path):
    text = "(float[40] x) => (int64[?] y) { s = ReduceSum<keepdims=0>(x)  n = Cast<to=7>(s)  y = Range(zero, n, one) }"
    message = Prepared(tmp_path, model(text, zero=np.int64(0), one=np.int64(1))).refusal()
    assert message.startswith("node 'Range_y'") and "computed from the data" in message


def test_the_manual_lists_every_rewrite():
    listed = re.findall(r"^\| `(\w+)` \|", (REPO / "docs/repairs.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {rule.rewrite.name for rule in RULES} <= set(listed)


def test_a_cut_comes_before_a_selection_that_the_parser_did_not_mention(tmp_path):
    source = model("(float[4] x) => (float[?] y) { r = Relu(x)  i = NonZero(r)  y = acme.Warp(i) }")
    assert lines_to_write(Prepared(tmp_path, source).refusal()) == {"graph": {"cut": ["r"]}}
