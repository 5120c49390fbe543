"""Guess a PyTorch model's inputs for `init`: from the first layer of a factory's module."""

import inspect
import itertools

import torch

from enginebuild.accuracy import inputs
from enginebuild.common import faults, shapes
from enginebuild.common.contracts import GuessedInput, GuessedModel, TorchModel
from enginebuild.common.shapes import Dim
from enginebuild.core.job import Job
from enginebuild.pytorch import call, loading

_IMAGE_SIDES = (224, 256, 32, 28, 8, 16, 64, 96, 128, 299, 384, 512, 640)
"""Likeliest first."""
_MAX_VOLUME_SIDE = 64
_MAX_GUESSES = 200
_SIZES = {"batch": 2, "tokens": 4}
"""The sizes at which a guess is run."""


def of_module(description: TorchModel, job: Job[object]) -> GuessedModel:
    """Run the model on one guess after another. If it runs on none, report the first, with `failed`."""
    flat = call.Flat(loading.load(description, job).module, description)
    names = _required_arguments(flat.model) or ["x"]
    flat.bind(names)
    candidates = [_candidates(flat.model, name) for name in names]
    for guessed in itertools.islice(itertools.product(*candidates), _MAX_GUESSES):
        dims = shapes.names(dim for each in guessed for dim in each["shape"])
        sizes = {dim: _SIZES[dim] for dim in dims}
        try:
            outputs = flat.run(list(inputs.make(guessed, sizes, {}).values()))
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            faults.raise_if_machine_fault(error)
            continue
        return {"inputs": list(guessed), "outputs": list(outputs), "ranges": {"tokens": _token_range(flat.model)}}
    return {"inputs": [each[0] for each in candidates], "outputs": [], "failed": True}


def _required_arguments(model: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]


def _token_range(model: torch.nn.Module) -> list[int]:
    """No longer than any embedding table, since one of them may be of positions."""
    table_lengths = [layer.num_embeddings for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
    longest = min([128, *table_lengths])
    return [1, min(32, longest), longest]


def _candidates(model: torch.nn.Module, name: str) -> list[GuessedInput]:
    """What the input `name` may be, going by the model's first layer. The likeliest comes first."""
    telling = (torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.nn.Embedding, torch.nn.RNNBase)
    first_layer = next((layer for layer in model.modules() if isinstance(layer, telling)), None)
    found: list[GuessedInput] = []
    if first_layer is not None and isinstance(first_layer, torch.nn.Embedding):
        last_token = first_layer.num_embeddings - 1
        found.append({"name": name, "dtype": "int64", "shape": ["batch", "tokens"], "range": [0, last_token]})
    for shape in _float_shapes(first_layer):
        found.append({"name": name, "dtype": "float32", "shape": ["batch", *shape]})
    return found


def _float_shapes(layer: torch.nn.Module | None) -> list[list[Dim]]:
    """The shapes, without the batch axis, of the floats that a model with this first layer may take."""
    if layer is None:
        return [[3, 224, 224]]
    if isinstance(layer, torch.nn.Embedding):
        return [["tokens"]]
    if isinstance(layer, torch.nn.Linear):
        return [[layer.in_features], ["tokens", layer.in_features]]
    if isinstance(layer, torch.nn.RNNBase):
        return [["tokens", layer.input_size]]
    rank = len(layer.kernel_size)  # a convolution
    sides = [side for side in _IMAGE_SIDES if rank < 3 or side <= _MAX_VOLUME_SIDE]
    return [[layer.in_channels, *[side] * rank] for side in sides]
