"""What is tried when the first export fails, and what is said when nothing works."""

import pytest
import torch
from torch import nn

from enginebuild.errors import StepError
from tests.pytorch.with_torch.exporting import Export, of_function

PADDED = {"x": ["batch", "steps", 8], "lengths": ["batch"]}


def encoder():
    def forward(self, x, lengths):
        return self.encoder(x, src_key_padding_mask=torch.arange(x.shape[1]) >= lengths[:, None])

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return of_function(forward, encoder=lambda: nn.TransformerEncoder(layer, 1))()


def packed():
    def forward(self, x, lengths):
        rows = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(rows)[0], batch_first=True, total_length=x.shape[1])[0]

    return of_function(forward, lstm=lambda: nn.LSTM(8, 3, batch_first=True))()


def test_the_fast_path_is_turned_off_and_its_zeros_are_warned_of(tmp_path):
    exported = Export(tmp_path, encoder, {"x": [3, 4, 8], "lengths": [3]})
    assert exported.facts["method"]["adjustments"] == ["no fast path"]
    assert exported.error() < 1e-5
    assert "zeros at padded positions" in exported.warnings[0]
    assert torch.backends.mha.get_fastpath_enabled()


def test_torchscript_follows_dynamo(tmp_path):
    exported = Export(tmp_path, packed, PADDED, exporter=None)
    assert exported.facts["method"] == {"exporter": "torchscript", "adjustments": []}
    assert exported.error(batch=3, steps=6) < 1e-5


@pytest.mark.slow
def test_a_chosen_exporter_is_kept_to(tmp_path):
    with pytest.raises(StepError, match=r"set `export: \{exporter: torchscript\}`"):
        Export(tmp_path, packed, PADDED, exporter="dynamo")


def stepping(self, x):
    total = x[:, 0] * int(x.shape[2])
    for step in range(1, x.shape[1]):
        total = total / 2 + x[:, step]
    return total


@pytest.mark.slow
def test_a_loop_over_a_dynamic_size_is_named(tmp_path):
    with pytest.raises(StepError, match=r"for step in range\(1, x.shape\[1\]\):`\nThe code fixes a dimension"):
        Export(tmp_path, of_function(stepping), {"x": ["batch", "steps", 8]}, exporter=None)


@pytest.mark.slow
def test_an_operator_with_no_translation_is_named_with_its_line(tmp_path):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.T @ x)

    with pytest.raises(StepError, match=r"^tests\S+, in forward: `return torch.linalg.eigvalsh.*\n.*aten._linalg_eigh"):
        Export(tmp_path, of_function(forward), exporter=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "adjustment"),
    [
        ("Mixtral", {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}, "dense experts"),
        ("Mamba", {"state_size": 4}, "scan"),
    ],
)
def test_layers_of_transformers_are_replaced_by_equal_ones(tmp_path, name, settings, adjustment):
    transformers = pytest.importorskip("transformers", "5.27")
    small = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = getattr(transformers, f"{name}Config")(**small, **settings, initializer_range=0.5, use_cache=False)
    model_class = getattr(transformers, f"{name}Model")
    exported = Export(tmp_path, lambda: model_class(config), {"input_ids": ["batch", "tokens"]}, exporter=None)
    assert exported.facts["method"] == {"exporter": "dynamo", "adjustments": [adjustment]}
    assert exported.error(batch=3, tokens=9) < 1e-4
