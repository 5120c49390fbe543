"""Find the range of each activation that may be quantised from the user's data, in memory that does not grow with it.

onnxruntime's calibrators need the model in one protobuf, and give neither the tensors of subgraphs nor the
statistics of each channel that smoothing needs. So the data streams through twice here, first for each
channel's peak and then for a histogram of fixed size. The search for the least entropy is onnxruntime's.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from enginebuild.accuracy.samples import Sample
from enginebuild.common.settings import CalibrationMethod
from enginebuild.errors import StepError
from enginebuild.precision import hazards, layers, placement, probe, smoothing
from enginebuild.precision.layers import Layer
from enginebuild.precision.ranges import Range, Ranges

PERCENTILE = 99.999
_BINS = 1024
_CHUNK = 1 << 15
"""A histogram is made of this many values at a time, which stay in the processor's cache."""


def calibrate(
    graph: gs.Graph, read_samples: Callable[[], Iterable[Sample]], method: CalibrationMethod | None, scratch: Path
) -> Ranges:
    """The ranges of a normalised graph's layer inputs and sites. `read_samples` is called for each pass over the data.

    They serve every placement. A site whose values don't fit fp16, as after padding with -inf, gets no range.
    """
    all_layers = list(layers.find(graph))
    readers = defaultdict(list)
    for layer in all_layers:
        if layer.quantisable and isinstance(layer.activation, gs.Variable):
            readers[layer.activation.name].append(layer)
    if not readers:
        return {}
    statistics = {name: _Statistics(tensor_readers) for name, tensor_readers in readers.items()}
    for site in placement.sites(graph, all_layers):
        statistics.setdefault(site.tensor.name, _Statistics([]))
    run = probe.runner(graph, statistics.keys(), scratch)

    for name, values in _activations(run, read_samples(), readers.keys()):
        statistics[name].add_to_peaks(values)
    usable = {name: tensor for name, tensor in statistics.items() if tensor.is_usable()}
    for tensor in usable.values():
        tensor.choose_smoothing()

    if method != "minmax":
        for name, values in _activations(run, read_samples(), readers.keys()):
            if name in usable:
                usable[name].add_to_histograms(values)
    return {name: tensor.range(method) for name, tensor in usable.items()}


class _Statistics:
    """What calibration has seen of one tensor. The methods are called in the order in which they are written."""

    def __init__(self, readers: list[Layer]) -> None:
        self.readers = readers
        channels = _common_input_channels(readers)
        self.smoothable = channels is not None
        self.channels = 1 if channels is None else channels
        """A tensor that can't be smoothed counts as a single channel."""
        self.rows = 0
        """How many values of each channel were seen."""
        self.peaks = np.zeros(self.channels)
        """The largest magnitude of each channel."""
        self.sums_of_squares = np.zeros(self.channels)
        self.smoothing: NDArray[Any] | None = None
        self.histogram = np.zeros(_BINS, np.int64)
        self.smoothed_histogram = np.zeros(_BINS, np.int64)

    def add_to_peaks(self, values: NDArray[Any]) -> None:
        """The first pass over the data."""
        rows = values.reshape(-1, self.channels)
        self.rows += len(rows)
        self.peaks = np.max([self.peaks, rows.max(axis=0), -rows.min(axis=0)], axis=0)
        if self.smoothable:
            self.sums_of_squares += np.einsum("ij,ij->j", rows, rows)

    def is_usable(self) -> bool:
        if not self.readers:
            return 0 < self._peak() <= hazards.FP16_LARGEST
        return self._peak() > 0

    def choose_smoothing(self) -> None:
        if self.smoothable and self.rows >= smoothing.MIN_ROWS:
            self.smoothing = smoothing.factors(self.readers, self.peaks, self.sums_of_squares / self.rows)

    def add_to_histograms(self, values: NDArray[Any]) -> None:
        """The second pass over the data."""
        counts = _histogram(values, self._peak())
        self.histogram += counts
        if self.smoothing is None:
            self.smoothed_histogram += counts
        else:
            smoothed = values.reshape(-1, self.channels) / self.smoothing
            self.smoothed_histogram += _histogram(smoothed, self._smoothed_peak())

    def range(self, method: CalibrationMethod | None) -> Range:
        """With no method, each of the two limits is found by its own default one."""
        return Range(
            int8=self._smoothed_peak() * _unclipped_share(self.smoothed_histogram, method or "percentile"),
            fp8=self._peak() * _unclipped_share(self.histogram, method or "minmax"),
            smoothing=None if self.smoothing is None else self.smoothing.tolist(),
        )

    def _peak(self) -> float:
        return float(self.peaks.max())

    def _smoothed_peak(self) -> float:
        if self.smoothing is None:
            return self._peak()
        return float((self.peaks / self.smoothing).max())


def _common_input_channels(readers: list[Layer]) -> int | None:
    """How many input channels the layers have, if all are linear and agree on that. Only then can smoothing work."""
    if not all(layer.is_linear for layer in readers):
        return None
    counts = {layer.input_channels for layer in readers}
    return counts.pop() if len(counts) == 1 else None


def _activations(
    run: probe.Probe, samples: Iterable[Sample], must_be_finite: Container[str]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """The name and flat values of each watched tensor, for one sample after another."""
    for sample in samples:
        try:
            watched = run(sample.arrays)
        except StepError as error:
            raise StepError(f"the model fails on {sample.name}: {error}") from None
        while watched:
            name, values = watched.popitem()  # so that each is freed once it is used
            if name in must_be_finite and not np.isfinite(values).all():
                raise StepError(f"{sample.name} gives NaN or inf in the tensor {name!r}, so it can't be calibrated on")
            if values.size:
                yield name, values


def _histogram(values: NDArray[Any], peak: float) -> NDArray[Any]:
    """Counts of the magnitudes from 0 to `peak`.

    Zeros are left out. A ReLU gives many of them, and they are exact at any scale.
    """
    counts = np.zeros(_BINS, np.int64)
    flat = values.ravel()
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        bins = np.minimum(np.abs(chunk) * np.float32(_BINS / peak), np.float32(_BINS - 1))
        counts += np.bincount(bins.astype(np.int32), minlength=_BINS)
        counts[0] -= np.count_nonzero(chunk == 0)
    return counts


def _unclipped_share(histogram: NDArray[Any], method: CalibrationMethod) -> float:
    """The share of the histogram's width to represent. Magnitudes beyond that are clipped."""
    if method == "minmax" or not histogram.any():
        return 1.0
    if method == "percentile":
        last_bin = np.searchsorted(histogram.cumsum(), histogram.sum() * PERCENTILE / 100)
        return float(last_bin + 1) / _BINS
    return _least_entropy_share(histogram)


def _least_entropy_share(histogram: NDArray[Any]) -> float:
    from onnxruntime.quantization.calibrate import HistogramCollector

    # onnxruntime wants a histogram of signed values, so this one is mirrored, over -1 to 1.
    mirrored = np.concatenate([histogram[::-1], histogram])
    edges = np.linspace(-1, 1, 2 * _BINS + 1, dtype=np.float32)
    quantised_bins = 255
    collector = HistogramCollector(
        method="entropy",
        symmetric=True,
        num_bins=2 * _BINS,
        num_quantized_bins=quantised_bins,
        percentile=PERCENTILE,
        scenario="same",
    )
    thresholds = collector.get_entropy_threshold((mirrored, edges, edges[0], edges[-1]), quantised_bins)
    return float(thresholds[1])  # the positive one
