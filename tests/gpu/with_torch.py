"""Run by test_torch.py in a process of its own, as a user's program: pytest's never imports torch."""

import sys

import pytest
import torch

from enginebuild.trt.runtime.loader import load_engine


def rows(count):
    return torch.arange(4.0 * count, device="cuda").reshape(count, 4)


def tensors_come_back_as_they_went_in(engine):
    for a, b in [(rows(3), rows(3)), (rows(9), rows(9).cpu().numpy()), (rows(2).cpu(), rows(2).cpu())]:
        total = engine(a, b)["sum"]
        assert total.device == a.device
        assert torch.equal(total, 2 * a)


def tensors_are_used_in_place(engine):
    a = rows(4)
    engine(a, a)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    engine(a, a)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(engine.outputs)


def strided_and_misaligned_tensors_are_right(engine):
    a = rows(8)[::2]
    b = rows(5).flatten()[1:17].view(4, 4)
    assert torch.equal(engine(a, b)["gap"], a - b)


def work_is_on_the_current_stream(engine):
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            a = torch.zeros(4, 4, device="cuda")
            torch.cuda._sleep(100_000_000)  # an engine on another stream would read the zeros
            a += 3
            assert engine(a, a)["sum"].eq(6).all()


def a_repeated_shape_is_replayed_on_the_current_stream_and_earlier_outputs_stay(engine):
    results = []
    for step in range(12):
        with torch.cuda.stream(torch.cuda.Stream() if step % 2 else torch.cuda.default_stream()):
            a = torch.zeros(6, 4, device="cuda")
            torch.cuda._sleep(10_000_000)
            a += step
            results.append((a, engine(a, a)["sum"]))
    assert engine._context.was_replayed
    torch.cuda.synchronize()
    assert [total.unique().tolist() for _, total in results] == [[2 * step] for step in range(12)]


def a_caller_may_capture_a_graph_of_their_own(engine):
    a = rows(7)
    for _ in range(5):
        engine(a, a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = engine(a, a)["sum"]
    a += 1
    graph.replay()
    assert torch.equal(total, 2 * a)


def a_wrong_type_gets_a_sentence(engine):
    with pytest.raises(ValueError, match="'a' is float16, but the engine takes float32"):
        engine(rows(2).half(), rows(2))


def main(two_inputs, with_empty, with_size, data_dependent=None):
    engine = load_engine(two_inputs)
    tensors_come_back_as_they_went_in(engine)
    tensors_are_used_in_place(engine)
    strided_and_misaligned_tensors_are_right(engine)
    work_is_on_the_current_stream(engine)
    a_wrong_type_gets_a_sentence(engine)
    a_repeated_shape_is_replayed_on_the_current_stream_and_earlier_outputs_stay(engine)
    a_caller_may_capture_a_graph_of_their_own(engine)
    assert torch.equal(load_engine(with_empty)(rows(0), rows(1))["all"], rows(1))
    assert torch.equal(load_engine(with_size)(rows(1), torch.tensor([3, 4]).cuda())["y"], -rows(1).expand(3, 4))
    if data_dependent:
        x = torch.tensor([0.0, 1, 0, 2]).cuda()
        assert load_engine(data_dependent)(x)["where"].tolist() == [[1, 3]]


if __name__ == "__main__":
    main(*sys.argv[1:])
