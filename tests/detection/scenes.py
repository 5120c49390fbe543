"""Raw heads whose boxes crowd each other, and the NMS that they are held to."""

import numpy as np

from tests.surgery.workshop import model

IOU = 0.45
SCORE = 0.25


def scene(batch, boxes, classes, objects=12, confident=0.3, seed=0):
    """Centres and sizes [batch, boxes, 4] around a few objects, and scores [batch, boxes, classes].

    About the share `confident` of the boxes have a score above SCORE. No two scores are equal.
    """
    random = np.random.default_rng(seed)
    which = random.integers(objects, size=(batch, boxes))
    centres = random.uniform(-20, 620, (objects, 2))[which] + random.normal(0, 8, (batch, boxes, 2))
    sizes = random.uniform(40, 160, (objects, 2))[which] * random.uniform(0.7, 1.3, (batch, boxes, 2))
    scores = random.uniform(0, 0.2, (batch, boxes, classes))
    labels = (which * 7 + random.integers(2, size=which.shape)) % classes
    best = 0.3 + 0.7 * random.permutation(batch * boxes).reshape(batch, boxes) / (batch * boxes)
    is_confident = random.random((batch, boxes)) < confident
    np.put_along_axis(scores, labels[..., None], np.where(is_confident, best, 0.1)[..., None], axis=2)
    return np.concatenate([centres, sizes], axis=2).astype(np.float32), scores.astype(np.float32)


def yolov8(boxes, scores):
    return np.ascontiguousarray(np.concatenate([boxes, scores], axis=2).transpose(0, 2, 1))


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def passing_on(shape, opset=17):
    """A model whose head is its input, so that a test decides every box."""
    dims = ", ".join(map(str, shape))
    return model(f"(float[{dims}] x) => (float[{dims}] output0) {{ output0 = Identity(x) }}", opset)


def kept_by_nms(xyxy, scores, labels):
    """The textbook's NMS, a pair of boxes at a time."""

    def iou(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    xyxy = xyxy.tolist()
    kept = {}
    for index in np.argsort(-scores, kind="stable"):
        rivals = kept.setdefault(labels[index], [])
        if all(iou(xyxy[index], xyxy[rival]) <= IOU for rival in rivals):
            rivals.append(index)
    return sorted((index for indices in kept.values() for index in indices), key=lambda index: -scores[index])


def candidates(boxes, class_scores):
    """For each picture of a scene, the corners, scores and labels of the boxes whose score is above SCORE."""
    for xyxy, scores in zip(corners(boxes), class_scores, strict=True):
        chosen = scores.max(axis=1) > SCORE
        yield xyxy[chosen], scores[chosen].max(axis=1), scores[chosen].argmax(axis=1)


def assert_detections(outputs, boxes, class_scores, most, nms=kept_by_nms):
    """`outputs` are exactly what `nms` keeps of a scene, and then zeros. Returns how many it keeps of each picture."""
    totals = []
    for picture, (xyxy, scores, labels) in enumerate(candidates(boxes, class_scores)):
        kept = np.asarray(nms(xyxy, scores, labels), np.int64)
        totals.append(len(kept))
        kept = kept[:most]
        assert outputs["count"][picture] == len(kept)
        for name, expected in {"boxes": xyxy, "scores": scores, "labels": labels}.items():
            rows = outputs[name][picture]
            assert len(rows) == most
            np.testing.assert_allclose(
                rows[: len(kept)], expected[kept], rtol=1e-6, atol=1e-4 if name == "boxes" else 0
            )
            assert not rows[len(kept) :].any()
    return totals
