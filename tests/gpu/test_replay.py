"""`load_engine` replays repeated shapes as CUDA graphs, prefers exact profiles, and heeds what `verify` found."""

import hashlib
import json

import numpy as np
import pytest

from enginebuild.trt.runtime import replay
from enginebuild.trt.runtime.loader import load_engine
from tests.gpu.test_loader import rows
from tests.trt import fake
from tests.trt.graphs import EXPAND, LINEAR, SUM, TWO

LOOP = """(float[batch,4] x) => (float[batch,4] y) <int64 most = {100}, bool go = {1}> {
    y = Loop(most, go, x) <body = body(int64 i, bool c, float[batch,4] v) => (bool more, float[batch,4] w)
        <float two = {2}, float limit = {1000}> {
        w = Mul(v, two)  top = ReduceMax<keepdims=0>(w)  more = Less(top, limit) }> }"""


def call(engine, count, start=0):
    """Whether a call with `count` rows was replayed. Its outputs must be right."""
    x = rows(count, start)
    np.testing.assert_array_equal(engine(x, rows(count))["gap"], np.full((count, 4), start))
    return engine._context.was_replayed


def test_shapes_that_alternate_are_replayed_from_their_fourth_call(build):
    engine = load_engine(build(SUM, TWO).path)
    replayed = [[call(engine, count, start) for count in (1, 9, 4)] for start in range(6)]
    assert replayed == [[False] * 3] * 3 + [[True] * 3] * 3
    assert not call(engine, 2)


def test_a_replay_leaves_earlier_outputs_alone(build):
    engine = load_engine(build(SUM).path)
    results = [engine(rows(2, start), rows(2))["gap"] for start in range(8)]
    assert [each.max() for each in results] == list(range(8))


def test_it_can_be_turned_off(build):
    engine = load_engine(build(SUM).path, cuda_graphs=False)
    assert not any(call(engine, 2, start) for start in range(6))


def test_the_number_of_graphs_is_bounded_and_only_an_idle_one_gives_way(build, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 2)
    monkeypatch.setattr(replay, "IDLE_CALLS", 20)
    engine = load_engine(build(SUM).path)
    for start in range(8):
        replayed = [call(engine, count, start) for count in (1, 2, 3)]
    assert replayed == [True, True, False]
    for start in range(15):
        replayed = [call(engine, count, start) for count in (2, 3)]
    assert replayed == [True, True]
    assert not call(engine, 1)


def test_the_buffers_of_graphs_are_bounded_and_freed(build, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BUFFER_BYTES", 3 * 4 * rows(1).nbytes)
    before = set(fake.cuda.allocations)
    with load_engine(build(SUM).path) as engine:
        for start in range(5):
            replayed = [call(engine, count, start) for count in (4, 2, 3, 1)]
        assert replayed == [False, True, False, True]
    assert set(fake.cuda.allocations) <= before


def test_an_exact_profile_is_preferred_to_an_earlier_one_that_fits(build):
    engine = load_engine(build(SUM, [{"batch": [1, 2, 4]}, {"batch": [2, 2, 2]}]).path)
    for count, profile in ((2, 1), (3, 0)):
        call(engine, count)
        assert engine._context.launcher.trt_context.active_optimization_profile == profile


def test_an_engine_with_a_shape_tensor_is_launched_plainly(build):
    engine = load_engine(build(EXPAND, [{"n": [1, 3, 6]}], feeds={"size": {"values": ["n", 4]}}).path)
    for start in range(6):
        np.testing.assert_array_equal(engine(rows(1, start), [2, 4])["y"], -rows(1, start).repeat(2, 0))
    assert not engine._context.was_replayed


def test_a_loop_that_depends_on_the_data_stays_right(build):
    engine = load_engine(build(LOOP).path)
    for value, expected in [(1, 1024), (600, 1200), (3, 1536)] * 3:
        assert engine(np.full((2, 4), value, np.float32))["y"].max() == expected


def test_a_failed_capture_falls_back(faked, monkeypatch):
    engine = load_engine(faked(SUM).path)
    monkeypatch.setenv("FAKE_ERROR", "capture: operation not permitted when stream is capturing")
    assert not any(call(engine, 2, start) for start in range(8))
    assert "not permitted" in engine._context.replays.obstacle


def test_verify_checks_the_replay(build):
    built = build(LINEAR, TWO)
    assert built.verify(corners=built.corners())[0]["speedups"]["cuda_graphs"] == "right"


def test_verify_finds_a_graph_that_does_nothing(faked, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "replay")
    built = faked(LINEAR.replace("Relu", "Neg"))
    facts, _ = built.verify(corners=built.corners())
    assert (facts["errors"], facts["speedups"]["cuda_graphs"]) == ({"y": 0}, "wrong")
    assert "wrong as a CUDA graph" in built.warnings[0]


@pytest.mark.parametrize(
    ("changes", "graphs", "specialised"),
    [
        ({}, True, True),
        ({"cuda_graphs": "wrong"}, False, True),
        ({"specialised": "less accurate"}, True, False),
        ({"gpu": "NVIDIA H200, sm90"}, True, False),
        ({"sha256": "0" * 64}, True, False),
    ],
)
def test_the_manifest_decides_the_defaults(faked, changes, graphs, specialised):
    path = faked(SUM).path
    found = {"gpu": "NVIDIA L4, sm89", "specialised": "right", **changes}
    digest = changes.get("sha256", hashlib.sha256(path.read_bytes()).hexdigest())
    entry = {"path": path.name, "size": path.stat().st_size, "sha256": digest, "verification": found}
    path.with_name("manifest.json").write_text(json.dumps({"artifacts": [entry]}))
    assert load_engine(path)._context.speedups == (graphs, specialised, "NONE")
    assert load_engine(path, specialise=False, cuda_graphs=True)._context.speedups == (True, False, "NONE")
