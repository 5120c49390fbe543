"""A guess at a model's inputs, and the sizes that a first spec starts with."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from enginebuild.common import shapes
from enginebuild.common.contracts import GuessedInput, GuessedModel

Modality = Literal["text", "pictures", "sound"]

MAIN_INPUTS: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "pictures",
    "pixel_values_videos": "pictures",
    "input_values": "sound",
    "input_features": "sound",
}
"""The arguments of `forward` that show what a model of transformers takes."""

BATCH = [1, 4, 8]
SMALL_BATCH = [1, 1, 2]
"""For rows that are large: sound, video, and pictures of many sizes."""
MOST_TOKENS = 512
_USUAL_TOKENS = 128


class TextLimits(NamedTuple):
    """What a model's config says of the texts that it takes. None stands for not known."""

    vocabulary: int
    token_types: int | None
    longest: int | None


@dataclass
class Guess:
    """Inputs that a model may take, with the min, opt and max of each dimension."""

    inputs: list[GuessedInput]
    ranges: dict[str, list[int]]
    notes: list[str] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)
    """All that the repository's processor makes. The model may take fewer."""

    @property
    def names(self) -> list[str]:
        return [each["name"] for each in self.inputs]

    def only(self, names: Collection[str]) -> "Guess":
        """Without the other inputs, and without the dimensions that only those have."""
        inputs = [each for each in self.inputs if each["name"] in names]
        dims = shapes.names(dim for each in inputs for dim in each["shape"])
        return replace(self, inputs=inputs, ranges={dim: self.ranges[dim] for dim in dims})

    def with_range(self, dim: str, low: int, opt: int, high: int) -> "Guess":
        return replace(self, ranges={**self.ranges, dim: [low, max(low, min(opt, high)), high]})

    def as_model(self, outputs: list[str]) -> GuessedModel:
        notes = list(self.notes)
        if unused := [name for name in self.offered if name not in self.names]:
            notes.append(f"its processor also makes {', '.join(unused)}, which the model does not use: leave that out")
        return {"inputs": self.inputs, "outputs": outputs, "ranges": self.ranges, "notes": notes}


def joined(guesses: Iterable[Guess]) -> Guess:
    """The inputs of a model that takes several modalities. Where two have an input of one name, the first wins."""
    whole = Guess([], {})
    for guess in guesses:
        whole.inputs += [each for each in guess.inputs if each["name"] not in whole.names]
        whole.ranges = guess.ranges | whole.ranges
        whole.notes += guess.notes
        whole.offered += guess.offered
    return whole.only(whole.names)


def floats(name: str, *shape: shapes.Dim) -> GuessedInput:
    return {"name": name, "dtype": "float32", "shape": list(shape)}


def integers(name: str, low: int, high: int, *shape: shapes.Dim) -> GuessedInput:
    return {"name": name, "dtype": "int64", "shape": list(shape), "range": [low, high]}


def token_range(*limits: int | None) -> list[int]:
    """The range of a text's length, within each limit that is known."""
    longest = min([MOST_TOKENS, *(limit for limit in limits if limit and limit > 0)])
    return [1, min(_USUAL_TOKENS, longest), longest]


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that a config of transformers has. None if it has none."""
    return next((value for name in names if (value := getattr(config, name, None))), None)
