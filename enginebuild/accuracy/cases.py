"""Cases, which are inputs with the source model's outputs for them, and the files that hold them.

A case is one line of JSON, followed by the raw bytes of each array. Unlike .npz, the same case gives the same bytes.
A file holds any number of cases, one after another, because a lock file lists every file of a reference step.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from enginebuild.common.detection import DetectorNote

Arrays = dict[str, NDArray[Any]]
"""A model's inputs or outputs, by name."""

_Layout = list[tuple[str, str, tuple[int, ...]]]
"""The name, type and shape of each array, in the order of the file."""

_SECTIONS = ("inputs", "outputs", "labels")
"""The keys of a header that hold a layout, in the order of the file. Version 1 has only the first two."""


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the outputs that a model should give for them."""

    label: str
    """How messages name the case: a sample's file, or sizes such as "batch=4, tokens=128"."""
    real: bool
    """Whether the inputs are the user's samples as they are, rather than random or resized."""
    inputs: Arrays
    outputs: Arrays
    rows: int = 0
    """How many rows of the user's samples it holds. It is 0 unless the case is real."""
    filler: int = 0
    """How many further rows follow those, only to fill a batch."""
    labels: NDArray[Any] | None = None
    """The right answer for each of `rows`, if the samples have labels."""
    profiles: tuple[int, ...] = (0,)
    """For a run of an engine, the profiles whose metrics it counts towards. The CPU has only the first."""
    detector: DetectorNote | None = None
    """Under `detect`, how to read the outputs as detections."""


class StoredCase(NamedTuple):
    """Where a case is on disk. A list of these is small, however large the cases are."""

    label: str
    rows: int
    path: Path
    offset: int

    def load(self) -> Case:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            header = json.loads(file.readline())
            inputs, outputs, labels = (_read_arrays(file, header.get(section, [])) for section in _SECTIONS)
        return Case(
            label=self.label,
            real=header["real"],
            inputs=inputs,
            outputs=outputs,
            rows=self.rows,
            filler=header.get("filler", 0),
            labels=labels.get("labels"),
            profiles=tuple(header.get("profiles", [0])),
            detector=header.get("detector"),
        )


def dtype(name: str) -> np.dtype[Any]:
    """The numpy type of that name. It may be one that numpy itself lacks, such as bfloat16."""
    return np.dtype(getattr(ml_dtypes, name, name))


def is_discrete(numpy_type: np.dtype[Any]) -> bool:
    """Whether the type is an integer or boolean one."""
    return numpy_type.kind in "iub"


def write(case: Case, folder: Path, index: int = 0) -> None:
    """Append a case to one of the files of `folder`. The files are read back in the order of `index`."""
    labels = {} if case.labels is None else {"labels": case.labels}
    header = {
        "version": 2,
        "label": case.label,
        "real": case.real,
        "rows": case.rows,
        "filler": case.filler,
        "profiles": case.profiles,
        "inputs": _layout(case.inputs),
        "outputs": _layout(case.outputs),
        "labels": _layout(labels),
    }
    if case.detector:
        header["detector"] = case.detector
    with (folder / f"{index:05d}.case").open("ab") as file:
        file.write(json.dumps(header).encode() + b"\n")
        for array in (*case.inputs.values(), *case.outputs.values(), *labels.values()):
            file.write(array.tobytes())


def stored(folder: Path) -> Iterator[StoredCase]:
    """The cases in `folder`, without their arrays."""
    for path in sorted(folder.glob("*.case")):
        with path.open("rb") as file:
            offset = 0
            while line := file.readline():
                header = json.loads(line)
                yield StoredCase(header["label"], header.get("rows", 0), path, offset)
                offset = file.seek(sum(_bytes(header.get(section, [])) for section in _SECTIONS), os.SEEK_CUR)


def read(folder: Path) -> Iterator[Case]:
    """The cases in `folder`, one at a time."""
    return (each.load() for each in stored(folder))


def any_in(folder: Path) -> bool:
    """Whether `folder` has a case. A reference step that can't run the source model leaves none."""
    return any(folder.glob("*.case"))


def _layout(arrays: Arrays) -> _Layout:
    return [(name, _type_name(array), array.shape) for name, array in arrays.items()]


def _type_name(array: NDArray[Any]) -> str:
    """A name that `dtype` takes. Labels may be text, and numpy can't read its own names for those types."""
    return array.dtype.str if array.dtype.kind in "SU" else array.dtype.name


def _bytes(layout: _Layout) -> int:
    return sum(math.prod(shape) * dtype(type_name).itemsize for _, type_name, shape in layout)


def _read_arrays(file: BufferedReader, layout: _Layout) -> Arrays:
    arrays = {}
    for name, type_name, shape in layout:
        array = np.empty(shape, dtype(type_name))
        file.readinto(array.reshape(-1).view(np.uint8).data)
        arrays[name] = array
    return arrays
