"""Run a model on guessed inputs, just as `make` will, and keep what works."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from enginebuild.accuracy import inputs
from enginebuild.accuracy.cases import Arrays
from enginebuild.common import faults, repository, shapes
from enginebuild.common.contracts import Feed, TorchModel
from enginebuild.common.settings import CallSettings
from enginebuild.errors import StepError
from enginebuild.guessing.inputs import MAIN_INPUTS, Guess
from enginebuild.pytorch import call, modules


class Failed(StepError):
    """The model does not run on some inputs. The message is the model's own."""


def bare_description() -> TorchModel:
    """The keys that every PyTorch source has, with nothing set."""
    return {"wrap": None, "call": {}, "inputs": [], "outputs": []}


class Trial:
    """One way of calling one module."""

    def __init__(self, module: torch.nn.Module, settings: CallSettings | None = None) -> None:
        self.module = module
        self.call = settings or {}

    def arrays(self, guess: Guess, sizes: Mapping[str, int] | None = None) -> Arrays:
        """Random inputs. A dimension that `sizes` lacks is at its opt, but a batch is of two rows."""
        usual = {dim: opt for dim, (_, opt, _) in guess.ranges.items()}
        usual |= dict.fromkeys(shapes.names(each["shape"][0] for each in guess.inputs), 2)
        feeds: dict[str, Feed] = {each["name"]: {"range": each["range"]} for each in guess.inputs if "range" in each}
        return inputs.make(guess.inputs, {**usual, **(sizes or {})}, feeds)

    def run(self, arrays: Arrays) -> Arrays:
        """Every tensor that the model returns. Raises Failed."""
        modules.seed()
        try:
            flat = call.Flat(self.module, {**bare_description(), "call": self.call})
            flat.bind(list(arrays))
            return flat.run([array.copy() for array in arrays.values()])
        except Exception as error:
            faults.raise_if_machine_fault(error)
            print(f"it fails on {[(name, array.shape) for name, array in arrays.items()]}: {error!r}")
            raise Failed(repository.first_line(error)) from error

    def runs(self, guess: Guess, sizes: Mapping[str, int]) -> bool:
        try:
            self.run(self.arrays(guess, sizes))
        except Failed:
            return False
        return True

    def settle(self, guesses: Iterable[Guess]) -> tuple[Guess, Arrays]:
        """The first guess that runs, cut down to what the model takes and uses; and the model's outputs for it.

        Raises the first guess's Failed if none runs.
        """
        failures = []
        for guess in guesses:
            try:
                fitted = self._fitted(guess)
                arrays = self.arrays(fitted)
                outputs = self.run(arrays)
            except Failed as error:
                failures.append(error)
                continue
            used = [
                name for name in arrays if name in (*MAIN_INPUTS, fitted.names[0]) or self._uses(name, arrays, outputs)
            ]
            return fitted.only(used), outputs
        raise failures[0]

    def _fitted(self, guess: Guess) -> Guess:
        """With a range of `tokens` that the model takes. Raises Failed unless it runs at the least of other sizes."""
        least = shapes.corners(guess.ranges)[0]
        if "tokens" not in guess.ranges:
            self.run(self.arrays(guess, least))
            return guess
        _, opt, high = guess.ranges["tokens"]
        powers = [2**exponent for exponent in range(high.bit_length())]
        low = next((size for size in powers if self.runs(guess, {**least, "tokens": size})), high)
        # Some tables of positions start at 2, and some configs overstate theirs.
        longest = [size for size in (high, high - 1, high - 2, *reversed(powers)) if size > low]
        high = next((size for size in longest if self.runs(guess, {**least, "tokens": size})), low)
        return guess.with_range("tokens", low, opt, high)

    def _uses(self, name: str, arrays: Arrays, outputs: Arrays) -> bool:
        """Whether other values of an input, or none, change an output. `make` refuses an input that is not used."""
        array = arrays[name]
        changed = array.copy()
        if "mask" in name:
            half = array.shape[-1] // 2
            changed[0, ..., half:] = 0
            changed[-1, ..., :half] = 0
        else:
            changed = (array == 0).astype(array.dtype)
        try:
            variants = [self.run({**arrays, name: changed}), self.run({k: v for k, v in arrays.items() if k != name})]
        except Failed:
            return True
        return not all(
            np.array_equal(array, variant.get(key, ()), equal_nan=True)
            for variant in variants
            for key, array in outputs.items()
        )
