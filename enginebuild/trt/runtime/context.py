"""Run an engine. `verify`, `bench` and `load_engine` all come through here, so what is checked is what runs.

There is one copy of the activations, so calls take turns: on the CPU by a lock, and on the GPU by ordering their
streams. A call goes through the general launcher, unless its shape has come often enough to have a CUDA graph.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from enginebuild.errors import Error, StepError
from enginebuild.trt.runtime import gpu_faults
from enginebuild.trt.runtime.deserialised import DeserialisedEngine, Shape
from enginebuild.trt.runtime.errors import GpuFault
from enginebuild.trt.runtime.kernels import Kernels, Specialise
from enginebuild.trt.runtime.launcher import Launcher
from enginebuild.trt.runtime.memory import Buffer, CallerMemory, NumpyMemory, as_array
from enginebuild.trt.runtime.replay import Replay, Replays


class Speedups(NamedTuple):
    """The ways of running an engine that are faster than plain launches of its general kernels."""

    cuda_graphs: bool = False
    specialised_graphs: bool = False
    """Whether each CUDA graph gets kernels that RTX compiles for its shape."""
    specialise: Specialise = "NONE"
    """For the calls that are not replayed."""


PLAIN = Speedups()


class ExecutionContext:
    """All that it takes to run one engine, beyond its weights."""

    def __init__(
        self, engine: DeserialisedEngine, runtime_cache: bytes | None = None, speedups: Speedups = PLAIN
    ) -> None:
        """`runtime_cache` holds kernels that RTX compiled earlier."""
        self.engine = engine
        self.speedups = speedups
        self._lock = threading.Lock()
        self._stream: int | None = None
        """That of the last call."""
        self._graph_kernels: Kernels | None = None
        with engine.device:
            self._kernels = Kernels(engine, runtime_cache, speedups.specialise)
            self._activations = self._allocate_activations()
            try:
                self.launcher = Launcher(engine, self._kernels, self._activations)
            except Error:
                engine.device.free(self._activations.address)
                raise
            self.numpy_memory = NumpyMemory(engine.device)
        self.cache_accepted = self._kernels.cache_accepted
        self.replays = Replays(engine, self._launcher_for_graph) if speedups.cuda_graphs else None
        self._last: Launcher | Replay = self.launcher
        """What ran the last call."""

    @property
    def was_replayed(self) -> bool:
        """Whether the last call ran as a CUDA graph."""
        return self._last is not self.launcher

    def run_arrays(self, values: Sequence[Any], profile: int | None = None) -> dict[str, Any]:
        """Run on numpy arrays, given in the order of the engine's inputs."""
        arrays = [as_array(tensor, value) for tensor, value in zip(self.engine.inputs, values, strict=True)]
        return self.run(arrays, self.numpy_memory, profile)

    def run(self, values: Sequence[Any], memory: CallerMemory, profile: int | None = None) -> dict[str, Any]:
        """Run in `profile`, or else in the profile that suits best, and return the outputs by name.

        `values` are of the kind that `memory` takes, except that an input on the host is always a numpy array.
        """
        device = self.engine.device
        sizes = self.sizes(values)
        with self._lock, device:
            if self.launcher.trt_context is None:
                raise StepError(f"{self.engine.path.name} has been closed")
            stream = memory.stream
            if self._stream is not None and self._stream != stream:
                device.order_streams(self._stream, stream)
            self._stream = stream

            # A caller who is capturing a graph of their own must get plain launches.
            replays = self.replays if self.replays and not device.is_capturing(stream) else None
            key = (sizes, profile)
            if replays and (replay := replays.find(key)):
                self._last = replay
                return replay.run(values, memory)
            self._last = self.launcher
            outputs = self.launcher.run(values, sizes, memory, profile)
            if replays:
                replays.note_call(key, values, self.launcher.output_shapes, memory)
            return outputs

    def sizes(self, values: Sequence[Any]) -> tuple[Shape, ...]:
        """What a profile bounds of each input: its shape, or its values if it is a shape tensor."""
        return tuple(
            tuple(value.reshape(-1).tolist() if tensor.decides_shapes else value.shape)
            for tensor, value in zip(self.engine.inputs, values, strict=True)
        )

    def enqueue(self) -> None:
        """Launch the last call again, as it ran then. The device must be current."""
        assert self._stream is not None
        self._last.enqueue(self._stream)

    def runtime_cache(self) -> bytes | None:
        """RTX's runtime cache as it is now. None for classic TensorRT, and after `close`."""
        with self._lock, self.engine.device:
            return self._kernels.runtime_cache()

    def close(self) -> None:
        """Wait for the GPU, and free the activations and buffers. The engine stays loaded."""
        with self._lock, self.engine.device:
            if self.launcher.trt_context is None:
                return
            self.engine.device.wait_for_all_streams()
            if self.replays:
                self.replays.close(self.numpy_memory.stream)
            self.launcher.close()
            for kernels in filter(None, (self._kernels, self._graph_kernels)):
                kernels.close()
            self.engine.device.free(self._activations.address)
            self.numpy_memory.close()

    def _allocate_activations(self) -> Buffer:
        engine = self.engine
        size = int(engine.trt_engine.device_memory_size_v2)
        try:
            return Buffer(engine.device.allocate(max(size, 1)), size)
        except StepError as error:
            fault = gpu_faults.of_machine([str(error)]) or error
            raise GpuFault(f"{engine.path} loads, but can't be started on the {engine.device}: {fault}") from None

    def _launcher_for_graph(self) -> Launcher:
        """A graph keeps the kernels that it was captured with, so specialised ones must be there from the start.

        They get a runtime cache of their own, so that none of them is saved with the general ones.
        """
        if not self.speedups.specialised_graphs:
            return Launcher(self.engine, self._kernels, self._activations)
        if self._graph_kernels is None:
            self._graph_kernels = Kernels(self.engine, self._kernels.runtime_cache(), "EAGER")
        return Launcher(self.engine, self._graph_kernels, self._activations)
