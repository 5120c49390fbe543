"""Run a model before any exporter does, so that its own errors and habits are not taken for the exporter's."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from enginebuild.accuracy import inputs, measure
from enginebuild.accuracy.cases import Arrays
from enginebuild.common import faults, shapes, usercode, words
from enginebuild.common.contracts import Feed, TensorInfo
from enginebuild.errors import StepError
from enginebuild.pytorch import modules
from enginebuild.pytorch.call import Flat
from enginebuild.pytorch.snapshot import Snapshot

Sizes = Mapping[str, int]

_SAME = 1e-5
"""The error within which two runs of the same code on the same inputs count as equal."""
_NEAR = 1e-3
"""The same for two ways to compute one thing, and for a GPU that sums in any order."""

_STATE_ADVICE = """\
An engine remembers nothing. Make the state an input and an output, in the model or in a `wrap`:
    def forward(self, x, state):
        ...
        return y, new_state
Then add `state` to `inputs`, and feed each `new_state` to the next call."""


class Trial:
    """A model, with made-up inputs. Making one runs the model, and raises StepError if no graph can stand for it."""

    def __init__(self, flat: Flat, described: Sequence[TensorInfo], sizes: Sizes, feeds: Mapping[str, Feed]) -> None:
        self.flat = flat
        self.sizes = sizes
        self._described = described
        self._feeds = feeds
        self._start = Snapshot(flat.model)
        """The module as it is to be exported."""
        self._initialised: Snapshot | None = None
        """The module after a run, if that seems to be the same for any input and yet is not to be exported first."""
        self.outputs = self._first_run()
        self._settle()

    def tensors(self, sizes: Sizes) -> list[torch.Tensor]:
        return self.flat.tensors(list(inputs.make(self._described, sizes, self._feeds).values()))

    def reset(self) -> None:
        """Undo whatever a run or an export has left in the module."""
        self._start.restore()

    @property
    def is_lazy(self) -> bool:
        return self._initialised is not None

    @contextlib.contextmanager
    def initialised(self) -> Iterator[None]:
        """Put the module as its first run leaves it, until the next `reset`."""
        assert self._initialised
        self._initialised.restore()
        yield

    @contextlib.contextmanager
    def starting_here(self) -> Iterator[None]:
        """Meanwhile, `reset` puts the module back as it is now."""
        start = self._start
        self._start = Snapshot(self.flat.model)
        try:
            yield
        finally:
            self.reset()
            self._start = start

    def run(self, sizes: Sizes, seed: int = 0) -> Arrays:
        """The outputs for made-up inputs. Every run draws the same random numbers."""
        arrays = inputs.make(self._described, sizes, self._feeds, seed=seed)
        with same_draws(self.flat.device):
            return self.flat.run(list(arrays.values()))

    def larger_sizes(self) -> Sizes | None:
        """Other sizes that the model runs at: each one more, or else twice as large. None if there are none."""
        one_more = {dim: size + 1 for dim, size in self.sizes.items()}
        doubled = {dim: size * 2 for dim, size in self.sizes.items()}
        for sizes in (one_more, doubled) if self.sizes else ():
            self.reset()
            if self._runs(sizes):
                return sizes
        return None

    def _runs(self, sizes: Sizes, seed: int = 1) -> bool:
        try:
            self.run(sizes, seed)
        except Exception as error:  # these are not the user's sizes or values, so the model may refuse them
            faults.raise_if_machine_fault(error)
            return False
        return True

    def _first_run(self) -> Arrays:
        try:
            return self.run(self.sizes)
        except (RuntimeError, LookupError, ValueError, TypeError, AssertionError) as error:
            arrays = inputs.make(self._described, self.sizes, self._feeds)
            given = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
            advice = (
                "Check the `shape`, `dtype` and `range` of its inputs, and each profile's min. "
                "For a list or a dict of tensors, name the inputs as in `features.0` or `data.lanes`."
            )
            where = usercode.own_traceback(error)
            raise StepError(f"the model fails in PyTorch on {given}: {error}\n{advice}\n{where}".rstrip()) from error

    def _settle(self) -> None:
        """Tell apart the three reasons for which a run changes a module.

        State makes the outputs depend on earlier calls, and is an error. Lazy initialisation comes out the same for
        any input, and is kept. A cache depends on the input, and is emptied, since an exporter would bake it in.
        A grid over a feature map is the same for neighbouring sizes of image, so the last two can be told apart only
        if the batch alone is dynamic.
        """
        after = Snapshot(self.flat.model)
        changed = self._start.differences(after)
        if not after.has_weights_of(self._start):
            self._start = after
        if changed:
            self.reset()
            for seed in (1, 2, 3):
                self._runs(self.sizes, seed)
        self._require_same_outputs(changed)
        if not changed:
            return
        self.reset()
        has_run = self.larger_sizes() is not None if self.sizes else self._runs(self.sizes)
        if has_run and not after.differences(Snapshot(self.flat.model)):
            if shapes.names(dim for each in self._described for dim in each["shape"][1:]):
                self._initialised = after
            else:
                self._start = after
        self.reset()

    def _require_same_outputs(self, changed: list[str]) -> None:
        """Run on the first inputs again, with other draws from Python and numpy. `changed` is what a run changes."""
        arrays = list(inputs.make(self._described, self.sizes, self._feeds).values())
        with same_draws(self.flat.device):
            random.seed(1)
            np.random.seed(1)
            outputs = self.flat.run(arrays)
            next_draws = (random.random(), np.random.rand())
        if not differ(self.outputs, outputs, _SAME if changed else _NEAR):
            return
        if changed or next_draws == (random.Random(1).random(), np.random.RandomState(1).rand()):
            raise StepError(_state_message(changed))
        raise StepError(
            "`forward` draws random numbers from numpy or `random`, and an export would bake in one draw. "
            "Make the noise an input, or draw it with torch, as in `torch.randn_like(x)`."
        )


def differ(expected: Arrays, actual: Arrays, most: float = _NEAR) -> bool:
    """Whether any output has another shape, or an error above `most`."""
    if {name: array.shape for name, array in expected.items()} != {name: array.shape for name, array in actual.items()}:
        return True
    return not all(measure.error(array, actual[name]) <= most for name, array in expected.items())  # it may be NaN


@contextlib.contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """Leave every global random generator as it was."""
    restore = modules.saved_generators()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # for the GPU's generator
            yield
    finally:
        restore()


def _state_message(changed: list[str]) -> str:
    if not changed:
        return (
            "two calls with the same inputs give different results, although no attribute of the model changes. "
            f"Look for a global variable that `forward` changes, or a random generator of its own.\n{_STATE_ADVICE}"
        )
    names = words.few([f"`{path}`" for path in changed], 5)
    return f"`forward` changes the model's {names}, and its result depends on earlier calls.\n{_STATE_ADVICE}"
