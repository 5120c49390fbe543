"""New weights give the bytes of a clean export: from the kept program where that is sound, and else by tracing."""

import copy
import ctypes
import math
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from enginebuild.core.job import BY_PRODUCT
from enginebuild.steps import export
from tests import jobs

slow = pytest.mark.slow


class Net(nn.Module):
    """Its `last` takes the module and the result so far. Tests set it to a function that only tracing calls."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 1)
        self.norm = nn.BatchNorm1d(2)
        self.gain = nn.Parameter(torch.ones(()))
        self.mean = torch.tensor([[0.5], [0.25]])
        self.last = lambda self, y: y

    def forward(self, x):
        y = self.norm(self.conv(x - self.mean)) * self.gain
        return self.last(self, y) if torch.compiler.is_exporting() else y


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Exports a model whose weights are all `value`. Returns its folder, its files, and whether it was traced."""
    monkeypatch.setattr(math, "stash", None, raising=False)  # a place that no walk from the model reaches

    def run(value, given, factory=Net, wrap=None, **entries):
        sys.modules["model_under_test"] = types.SimpleNamespace(make=factory, wrap=wrap)
        path = Path(tempfile.mkdtemp(dir=tmp_path), "weights.pt")
        state = {name: each for name, each in factory().state_dict().items() if isinstance(each, torch.Tensor)}
        torch.save({name: torch.full_like(each, value) for name, each in state.items()} | entries, path)
        model = {"factory": "model_under_test:make", "weights": str(path), "call": {}, "outputs": []}
        model["wrap"] = wrap and "model_under_test:wrap"
        model["inputs"] = [{"name": "x", "dtype": "float32", "shape": ["batch", 2, 3]}]
        params = {"torch": model, "export": {}, "examples": {"batch": 2}, "feeds": {}}
        job = jobs.job(tmp_path, params, **({BY_PRODUCT: given} if given else {}))
        facts = export.run(job)
        files = {file.name: file.read_bytes() for file in job.out.iterdir() if file.name != BY_PRODUCT}
        log = capsys.readouterr().out
        (job.out.parent / "log").write_text(log)
        return job.out, (files, facts), "the kept program is used" not in log

    return run


def copied_and_scaled(net):
    net = copy.deepcopy(net)
    net.conv.weight.data *= net.gain
    net.register_buffer("shift", net.conv.bias.data.sum(), persistent=False)
    net.last = lambda self, y: y + self.shift + torch.tensor([1.0, 2.0, 3.0])
    return net


@pytest.mark.parametrize("wrap", [copied_and_scaled, pytest.param(None, marks=slow)])
def test_the_kept_program_gives_what_torch_does_although_the_optimiser_reads_the_weights(run, tmp_path, wrap):
    """With weights of 1, the optimiser drops the gain and merges equal tensors."""
    kept, ones, _ = run(1, tmp_path, wrap=wrap)
    _, twos, is_traced = run(2, kept, wrap=wrap)
    assert not is_traced
    assert twos == run(2, None, wrap=wrap)[1]
    assert ones == run(1, None, wrap=wrap)[1]
    assert b"Mul" in twos[0]["model.onnx"]
    assert b"Mul" not in ones[0]["model.onnx"]


def stashing(read):
    """A `wrap` that keeps `read(gain)` in a library's module."""

    def wrap(net):
        math.stash = read(net.gain.data)
        net.last = lambda self, y: y + math.stash
        return net

    return wrap


def raises(gain):
    try:
        torch.linalg.cholesky((gain - 2.5).reshape(1, 1))
    except RuntimeError:
        return 5
    return 7


def in_a_thread(net):
    with ThreadPoolExecutor() as pool:
        number = pool.submit(net.gain.item).result()
    net.last = lambda self, y: y + number
    return net


def derived_attribute(net):
    net.mean = net.mean * net.gain.data
    return net


def weight_in_a_closure(net):
    gain = net.gain
    net.last = lambda self, y: y + gain.tolist()
    return net


def early_view():
    net = Net()
    view = net.gain.detach().numpy()
    net.last = lambda self, y: y + float(view)
    return net


class ReadsWhileLoading(Net):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        stashing(float)(self)


class MergesForInference(Net):
    def train(self, mode=True):
        return stashing(float)(super().train(mode))


class ReadsInForward(Net):
    def forward(self, x):
        if not torch.compiler.is_exporting():
            math.stash = float(self.gain)
        return super().forward(x) + math.stash


class HasExtraState(Net):
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        math.stash = state
        self.last = lambda self, y: y + math.stash


WAYS = {
    "item": {"wrap": stashing(torch.Tensor.item)},
    "thread": {"wrap": in_a_thread},
    "closure": {"wrap": weight_in_a_closure},
}
MORE_WAYS = {
    "branch": {"wrap": stashing(lambda gain: 5 if gain > 2.5 else 7)},
    "numpy": {"wrap": stashing(lambda gain: float(gain.numpy()))},
    "text": {"wrap": stashing(lambda gain: float(f"{gain:.1f}"))},
    "address": {"wrap": stashing(lambda gain: ctypes.c_float.from_address(gain.data_ptr()).value)},
    "shape": {"wrap": stashing(lambda gain: len((torch.arange(9) < gain).nonzero()))},
    "exception": {"wrap": stashing(raises)},
    "tensor in a library": {"wrap": stashing(torch.exp)},
    "attribute": {"wrap": derived_attribute},
    "early view": {"factory": early_view},
    "hook": {"factory": ReadsWhileLoading},
    "train": {"factory": MergesForInference},
    "forward": {"factory": ReadsInForward},
}


@pytest.mark.parametrize("name", [*WAYS, *(pytest.param(name, marks=slow) for name in MORE_WAYS)])
def test_a_model_whose_graph_follows_from_its_weights_is_traced_again(run, tmp_path, name):
    way = (WAYS | MORE_WAYS)[name]
    kept, _, _ = run(2, tmp_path, **way)
    assert run(3, kept, **way)[2]


@slow
def test_extra_state_in_the_checkpoint_is_no_weight(run, tmp_path):
    kept, _, _ = run(2, tmp_path, HasExtraState, _extra_state=5)
    assert not run(3, kept, HasExtraState, _extra_state=5)[2]
    assert run(3, kept, HasExtraState, _extra_state=7)[2]


def test_the_log_says_that_the_other_exporter_keeps_no_program(run, tmp_path):
    def branching(net):
        net.last = lambda self, y: y if self.gain.item() > 0 else -y
        return net

    kept, _, _ = run(2, tmp_path, wrap=branching)
    assert not (kept / BY_PRODUCT).exists()
    assert "the traced program is not kept: the export needed torchscript" in (kept.parent / "log").read_text()


def test_a_wrap_that_is_watched_may_trace_the_model_itself(run, tmp_path):
    kept, _, _ = run(2, tmp_path, wrap=lambda net: torch.jit.trace(net.conv, torch.ones(2, 2, 3)))
    assert [file.name for file in kept.iterdir()] == ["model.onnx"]


@slow
@pytest.mark.parametrize(("old", "new"), [(b'"version": 1', b'"version": 0'), (b'"names"', b'"')])
def test_a_kept_program_of_another_version_or_form_is_passed_over(run, tmp_path, old, new):
    kept, files, _ = run(2, tmp_path)
    (kept / BY_PRODUCT).write_bytes((kept / BY_PRODUCT).read_bytes().replace(old, new, 1))
    assert run(2, kept)[1:] == (files, True)
