import argparse
import collections
import os
import pathlib
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from enginebuild.errors import StepError
from enginebuild.pytorch import loading
from tests.jobs import job


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 2)))


def parallel():
    return nn.DataParallel(network())


def compiled():
    return torch.compile(network())


def tied():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    return model


def weights(value=2.0):
    return {name: torch.full_like(tensor, value) for name, tensor in network().state_dict().items()}


def prefixed(prefix, value=2.0):
    return {prefix + name: tensor for name, tensor in weights(value).items()}


class AttributeDict(dict):
    pass


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def described(**keys):
    return {"wrap": None, "call": {}, "inputs": [], "outputs": [], **keys}


def load(tmp_path, content, factory="network", **keys):
    path = tmp_path / "weights"
    if content is not None:
        torch.save(content, path)
    if factory:
        keys["factory"] = f"{__name__}:{factory}"
    return loading.load(described(weights=str(path), **keys), job(tmp_path, {})).module


def value(module):
    assert type(module) is nn.Sequential
    assert not module.training
    (found,) = {float(x) for parameter in module.parameters() for x in parameter.flatten()}
    return found


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, data=pathlib.Path("x")),
    "best": np.float64(0.9),
    "history": np.arange(3),
    "hyper_parameters": AttributeDict(a=1),
    "meters": collections.defaultdict(list, loss=[1.0]),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
}


@pytest.mark.parametrize(
    "content",
    [
        weights(),
        prefixed("module."),
        prefixed("_orig_mod."),
        prefixed("module._orig_mod."),
        {"state_dict": weights()},
        {"model": prefixed("module."), "epoch": 3},
        {"state_dict": prefixed("model."), **EXTRAS},
        {"model": weights(), "ema": weights()},
        {name.replace("2.0.", "2.module.0."): tensor for name, tensor in weights().items()},
        {name: t.half() if t.is_floating_point() else t for name, t in weights().items()},
    ],
)
def test_it_loads_with_no_setting(tmp_path, content):
    module = load(tmp_path, content)
    assert (value(module), module[0].weight.dtype) == (2, torch.float32)


@pytest.mark.parametrize("factory", ["parallel", "compiled"])
def test_a_wrapped_module_is_unwrapped(tmp_path, factory):
    assert value(load(tmp_path, prefixed("module."), factory)) == 2


def test_safetensors_with_tied_weights_and_the_legacy_format(tmp_path):
    safetensors.torch.save_file({"0.weight": torch.full((4, 4), 2.0)}, tmp_path / "weights")
    assert value(load(tmp_path, None, "tied")) == 2
    torch.save({"model": weights(), **EXTRAS}, tmp_path / "weights", _use_new_zipfile_serialization=False)
    assert value(load(tmp_path, None)) == 2


def test_tensors_saved_from_cuda(tmp_path):
    torch.save(weights(), tmp_path / "cpu")
    with zipfile.ZipFile(tmp_path / "cpu") as old, zipfile.ZipFile(tmp_path / "weights", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert b"cuda:0" in (tmp_path / "weights").read_bytes()
    assert value(load(tmp_path, None)) == 2


@pytest.mark.parametrize(
    "content",
    [
        {"model": weights(), "ema": weights(3)},
        {"model": weights(), "ema": {"module": weights(3), "updates": 7}},
        {"state_dict": prefixed("model.") | prefixed("ema.", 3)},
    ],
)
def test_several_candidates_need_a_key(tmp_path, content):
    with pytest.raises(StepError, match=r"set `key`.*model.*ema"):
        load(tmp_path, content)
    assert value(load(tmp_path, content, key="ema")) == 3
    assert value(load(tmp_path, content, key="model")) == 2
    with pytest.raises(StepError, match="no state dict under 'best'"):
        load(tmp_path, content, key="best")


def test_it_never_loads_loosely(tmp_path):
    state = weights()
    state["head.weight"] = state.pop("0.bias")
    with pytest.raises(StepError, match=r"missing keys \(1\): 0.bias\nunexpected keys \(1\): head.weight"):
        load(tmp_path, state)
    with pytest.raises(StepError, match=r"size mismatch for 0\.bias"):
        load(tmp_path, weights() | {"0.bias": torch.ones(9)})


def test_a_pickled_module_needs_a_setting(tmp_path):
    module = network()
    module.load_state_dict(weights())
    with pytest.raises(StepError, match=r"runs code.*allow_pickle"):
        load(tmp_path, module)
    assert value(load(tmp_path, module, allow_pickle=True)) == 2
    assert value(load(tmp_path, {"model": module}, factory=None, allow_pickle=True)) == 2


def test_no_code_in_the_file_runs(tmp_path):
    with pytest.raises(StepError, match="allow_pickle"):
        load(tmp_path, {"model": weights(), "hook": Runs(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"junk\n", r"no checkpoint \(KeyError: "),
        (lambda data: safetensors.torch.save(weights())[:-9], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named_as_such(tmp_path, damage, message):
    torch.save(weights(), tmp_path / "weights")
    (tmp_path / "weights").write_bytes(damage((tmp_path / "weights").read_bytes()))
    with pytest.raises(StepError, match=message):
        load(tmp_path, None)


def test_a_factory_is_seeded(tmp_path):
    description = described(factory=f"{__name__}:network")
    first, second = (loading.load(description, job(tmp_path, {})).module for _ in range(2))
    assert torch.equal(first[0].weight, second[0].weight)


def test_a_description_may_name_its_loader(tmp_path):
    description = described(loader="factory", factory=f"{__name__}:network", repo="a key of another source")
    assert type(loading.load(description, job(tmp_path, {})).module) is nn.Sequential
