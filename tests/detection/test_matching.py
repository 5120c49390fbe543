"""The default measure under `detect`: what it lets pass, and what it must not."""

import numpy as np
import pytest

from enginebuild.accuracy.cases import Case
from enginebuild.accuracy.measure import Measurements

NOTE = {"version": 1, "thresholds": {"iou": 0.45, "score": 0.25}}
MOST = 50


def detections(count=40, seed=0):
    """One picture's outputs. The boxes are far apart, and the scores fall from 0.9 to 0.4."""
    random = np.random.default_rng(seed)
    starts = 100 * np.stack(np.divmod(np.arange(MOST), 8), axis=1) + 100.0
    outputs = {
        "boxes": np.hstack([starts, starts + 50]),
        "scores": np.linspace(0.9, 0.4, MOST),
        "labels": random.integers(5, size=MOST),
        "masks": random.random((MOST, 4, 4)),
    }
    for rows in outputs.values():
        rows[count:] = 0
    return {"count": np.array([count]), **{name: rows[np.newaxis] for name, rows in outputs.items()}}


def measured(*pairs, note=NOTE):
    measurements = Measurements()
    for index, (expected, actual) in enumerate(pairs):
        measurements.add(Case(f"case {index}", False, {"x": np.array(index)}, expected, detector=note), actual)
    return measurements.facts()


def test_the_order_does_not_matter():
    order = [*reversed(range(40)), *range(40, MOST)]
    shuffled = {name: rows if name == "count" else rows[:, order] for name, rows in detections().items()}
    facts = measured((detections(), shuffled))
    assert facts["errors"] == {"unmatched": 0, "boxes": 0, "scores": 0, "masks": 0}
    assert not facts["caveats"]


@pytest.mark.parametrize(
    ("output", "change", "error", "least"),
    [
        ("count", lambda count: count - 4, "unmatched", 4 / 76),
        ("count", lambda count: count * 0, "unmatched", 1),
        ("labels", lambda labels: labels + 1, "unmatched", 1),
        ("boxes", lambda boxes: boxes + 30, "unmatched", 1),
        ("boxes", lambda boxes: boxes + 4, "boxes", 0.01),
        ("scores", lambda scores: scores - 0.03, "scores", 0.029),
        ("masks", lambda masks: masks.swapaxes(2, 3), "masks", 0.3),
        ("masks", lambda masks: masks * (np.arange(MOST) % 5 > 0)[:, None, None], "masks", 1),
    ],
    ids=["lost", "none", "classes", "far", "near", "scores", "masks", "a fifth of the masks"],
)
def test_a_fault_shows(output, change, error, least):
    actual = detections()
    actual[output] = change(actual[output])
    assert measured((detections(), actual))["errors"][error] >= least


@pytest.mark.parametrize(("score", "unmatched"), [(0.2504, 0), (0.27, 1 / 7)])
def test_only_a_detection_at_the_threshold_may_be_missing(score, unmatched):
    expected = detections(4)
    expected["scores"][0, 3] = score
    assert measured((expected, detections(3)))["errors"]["unmatched"] == unmatched


@pytest.mark.parametrize(("shift", "unmatched"), [(19.1, 0), (25, 1 / 7)])
def test_only_a_detection_that_nms_nearly_dropped_may_be_missing(shift, unmatched):
    expected = detections(4)
    expected["boxes"][0, 3] = expected["boxes"][0, 0] + [shift, 0, shift, 0]
    expected["labels"][0, 3] = expected["labels"][0, 0]
    assert measured((expected, detections(3)))["errors"]["unmatched"] == unmatched


def test_equal_scores_do_not_excuse_everything():
    expected = detections(8)
    expected["scores"][0, :8] = 0.2501
    assert measured((expected, detections(0)))["errors"]["unmatched"] > 0.5


def test_one_wrong_case_is_not_lost_among_many():
    good = [(detections(), detections())] * 100
    facts = measured(*good, (detections(), detections(0)))
    assert (facts["errors"]["unmatched"], facts["worst"]["unmatched"]) == (1, "case 100")


def test_no_detections_prove_nothing():
    assert measured((detections(0), detections(0)))["compared_nothing"]
    assert measured((detections(0), detections(5)))["errors"]["unmatched"] == 1


def test_a_files_own_rows_are_matched_and_its_other_outputs_compared():
    rows = np.random.default_rng(0).normal(0, 9, (1, 10, 4))
    expected = {"count": np.array([9]), "y": rows, "other": np.ones(3)}
    actual = {"count": np.array([8]), "y": np.roll(rows, -1, axis=1), "other": np.full(3, 1.5)}
    errors = measured((expected, actual), note={"version": 1, "axes": {"y": 1}})["errors"]
    assert errors == {"unmatched": 1 / 17, "y": 0, "other": 0.5}
