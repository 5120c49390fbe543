"""An ONNX file's own NonMaxSuppression and NonZero, padded to `detect.max`."""

import numpy as np
import onnx
import pytest

from enginebuild.accuracy import detections
from enginebuild.graphs import detector_note
from tests.detection.scenes import corners, scene
from tests.surgery.workshop import Prepared, cases, failure, model, noise, run

INDICES = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "first": [0], "second": [1], "flat": [-1]}
THRESHOLDS = {"iou": np.float32([0.45]), "score": np.float32([0.25]), "cut": np.float32(0.25)}

NMS = model(
    """(float[batch, 300, 4] boxes, float[batch, 3, 300] scores) => (float[n, 4] y, int64[n] label, float[batch] top) {
    picked = NonMaxSuppression<center_point_box=1>(boxes, scores, per_class, iou, score)
    label = Gather<axis=1>(picked, one)  where = Gather<axis=1>(picked, picture_and_box)  y = GatherND(boxes, where)
    top = ReduceMax<axes=[1, 2], keepdims=0>(scores) }""",
    per_class=[4],
    picture_and_box=[0, 2],
    **INDICES,
    **THRESHOLDS,
)

MASK_HEAD = model(
    """(float[1, 4, 16, 16] x, float[300, 4] xyxy, float[300] best) => (float[n, 2, 4, 4] y, float[1, n] share) {
    good = Greater(best, cut)  where = NonZero(good)  index = Squeeze(where, first)
    rois = Gather(xyxy, index)  length = Shape(index)  images = ConstantOfShape<value=int64[1] {0}>(length)
    crops = RoiAlign<output_height=4, output_width=4, sampling_ratio=2, spatial_scale=0.025>(x, rois, images)
    logits = Conv(crops, w)  y = Softmax<axis=1>(logits)  share = Gather(best, where) }""",
    w=noise(2, 4, 1, 1),
    **INDICES,
    **THRESHOLDS,
)

FILTER_THEN_BATCHED_NMS = model(
    """(float[300, 4] xyxy, float[300] best, float[300] class) => (float[n, 4] y, float[n] s) {
    good = Greater(best, cut)  where = NonZero(good)  rows = Transpose(where)
    b = GatherND(xyxy, rows)  p = GatherND(best, rows)
    again = NonZero(good)  same = Transpose(again)
    c = GatherND(class, same)
    shape = Shape(b)  size = ReduceProd<keepdims=0>(shape)  is_empty = Equal(size, zero)
    keep = If(is_empty) <
        then_branch = none () => (int64[?] nothing) { nothing = Slice(first, first, first) },
        else_branch = some () => (int64[?] kept) {
            extent = ReduceMax<keepdims=0>(b)  twice = Add(extent, extent)  step = Mul(c, twice)
            whole = Slice(step, first, all, first)  offset = Unsqueeze(whole, second)  apart = Add(b, offset)
            b3 = Unsqueeze(apart, first)  p3 = Unsqueeze(p, both)  picked = NonMaxSuppression(b3, p3, all, iou)
            column = Gather<axis=1>(picked, third)  kept = Squeeze(column, second) }>
    top = Slice(keep, first, fifteen, first)  y = Gather(b, top)
    sorted = Gather(p, keep)  s = Slice(sorted, first, fifteen) }""",
    both=[0, 1],
    third=[2],
    fifteen=[15],
    all=[2**63 - 1],
    **INDICES,
    **THRESHOLDS,
)

IN_TWO_AXES = model(
    """(float[batch, 3, 300] scores) => (int64[3, n] where) { good = Greater(scores, cut)  where = NonZero(good) }""",
    opset=11,
    **THRESHOLDS,
)

SOURCES = {"nms": NMS, "mask head": MASK_HEAD, "filter, then batched_nms": FILTER_THEN_BATCHED_NMS, "3d": IN_TWO_AXES}


def feeds(batch, confident):
    boxes, scores = scene(batch, 300, 3, confident=confident)
    alone = {"xyxy": corners(boxes[0]), "best": scores[0].max(axis=1), "class": np.float32(scores[0].argmax(axis=1))}
    return {"boxes": boxes, "scores": scores.transpose(0, 2, 1), "x": noise(1, 4, 16, 16), **alone}


@cases(**SOURCES)
def test_the_outputs_are_the_sources_first_rows(tmp_path, source):
    prepared = Prepared(tmp_path, source, detect={"max": 12})
    native = prepared.path
    note = detector_note.read(native)
    while {"NonZero", "NonMaxSuppression", "RoiAlign"} & set(prepared.ops):  # the parser may refuse one at a time
        prepared.adapt()
    names = [output.name for output in source.graph.output]
    reference = detections.reference(
        lambda x: dict(zip(names, run(prepared.source, x), strict=True)), {"max": 12}, note
    )

    counts = set()
    for given in (feeds(1, 0), feeds(2, 0.012), feeds(3, 0.9)):
        expected = reference(given)
        counts.add(expected["count"].item())
        for path in (native, prepared.path):
            onnx.checker.check_model(path, full_check=True)
            for name, actual in zip(["count", *names], run(path, given), strict=True):
                assert (actual.shape, actual.dtype) == (expected[name].shape, expected[name].dtype)
                np.testing.assert_allclose(actual, expected[name], atol=1e-5)
    assert len(counts) == 3 and {0, 12} < counts
    built = {each["name"]: each["shape"] for each in prepared.build()["outputs"]}
    assert all(built[name][axis] == 12 for name, axis in note["axes"].items())


@cases(nms=NMS, nonzero=IN_TWO_AXES)
def test_without_detect_the_refusal_says_to_add_it(tmp_path, source):
    assert "Add `detect: {max: 100}`" in Prepared(tmp_path, source).refusal()


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        ("y = Softmax<axis=0>(rows)", "(Softmax: "),
        ("mean = ReduceMean<axes=[0]>(rows)  y = Sub(rows, mean)", "(ReduceMean: "),
        ("y = CumSum(rows, zero)", "(CumSum: "),
        ("last = Gather(rows, flat)  y = Sub(rows, last)", "(Gather: "),
        ("y = Concat<axis=0>(rows, x)", "(Concat: "),
        ("y = Slice(rows, second, far, first)", "(Slice: "),
        ("y = Reshape(rows, other_way)", "it moves values from one row to another"),
        ("n = Shape<end=1>(rows)  f = Cast<to=1>(n)  y = Div(rows, f)", "it uses the number of rows"),
        ("n = Size(rows)  f = Cast<to=1>(n)  y = Div(rows, f)", "(Size: "),
    ],
    ids=range(9),
)
def test_a_node_that_padding_would_change_is_refused(tmp_path, tail, words):
    source = model(
        f"""(float[8, 4] x, float[8] s) => (float[?, ?] y) {{
        good = Greater(s, cut)  where = NonZero(good)  index = Squeeze(where, first)
        rows = Gather(x, index)  {tail} }}""",
        far=[100],
        other_way=[4, -1],
        **INDICES,
        **THRESHOLDS,
    )
    message = failure(tmp_path, source, detect={"max": 5})
    assert words in message and "graph.cut" in message


@pytest.mark.parametrize(
    ("second_output", "words"),
    [
        ("half = Floor(x)  other = NonZero(half)", "'y' and 'other' have rows from different selections"),
        ("other = Shape(y)", "'other' counts rows"),
    ],
)
def test_outputs_that_one_count_cannot_serve(tmp_path, second_output, words):
    source = model(f"(float[8] x) => (int64[1, n] y, int64 other) {{ y = NonZero(x)  {second_output} }}")
    source.graph.output[1].type.tensor_type.ClearField("shape")
    assert words in failure(tmp_path, source, detect={"max": 5})
    Prepared(tmp_path, source, detect={"max": 5}, outputs=["y"])
