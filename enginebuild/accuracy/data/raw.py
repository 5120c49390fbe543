"""A set of pictures, sound or text, which `preprocess` turns into the model's inputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginebuild.accuracy.cases import Arrays
from enginebuild.accuracy.data import fitting, hub, media, tables
from enginebuild.accuracy.data.batches import Batcher, Sample
from enginebuild.accuracy.data.labels import Classes
from enginebuild.accuracy.data.pictures import ImageTransform
from enginebuild.common import datafiles, usercode, words
from enginebuild.common.settings import DataSettings
from enginebuild.errors import StepError

_TEXTS_AT_ONCE = 8
"""Fewer than a batch of other data may have, since each token becomes thousands of activations."""


class Row(NamedTuple):
    """One row of the set, not yet decoded."""

    name: str
    """Its file, and in a text file its line."""
    texts: tuple[str, ...]
    """Empty if the row is a whole file."""
    label: str | None


class RawSet:
    """Each row is a group of its own. See samples.DataSet for the methods."""

    def __init__(self, data: DataSettings, batcher: Batcher, warn: Callable[[str], None]) -> None:
        self._data = data
        self._batcher = batcher
        self._inputs = batcher.inputs
        self._warn = warn
        self._preprocess = data["preprocess"]
        self._kind = datafiles.kind_of(data["files"])
        self._files = datafiles.of_kind(data["files"], self._kind)
        self.unused: set[str] = set()

    def groups(self, wanted_rows: int | None) -> list[int]:
        return [1 for _ in self._rows()]

    def read(self, chosen: Sequence[int] | None) -> Iterator[Sample]:
        wanted = None if chosen is None else set(chosen)
        rows = (row for index, row in enumerate(self._rows()) if wanted is None or index in wanted)
        is_tokenised = self._kind == "text" and "hub" in self._preprocess
        for batch_rows, arrays in self._tokenised(rows) if is_tokenised else self._stacked(rows):
            yield from self._samples(batch_rows, arrays)

    def survey(self) -> None:
        if left_out := sorted(set(self._data["files"]) - set(self._files)):
            self._warn(f"left out, as the other files are {self._kind}: {words.few(left_out)}")
        if self._kind == "text" and (empty := [row.name for row in self._every_row() if not any(row.texts)]):
            count = words.counted(len(empty), "row")
            self._warn(f"left out, for having no text: {count}, the first of which is {empty[0]}")
        for row in self._rows():
            if self._kind == "pictures":
                media.check_picture(row.name)
            elif self._kind == "sound":
                media.check_sound(row.name)
        first = next(self._rows(), None)
        if first is None:
            raise StepError(f"{words.few(self._files)} gave no samples")
        self._labels([])
        if not self._inputs:  # no sample can be made, but the processor can be tried
            if self._kind == "text" and "hub" in self._preprocess:
                self._tokenizer([first.texts])
            else:
                self._processed(first)

    def _rows(self) -> Iterator[Row]:
        """Without those that have no text, such as a spreadsheet's totals."""
        return (row for row in self._every_row() if self._kind != "text" or any(row.texts))

    def _every_row(self) -> Iterator[Row]:
        label = self._data.get("label")
        by_folder = label == "folder"
        if label and not by_folder and self._kind != "text":
            raise StepError(f"`label: {label}` names a column, and {self._files[0]} has none: use `label: folder`")
        if "text" in self._data and self._kind != "text":
            raise StepError(f"`text` names columns, and {self._files[0]} has none: remove it")
        columns = tables.Columns(self._data.get("text", []), None if by_folder else label)
        for path in self._files:
            folder = Classes.folder_of(path) if by_folder else None
            if self._kind != "text":
                yield Row(path, (), folder)
                continue
            for row in tables.read(path, columns):
                yield Row(f"{path}:{row.line}", row.texts, folder if by_folder else row.label)

    def _samples(self, rows: list[Row], arrays: Arrays) -> Iterator[Sample]:
        if self._batcher.rows_in(arrays) is None:
            yield Sample(rows[0].name, fitting.checked(rows[0].name, arrays, self._inputs), self._labels(rows), 1)
            return
        for indices, batch in self._batcher.split(arrays, range(len(rows))):
            own = [rows[index] for index in indices]
            name = own[0].name if len(own) == 1 else f"{own[0].name} and {len(own) - 1} more"
            yield Sample(name, fitting.checked(own[0].name, batch, self._inputs), self._labels(own), len(own))

    def _labels(self, rows: list[Row]) -> NDArray[Any] | None:
        return self._classes.numbers([row.label or "" for row in rows]) if "label" in self._data else None

    @cached_property
    def _classes(self) -> Classes:
        return Classes(((row.name, row.label or "") for row in self._rows()), self._data, self._warn)

    def _tokenised(self, rows: Iterator[Row]) -> Iterator[tuple[list[Row], Arrays]]:
        """Several texts at a time, padded to one length."""
        for first in rows:
            arrays = self._as_inputs(first, self._tokenizer([first.texts]))
            is_fixed_length = isinstance(self._inputs[0]["shape"][-1], int)
            batch = [first]
            if self._batcher.rows_in(arrays) and (self._tokenizer.can_pad or is_fixed_length):
                size = max(self._batcher.least_rows(arrays), min(self._batcher.size(arrays), _TEXTS_AT_ONCE))
                batch += itertools.islice(rows, size - 1)
                arrays = self._as_inputs(first, self._tokenizer([row.texts for row in batch]))
            yield batch, arrays

    @cached_property
    def _tokenizer(self) -> hub.Tokenizer:
        return hub.Tokenizer(self._preprocess["hub"], self._batcher)

    def _stacked(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Arrays]]:
        """Rows that are processed one by one. Neighbours of one shape make a batch."""
        processed = ((row, self._as_inputs(row, self._processed(row))) for row in rows)
        for _, alike in itertools.groupby(processed, key=lambda pair: [array.shape for array in pair[1].values()]):
            remaining = iter(alike)
            for first_row, first in remaining:
                if self._batcher.rows_in(first) != 1:
                    yield [first_row], first
                    continue
                batch = [(first_row, first), *itertools.islice(remaining, self._batcher.size(first) - 1)]
                stacked = {name: np.concatenate([arrays[name] for _, arrays in batch]) for name in first}
                yield [row for row, _ in batch], stacked

    def _processed(self, row: Row) -> object:
        """An array, or arrays by name."""
        process = self._processor
        decoded = self._decoded(row)
        try:
            return process(decoded)
        except (StepError, MemoryError):
            raise
        except Exception as error:
            lines = [
                f"`preprocess` fails on {row.name}: {type(error).__name__}: {error}",
                usercode.own_traceback(error),
            ]
            raise StepError("\n".join(lines).rstrip()) from error

    def _decoded(self, row: Row) -> object:
        if self._kind == "pictures":
            return media.picture(row.name)
        if self._kind == "sound":
            return media.sound(row.name)
        if self._kind == "text":
            return row.texts[0] if len(row.texts) == 1 else row.texts
        return Path(row.name)

    @cached_property
    def _processor(self) -> Callable[[Any], object]:
        if "function" in self._preprocess:
            function: Callable[[Any], object] = usercode.load(self._preprocess["function"])
            return function
        if "image" in self._preprocess:
            if self._kind != "pictures":
                raise StepError(f"`preprocess.image` is for pictures, and {self._files[0]} is none")
            return ImageTransform(self._preprocess["image"], self._inputs)
        if self._kind == "sound":
            return hub.sound_processor(self._preprocess["hub"], [tensor["name"] for tensor in self._inputs])
        return hub.picture_processor(self._preprocess["hub"], self._inputs)

    def _as_inputs(self, row: Row, made: object) -> Arrays:
        """What `preprocess` made, by the names of the model's inputs and with their ranks."""
        where = f"{row.name}, once preprocessed,"
        names = [tensor["name"] for tensor in self._inputs]
        if isinstance(made, Mapping):
            made = dict(made)
            if "hub" in self._preprocess and len(names) == 1 and names[0] not in made:
                made[names[0]] = made.pop(next(iter(made)))  # the processor's main output comes first
            self._note_unused({name: value for name, value in made.items() if name not in names})
        arrays = fitting.by_input_name(where, made, self._inputs)
        for tensor in self._inputs:
            array = arrays[tensor["name"]]
            if array.ndim == len(tensor["shape"]) - 1:
                array = array[None]
            elif array.ndim == len(tensor["shape"]) + 1 and len(array) == 1:
                array = array[0]
            if self._kind in ("sound", "text") and array.ndim == len(tensor["shape"]):
                array = self._at_allowed_length(array, tensor["shape"])
            arrays[tensor["name"]] = array
        rows = self._batcher.rows_in(arrays)
        if "function" in self._preprocess and rows not in (None, 1):
            raise StepError(f"{self._preprocess['function']} made {rows} rows of {row.name}: it must make one")
        return arrays

    def _note_unused(self, extra: Mapping[str, object]) -> None:
        """A hub processor also makes masks of ones and token types of zeros, which a model does as well without."""
        for name, value in extra.items():
            if "hub" not in self._preprocess or len(np.unique(fitting.as_array(value))) > 1:
                self.unused.add(name)

    def _at_allowed_length(self, array: NDArray[Any], shape: list[int | str]) -> NDArray[Any]:
        """A sequence, cut or padded with zeros. Among several axes, only one that has a name can be its length."""
        for axis, dim in enumerate(shape[1:], 1):
            if isinstance(dim, str) or len(shape) == 2:
                length = self._batcher.nearest_length(dim, array.shape[axis])
                widths = [(0, 0)] * array.ndim
                widths[axis] = (0, max(0, length - array.shape[axis]))
                array = np.pad(array, widths).take(np.arange(length), axis)
        return array
