"""Replay the calls of a repeated shape as a CUDA graph, which takes one launch in place of one for each kernel.

A graph holds the addresses that it was captured with, and TensorRT forbids changing its execution context afterwards.
So each graph has a context of its own, and buffers of its own that inputs and outputs are copied through.
All contexts share the activations. The number of graphs and the size of their buffers are bounded.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from enginebuild.errors import Error
from enginebuild.trt.runtime.cuda import Device
from enginebuild.trt.runtime.deserialised import DeserialisedEngine, Shape, Tensor
from enginebuild.trt.runtime.launcher import Launcher
from enginebuild.trt.runtime.memory import CallerMemory, item_size

CALLS_BEFORE_CAPTURE = 3
MOST_GRAPHS = 8
MOST_BUFFER_BYTES = 256 << 20
"""For the inputs and outputs of all graphs together."""
IDLE_CALLS = 1000
"""A graph gives way to another shape only after this many calls without it, since a capture is slow."""
_MOST_COUNTED_SHAPES = 1024

Key = tuple[tuple[Shape, ...], int | None]
"""The shapes of a call's inputs, and the profile that it asked for."""


class _Staging:
    """The Memory of a graph: a buffer for each input and output, at an address that never changes."""

    def __init__(self, device: Device, stream: int) -> None:
        self.stream = stream
        self.addresses: dict[str, int] = {}
        self._device = device

    def put(self, tensor: Tensor, value: Any) -> int:
        return self.addresses[tensor.name]

    def reserve(self, tensor: Tensor, shape: Shape) -> int:
        if tensor.name not in self.addresses:
            self.addresses[tensor.name] = self._device.allocate(max(_size(tensor, shape), 1))
        return self.addresses[tensor.name]

    def take(self, tensors: list[Tensor], shapes: list[Shape]) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        while self.addresses:
            self._device.free(self.addresses.popitem()[1])


class Replay:
    """The CUDA graph of one shape."""

    def __init__(self, launcher: Launcher, staging: _Staging, size: int) -> None:
        self.size = size
        """Of its buffers, in bytes."""
        self.last_call = 0
        self._launcher = launcher
        self._staging = staging
        self._engine = launcher.engine
        self._graph: Any = None

    def capture(self, key: Key, values: Sequence[Any], memory: CallerMemory) -> None:
        """Raises Error if TensorRT waits for the GPU or allocates as it runs, which it does for some loops."""
        sizes, profile = key
        device = self._engine.device
        for tensor, size in zip(self._engine.inputs, sizes, strict=True):
            self._staging.reserve(tensor, size)
        self._copy_in(values, memory)
        self._launcher.run(values, sizes, self._staging, profile)  # a first run does work that can't be captured
        self._graph = device.capture(self._launcher.enqueue)

    def run(self, values: Sequence[Any], memory: CallerMemory) -> dict[str, Any]:
        self._copy_in(values, memory)
        self.enqueue(memory.stream)
        return memory.copy_out(self._engine.outputs, self._launcher.output_shapes, self._staging.addresses)

    def enqueue(self, stream: int) -> None:
        """Launch the graph on what its buffers hold."""
        self._engine.device.launch(self._graph, stream)

    def close(self, stream: int) -> None:
        """`stream` is that of the engine's last call."""
        self._engine.device.wait_quietly(stream)
        if self._graph is not None:
            self._engine.device.destroy_graph(self._graph)
        self._launcher.close()
        self._staging.close()

    def _copy_in(self, values: Sequence[Any], memory: CallerMemory) -> None:
        addresses = self._staging.addresses
        for tensor, value in zip(self._engine.inputs, values, strict=True):
            memory.copy_in(value, addresses[tensor.name])


class Replays:
    """The graphs of one engine, and the counts of calls that decide which shapes get one."""

    def __init__(self, engine: DeserialisedEngine, new_launcher: Callable[[], Launcher]) -> None:
        self.obstacle: str | None = None
        """Why no further shape is captured."""
        self.failure: Error | None = None
        """What a capture raised, if that is the obstacle."""
        if any(tensor.on_host for tensor in (*engine.inputs, *engine.outputs)):
            self.obstacle = "it has a tensor in the CPU's memory"
        self._engine = engine
        self._new_launcher = new_launcher
        self._graphs: dict[Key, Replay] = {}
        self._counts: Counter[Key] = Counter()
        self._calls = 0

    def find(self, key: Key) -> Replay | None:
        """The graph for a call, if it has one."""
        self._calls += 1
        replay = self._graphs.get(key)
        if replay:
            replay.last_call = self._calls
        return replay

    def note_call(self, key: Key, values: Sequence[Any], output_shapes: list[Shape], memory: CallerMemory) -> None:
        """Count a call that has run without a graph, and capture one if its shape keeps coming."""
        if any(-1 in shape for shape in output_shapes):
            self.obstacle = "the shape of an output depends on the data"
        if self.obstacle:
            return
        if len(self._counts) >= _MOST_COUNTED_SHAPES:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] < CALLS_BEFORE_CAPTURE:
            return
        tensors = (*self._engine.inputs, *self._engine.outputs)
        size = sum(_size(tensor, shape) for tensor, shape in zip(tensors, (*key[0], *output_shapes), strict=True))
        if self._make_room(size, memory.stream):
            del self._counts[key]
            self._capture(key, values, size, memory)

    def close(self, stream: int) -> None:
        while self._graphs:
            self._graphs.popitem()[1].close(stream)

    def _make_room(self, size: int, stream: int) -> bool:
        """Drop idle graphs until one with `size` bytes of buffers fits. Returns whether it does."""
        if size > MOST_BUFFER_BYTES:
            return False
        graphs = self._graphs
        while len(graphs) >= MOST_GRAPHS or size + sum(each.size for each in graphs.values()) > MOST_BUFFER_BYTES:
            oldest = min(graphs, key=lambda key: graphs[key].last_call)
            if self._calls - graphs[oldest].last_call < IDLE_CALLS:
                return False
            graphs.pop(oldest).close(stream)
        return True

    def _capture(self, key: Key, values: Sequence[Any], size: int, memory: CallerMemory) -> None:
        """A failure, for lack of memory too, only means that calls go on without graphs."""
        replay = None
        try:
            replay = Replay(self._new_launcher(), _Staging(self._engine.device, memory.stream), size)
            replay.capture(key, values, memory)
        except Error as error:
            self.obstacle = str(error)
            self.failure = error
            if replay:
                replay.close(memory.stream)
            return
        replay.last_call = self._calls
        self._graphs[key] = replay


def _size(tensor: Tensor, shape: Shape) -> int:
    return math.prod(shape) * item_size(tensor.dtype)
