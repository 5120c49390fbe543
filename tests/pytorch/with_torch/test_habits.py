"""Caches, state, noise, GPUs and lists of inputs, as people write them."""

import collections
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from enginebuild.errors import StepError
from enginebuild.pytorch import devices
from tests.pytorch.with_torch.exporting import Export, of_function

STEPS = {"x": ["batch", "steps"]}


def in_attribute(self, x):
    if self.kept is None or self.kept.shape[0] != x.shape[1]:
        self.kept = torch.arange(x.shape[1]).float()
    return x + self.kept


def in_dict(self, x):
    if "ramp" not in self.kept or len(self.kept["ramp"]) != x.shape[1]:
        self.kept["ramp"] = torch.arange(x.shape[1]).float()
    return x + self.kept["ramp"]


def in_object(self, x):
    if self.kept.size is None or self.kept.size != x.shape[1] // 16:
        self.kept.size = x.shape[1] // 16
        self.kept.ramp = torch.arange(x.shape[1] // 16 + 1).float()
    return x + self.kept.ramp.sum()


@pytest.mark.parametrize(
    ("forward", "kept", "exporter"),
    [
        (in_attribute, lambda: None, None),
        (in_dict, dict, "torchscript"),
        (in_object, lambda: types.SimpleNamespace(size=None), "torchscript"),
    ],
)
def test_a_cache_is_exported_empty(tmp_path, forward, kept, exporter):
    assert Export(tmp_path, of_function(forward, kept=kept), STEPS, exporter).error(batch=1, steps=50) < 1e-6


def test_a_cache_that_no_input_changes_gives_the_graph_of_a_constant(tmp_path):
    """As it did before caches were emptied, so that no engine is built again."""
    lazy = Export(tmp_path, of_function(in_attribute, kept=lambda: None))
    constant = Export(tmp_path, of_function(in_attribute, kept=lambda: torch.arange(8.0)))
    assert lazy.path.read_bytes() == constant.path.read_bytes()


def test_weights_that_the_first_run_makes_or_rescales_are_kept(tmp_path):
    def forward(self, x):
        if not self.is_scaled:
            self.gain.data.div_(2)
            self.is_scaled = True
        return self.linear(x) * self.gain

    attributes = {"linear": lambda: nn.LazyLinear(3), "gain": lambda: nn.Parameter(torch.ones(3)), "is_scaled": bool}
    assert Export(tmp_path, of_function(forward, **attributes), {"x": [2, 8]}).error() < 1e-6


def smoothing(self, x):
    self.kept.copy_(0.5 * self.kept + x.mean(0))
    return x + self.kept


def first_frame(self, x):
    if self.kept is None:
        self.kept = x
    return x - self.kept + 1


def counter(self, x):
    self.kept += 1
    return x * self.kept


def window(self, x):
    self.kept.append(x)
    return torch.stack(list(self.kept)).mean(0)


def learning(self, x):
    self.kept.data += x.mean(0)
    return x + self.kept


@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (smoothing, lambda: nn.Buffer(torch.zeros(8))),
        (first_frame, lambda: None),
        (counter, int),
        (window, lambda: collections.deque(maxlen=3)),
        (learning, lambda: nn.Parameter(torch.zeros(8))),
    ],
)
def test_state_is_named(tmp_path, forward, kept):
    with pytest.raises(StepError, match=r"(?s)changes the model's `0\.kept.*an input and an output"):
        Export(tmp_path, lambda: nn.Sequential(of_function(forward, kept=kept)()))


def test_state_outside_the_model_is_an_error(tmp_path):
    calls = []
    with pytest.raises(StepError, match="global variable"):
        Export(tmp_path, of_function(lambda self, x: x * len(calls.append(1) or calls)))


def test_what_is_only_written_is_no_state(tmp_path):
    def forward(self, x):
        self.calls += 1
        self.last = x.relu()
        return self.last

    assert Export(tmp_path, of_function(forward, calls=int)).error(batch=5) == 0


def every_draw(self, x):
    normal = torch.distributions.Normal(x, x.exp(), validate_args=False)
    discrete = torch.bernoulli(x.sigmoid()), torch.randint(5, x.shape).float()
    return torch.randn_like(x), torch.rand(8) * x, normal.rsample(), functional.gumbel_softmax(x), *discrete


@pytest.mark.parametrize(
    ("forward", "exporter"),
    [
        (lambda self, x: x + x.exp() * torch.randn_like(x) - torch.rand(x.shape[0], 1), "torchscript"),
        (every_draw, "dynamo"),
    ],
)
def test_noise_is_held_equal(tmp_path, forward, exporter):
    assert Export(tmp_path, of_function(forward), exporter=exporter).error(batch=40) < 1e-5


def test_noise_from_numpy_is_an_error(tmp_path):
    with pytest.raises(StepError, match="random numbers from numpy"):
        Export(tmp_path, of_function(lambda self, x: x + np.random.rand()))


@pytest.mark.parametrize(
    "factory",
    [
        of_function(lambda self, x: x + torch.ones(8).cuda()),
        of_function(lambda self, x: x + torch.ones(8).to("cuda:1", torch.float32)),
        of_function(lambda self, x: x.to(device=torch.device("cuda")) + torch.arange(8, device=0)),
        of_function(lambda self, x: x.type(torch.cuda.FloatTensor) + torch.cuda.FloatTensor([1.0])),
        of_function(lambda self, x: torch.cuda.synchronize() or x + 1),
        lambda: nn.Linear(8, 2).cuda(),
        lambda: nn.Linear(8, 2).to("cuda"),
    ],
)
def test_a_gpu_that_the_code_names_is_not_needed(tmp_path, factory):
    with devices.redirection:
        assert Export(tmp_path, factory).error(batch=3) < 1e-6


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (lambda self, features, mask=None: torch.cat(features) - features[1][0], ["features.1", "features.0"]),
        (lambda self, x, data: x + data["lanes"][0] * data["map"]["roads"], ["data.lanes.0", "x", "data.map.roads"]),
        (lambda self, levels: levels["0"] - levels["1"], ["levels.0", "levels.1"]),
        (lambda self, features: features[0] - features[1], ["maps.0", "maps.1"]),
        (lambda self, input: input.relu(), ["input.1"]),
        (lambda self, x, y: x - y, ["x.0", "x.1"]),
    ],
)
def test_dotted_names(tmp_path, forward, names):
    assert Export(tmp_path, of_function(forward), dict.fromkeys(names, ("batch", 8))).error(batch=3) < 1e-6


def attending(window):
    """Each new token attends to those up to `window` places before it."""

    def forward(self, input_ids, attention_mask):
        keys = torch.arange(attention_mask.shape[1])
        distances = keys[-input_ids.shape[1] :, None] - keys
        visible = (distances >= 0) & (distances <= window) & attention_mask[:, None].bool()
        values = attention_mask[..., None].float()
        return functional.scaled_dot_product_attention(input_ids[..., None].float(), values, values, visible)

    return of_function(forward)


@pytest.mark.parametrize(
    ("window", "length", "mask", "is_warned_of"),
    [
        (8, "new", [1, 1, 0, 0], False),
        (1, "new", [1, 1, 1, 0], True),
        (1, "past+new", [1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1], False),
    ],
)
def test_made_up_padding_leaves_no_token_with_nothing_to_attend_to(tmp_path, window, length, mask, is_warned_of):
    exported = Export(tmp_path, attending(window), {"input_ids": [1, "new"], "attention_mask": [1, length]})
    assert exported.padded_case(new=4, past=8).inputs["attention_mask"].tolist() == [mask]
    assert any("attends to nothing" in warning for warning in exported.warnings) == is_warned_of
