"""A set that holds the model's inputs as they are: .npz and .npy files, or what a generator yields."""

import contextlib
import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from enginebuild.accuracy.cases import Arrays
from enginebuild.accuracy.data import fitting
from enginebuild.accuracy.data.batches import Batcher, Sample
from enginebuild.accuracy.data.labels import Classes
from enginebuild.common import filetype, usercode, words
from enginebuild.common.settings import DataSettings
from enginebuild.errors import StepError

GENERATOR_ROWS = 10_000
"""Where only some rows are wanted, they are chosen from this many of a generator's, since it may never end."""


class ArraySet:
    """Its items are the files, or what the generator yields. See samples.DataSet for the methods."""

    def __init__(self, data: DataSettings, batcher: Batcher, warn: Callable[[str], None]) -> None:
        self._data = data
        self._batcher = batcher
        self._warn = warn
        self._used_once: Iterator[object] | None = None
        """A copy of an iterator that the spec names in place of a function."""
        self._groups_of_file: dict[str, int] = {}
        self._classes: Classes | None = None
        self._has_label_array = "label" in data and not (data["label"] == "folder" and "files" in data)
        self.unused: set[str] = set()

    def groups(self, wanted_rows: int | None) -> list[int]:
        found: list[int] = []
        rows = 0
        for name, item in self._generated() if "generator" in self._data else self._headers():
            if "generator" in self._data and wanted_rows and rows >= max(GENERATOR_ROWS, wanted_rows):
                self._warn(f"only the first {rows:,} rows of {self._data['generator']} were counted and chosen from")
                break
            count, size = self._layout(fitting.by_input_name(name, item, self._batcher.inputs))
            self._groups_of_file[name] = count
            found += [size] * count
            rows += size * count
        return found

    def read(self, chosen: Sequence[int] | None) -> Iterator[Sample]:
        wanted = None if chosen is None else set(chosen)
        first = 0
        for name, load in self._loaders():
            count = self._groups_of_file.get(name)
            if wanted is not None and count is not None and wanted.isdisjoint(range(first, first + count)):
                first += count
                continue
            item = load()
            arrays = fitting.by_input_name(name, item, self._batcher.inputs)
            count, size = self._layout(arrays)
            groups = [group for group in range(count) if wanted is None or first + group in wanted]
            rows = [group * size + row for group in groups for row in range(size)]
            if isinstance(item, Mapping):
                self.unused |= set(item) - set(arrays) - {self._data.get("label")}
            yield from self._samples(name, arrays, self._labels(name, item, arrays), rows)
            first += count
            if chosen is not None and first > chosen[-1]:
                return

    def survey(self) -> None:
        if "generator" not in self._data:
            for name, item in self._headers():
                self._label_array(name, item)

    def _layout(self, arrays: Arrays) -> tuple[int, int]:
        """How many groups of rows an item has, and how many rows are in each."""
        rows = self._batcher.rows_in(arrays)
        if not rows:
            return 1, 1
        size = self._group_size(rows)
        return rows // size, size

    def _group_size(self, rows: int) -> int:
        """A fixed first axis may be no batch at all, but a picture's channels, so it is kept whole where it can be.

        An array of labels shows that it runs over rows, and so does an item that ends within a later batch.
        """
        batch_dim = self._batcher.batch_dim
        if not isinstance(batch_dim, int) or self._has_label_array:
            return 1
        if rows < batch_dim:
            return rows
        return 1 if rows % batch_dim else batch_dim

    def _samples(self, name: str, arrays: Arrays, labels: NDArray[Any] | None, rows: list[int]) -> Iterator[Sample]:
        inputs = self._batcher.inputs
        total = self._batcher.rows_in(arrays)
        batch_dim = self._batcher.batch_dim
        if not total or (isinstance(batch_dim, int) and total < batch_dim and not self._has_label_array):
            if rows:
                yield Sample(name, fitting.checked(name, arrays, inputs), labels, len(rows))
            return
        for own, batch in self._batcher.split(arrays, rows):
            own_labels = None if labels is None else labels[list(own)]
            typed = fitting.checked(name, batch, inputs)
            yield Sample(_part_name(name, own, total), typed, own_labels, len(own))

    def _label_array(self, name: str, item: object) -> NDArray[Any] | None:
        """None if no array holds the labels."""
        if not self._has_label_array:
            return None
        label = self._data["label"]
        if not isinstance(item, Mapping) or label not in item:
            present = words.joined([repr(key) for key in item], "and") if isinstance(item, Mapping) else "no names"
            raise StepError(f"{name} has no array {label!r}, which `label` names; it has {present}")
        return np.atleast_1d(fitting.as_array(item[label]))

    def _labels(self, name: str, item: object, arrays: Arrays) -> NDArray[Any] | None:
        if "label" not in self._data:
            return None
        rows = self._batcher.rows_in(arrays)
        labels = self._label_array(name, item)
        if labels is None:
            labels = np.full(rows or 1, Classes.folder_of(name))
        if rows and len(labels) != rows:
            raise StepError(f"{name} has {words.counted(rows, 'row')} and {words.counted(len(labels), 'label')}")
        if labels.dtype.kind not in "US":
            return labels
        if self._classes is None:
            self._classes = Classes(self._written_labels(), self._data, self._warn)
        return self._classes.numbers(labels.astype(str).ravel().tolist()).reshape(labels.shape)

    def _written_labels(self) -> Iterator[tuple[str, str]]:
        """Where the labels are names: each of them, after the item that has it."""
        loaders = self._loaders()
        if "generator" in self._data and isinstance(limit := self._data.get("limit"), int):
            loaders = itertools.islice(loaders, max(GENERATOR_ROWS, limit))
        for name, load in loaders:
            labels = self._label_array(name, load())
            for label in [Classes.folder_of(name)] if labels is None else np.unique(labels.astype(str)).tolist():
                yield name, label

    def _loaders(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """The name of each item, and a function that gives the item."""
        if "generator" in self._data:
            for name, item in self._generated():
                yield name, lambda item=item: item  # type: ignore[misc]
        else:
            for path in self._data["files"]:
                yield path, lambda path=path: _load(path)  # type: ignore[misc]

    def _headers(self) -> Iterator[tuple[str, object]]:
        return ((path, _load_headers(path)) for path in self._data["files"])

    def _generated(self) -> Iterator[tuple[str, object]]:
        reference = self._data["generator"]
        source = usercode.load(reference)
        items = source() if callable(source) else source
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise StepError(f"{reference} gave a {type(items).__name__}: it must yield dicts of arrays, by input name")
        if isinstance(source, Iterator):
            self._used_once, items = itertools.tee(self._used_once or source)
        for number, item in enumerate(items, 1):
            yield f"sample {number} of {reference}", item


def _part_name(name: str, rows: Sequence[int], total: int) -> str:
    if len(rows) == total:
        return name
    start = rows[0]
    stop = rows[-1] + 1
    span = f"{name} [{start}:{stop}]"
    return span if stop - start == len(rows) else f"{len(rows)} rows of {span}"


def _load(path: str) -> NDArray[Any] | Arrays:
    """One array for .npy, or arrays by name for .npz."""
    with _reading(path):
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        with content as archive:
            return dict(archive)


def _load_headers(path: str) -> NDArray[Any] | Arrays:
    """As `_load`, but no values are read: the arrays of a .npz file have only their shapes."""
    with _reading(path):
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        found = {}
        with content as archive:
            for member in archive.zip.namelist():
                if member.endswith(".npy"):
                    with archive.zip.open(member) as file:
                        found[member.removesuffix(".npy")] = np.broadcast_to(0, _shape_in_header(file))
        return found


def _shape_in_header(file: IO[bytes]) -> tuple[int, ...]:
    npy: Any = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return tuple(read_header(file)[0])


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            kind = filetype.identify(file.read(filetype.HEAD_BYTES))
            if kind in (filetype.CALIBRATION_CACHE, filetype.LFS_POINTER, filetype.WEB_PAGE):
                raise StepError(f"{path} is {kind}") from None
        reason = "it is something else, or holds Python objects" if "pickle" in str(error) else error
        raise StepError(f"can't read {path} as a .npz or .npy file of numbers: {reason}") from None
