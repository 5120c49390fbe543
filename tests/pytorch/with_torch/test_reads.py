"""A TorchScript trace that would hold for its example alone is refused, and one that is right is not."""

import logging

import numpy as np
import pytest
import torch

from enginebuild.errors import StepError
from enginebuild.pytorch import exporters
from tests.pytorch.with_torch.exporting import Export, of_function


def branch(self, x):
    if x.max() > 10:
        x = x / 255
    return x * 2


def through_a_view(self, x):
    peak = torch.zeros(3)
    peak[1] = x.max()
    return x if peak.sum() > 10 else -x


def halving(self, x):
    while x.norm() > 100:
        x = x / 2
    return x + 1


def one_line(self, x):
    if x.max() > 10: x = x / 255  # noqa: E701  # fmt: skip
    return x * 2


def raise_or_else(self, x):
    if x.min() < -1000:
        raise ValueError("out of range")
    else:  # noqa: RET506
        x = x / 255
    return x * 2


@torch.jit.script
def scripted_peak(x):
    return x.max()


VALUE_READS = pytest.mark.parametrize(
    ("forward", "text"),
    [
        (branch, "if x.max() > 10:"),
        (through_a_view, "peak.sum() > 10"),
        (halving, "while x.norm() > 100:"),
        (one_line, "if x.max() > 10:"),
        (raise_or_else, "if x.min() < -1000:"),
        (lambda self, x: x / x.max().item(), "item()"),
        (lambda self, x: x / float(x.max()), "float("),
        (lambda self, x: x * max(x.sum(), 100), "max("),
        (lambda self, x: x + torch.from_numpy(np.sort(x.numpy())), "numpy()"),
        (lambda self, x: x + x[0].tolist()[0], "tolist()"),
        (lambda self, x: x + [1, 2][(x.max() > 10).long()], "[1, 2]"),
        (lambda self, x: x + sum(range((x.max() > 10).long())), "range("),
        (lambda self, x: x * torch.tensor([x.max()]), "torch.tensor("),
        (lambda self, x: x + x.data, "x.data"),
        (lambda self, x: x if torch.equal(x, x.relu()) else -x, "torch.equal"),
        (lambda self, x: x if scripted_peak(x) > 10 else -x, "scripted_peak"),
    ],
)


@VALUE_READS
def test_a_value_that_python_reads_is_refused_with_its_line(tmp_path, monkeypatch, forward, text):
    monkeypatch.delitem(exporters.EXPORTERS, "dynamo")  # trying it for the message takes seconds
    with pytest.raises(StepError) as raised:
        Export(tmp_path, of_function(forward))
    first_line, *rest = str(raised.value).splitlines()
    assert first_line.startswith("tests/pytorch/with_torch/test_reads.py:")
    assert text in first_line
    assert "torch.where" in rest[1]


@pytest.mark.slow
@VALUE_READS
def test_dynamo_keeps_a_value_in_the_graph_or_fails(tmp_path, forward, text):
    try:
        exported = Export(tmp_path, of_function(forward), exporter=None)
    except StepError as error:
        assert text in str(error).splitlines()[0]
    else:
        assert max(exported.error(batch=3), exported.error(batch=3, scale=100)) < 1e-5


def only_checks(self, x):
    assert x.min() > -1000, "out of range"
    if torch.isnan(x).any():
        raise ValueError(f"NaN in {x}")
    if x.max() > 1000:
        logging.warning("large: %s", x.max().item())
    print(float(x.mean()))
    return x * 2


@pytest.mark.parametrize(
    "forward",
    [
        only_checks,
        lambda self, x: x * 2 if x.shape[1] == 8 and x.numel() else x,
        lambda self, x: x * self.gain.item() if self.gain > 0 else x,
        lambda self, x: x * torch.ones_like(x)[0, 0].item(),
        lambda self, x: x * self.gain.type_as(x).item(),
        lambda self, x: x[:, : (x.max() > 10).long() + 2],
        lambda self, x: x * x.data.size(1),
    ],
)
def test_reads_of_sizes_and_weights_and_mere_checks_are_accepted(tmp_path, forward):
    exported = Export(tmp_path, of_function(forward, gain=lambda: torch.nn.Parameter(torch.tensor(3.0))))
    assert exported.error(batch=5, scale=100) < 1e-6
    assert exported.warnings == []


def counting(self, x):
    if len(x[x > 10]):
        return x / 255
    return x * 2


def test_a_count_is_a_warning_where_the_spec_chose_torchscript(tmp_path):
    (warning,) = Export(tmp_path, of_function(counting)).warnings
    assert "if len(x[x > 10]):" in warning


@pytest.mark.slow
def test_a_count_stops_the_fallback(tmp_path):
    with pytest.raises(StepError, match=r"if len\(x\[x > 10\]\):`\nPython reads a size that depends on the data"):
        Export(tmp_path, of_function(counting), exporter=None)


def test_torchscript_is_not_recommended_for_a_branch(tmp_path):
    with pytest.raises(StepError) as raised:
        Export(tmp_path, of_function(branch), exporter="dynamo")
    assert "if x.max() > 10:" in str(raised.value).splitlines()[0]
    assert "The torchscript exporter fails too" in str(raised.value)
    assert "TORCH_LOGS" not in str(raised.value)


@pytest.mark.slow
def test_what_the_message_advises_exports(tmp_path):
    def forward(self, x):
        return torch.cond(x.max() > 10, lambda x: x / 255, lambda x: x * 2, (x,))

    exported = Export(tmp_path, of_function(forward), exporter=None)
    assert max(exported.error(batch=3), exported.error(batch=3, scale=100)) < 1e-6
