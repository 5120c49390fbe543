"""One of TensorRT's execution contexts. To keep a call cheap, shapes and addresses are set only when they change."""

from collections.abc import Callable, Sequence
from typing import Any

from enginebuild.errors import StepError
from enginebuild.trt.runtime import gpu_faults
from enginebuild.trt.runtime.deserialised import DeserialisedEngine, Shape
from enginebuild.trt.runtime.errors import GpuFault, InputError, StartError
from enginebuild.trt.runtime.kernels import Kernels
from enginebuild.trt.runtime.library import Log
from enginebuild.trt.runtime.memory import Buffer, Memory, numpy_type


class Launcher:
    """An IExecutionContext, with the shapes and addresses that are set on it. Its GPU must be current in each call."""

    def __init__(self, engine: DeserialisedEngine, kernels: Kernels, activations: Buffer) -> None:
        """Launchers may share `activations`, as long as they never run at the same time."""
        self.engine = engine
        with engine.library.listen(this_thread=True) as log:
            self.trt_context = kernels.create_context()
        if self.trt_context is None:
            failure = f"{engine.path} loads, but can't be started on the {engine.device}"
            if fault := gpu_faults.of_machine(log.errors):
                raise GpuFault(f"{failure}: {fault}{log.quoted()}")
            raise StartError(f"{failure}{log.quoted()}")
        self.trt_context.set_device_memory(activations.address, activations.size)
        self._allocator = _output_allocator(engine.library.trt)

        # What the last call left set.
        self._selected: tuple[Sequence[Shape], int | None] | None = None
        """The sizes of the inputs, and the profile that was asked for. None if setting them failed."""
        self.output_shapes: list[Shape] = []
        """-1 where a dimension depends on the data."""
        self._addresses: dict[str, int] = {}
        self._stream = 0

    def run(self, values: Sequence[Any], sizes: Sequence[Shape], memory: Memory, profile: int | None) -> dict[str, Any]:
        """Run on `values`, whose sizes are `sizes`, and return the outputs by name."""
        self._stream = memory.stream
        changed = self._selected != (sizes, profile)
        if changed:
            self._selected = None
            self._addresses = {}
            self._set_profile_and_shapes(sizes, profile, self._stream)
        for tensor, value in zip(self.engine.inputs, values, strict=True):
            address = value.ctypes.data if tensor.on_host else memory.put(tensor, value)
            self._set_address(tensor.name, address)
        if changed:  # only now, because TensorRT reads a shape tensor's values from its address
            self._infer_output_shapes(sizes)
            self._selected = (sizes, profile)
        return self._execute(memory)

    def enqueue(self, stream: int) -> None:
        """Launch the engine with the shapes and addresses of the last run."""
        if not self.trt_context.execute_async_v3(stream):
            cause = self._allocator.failure or "TensorRT refused to launch it"
            raise StepError(f"{self.engine.path.name} failed to run: {cause}{self.engine.library.last_error.quoted()}")

    def close(self) -> None:
        self.trt_context = None

    def _set_profile_and_shapes(self, sizes: Sequence[Shape], profile: int | None, stream: int) -> None:
        engine = self.engine
        trt_context = self.trt_context
        if profile is None:
            profile = engine.choose_profile(sizes)
        with engine.library.listen() as log:
            if profile != trt_context.active_optimization_profile and not self._select_profile(profile, stream):
                raise StepError(f"TensorRT can't select profile {engine.profile_names[profile]}{log.quoted()}")
            for tensor, size in zip(engine.inputs, sizes, strict=True):
                if not tensor.decides_shapes and not trt_context.set_input_shape(tensor.name, size):
                    raise InputError(f"TensorRT refused the shape {list(size)} of {tensor.name!r}{log.quoted()}")

    def _select_profile(self, profile: int, stream: int) -> bool:
        try:
            return bool(self.trt_context.set_optimization_profile_async(profile, stream))
        except RuntimeError:  # the binding raises where C++ returns false
            return False

    def _set_address(self, name: str, address: int) -> None:
        if self._addresses.get(name) == address:
            return
        if not self.trt_context.set_tensor_address(name, address):
            raise InputError(f"TensorRT refused the memory of {name!r}{self.engine.library.last_error.quoted()}")
        self._addresses[name] = address

    def _infer_output_shapes(self, sizes: Sequence[Shape]) -> None:
        engine = self.engine
        with engine.library.listen(this_thread=True) as log:
            shapes = self._ask_for_output_shapes(log)
        if shapes is None:
            given = engine.describe_inputs(map(list, sizes))
            raise InputError(f"{given}: each fits {engine.path.name}, but they don't go together{log.quoted()}")
        self.output_shapes = shapes

    def _ask_for_output_shapes(self, log: Log) -> list[Shape] | None:
        """None if the inputs' shapes contradict each other.

        Where `infer_shapes` would crash on that, `get_tensor_shape` does the same work, and logs what is wrong.
        """
        trt_context = self.trt_context
        use_infer_shapes = not self.engine.library.infer_shapes_can_crash
        try:
            if use_infer_shapes and trt_context.infer_shapes():  # it returns the inputs that are not yet specified
                return None
            shapes = [tuple(trt_context.get_tensor_shape(tensor.name)) for tensor in self.engine.outputs]
        except (RuntimeError, ValueError):  # ValueError is for the length of an invalid shape, which is -1
            return None
        if log.errors and not use_infer_shapes:
            return None
        return shapes

    def _execute(self, memory: Memory) -> dict[str, Any]:
        """Give the outputs their memory, launch the engine, and return the outputs."""
        outputs = self.engine.outputs
        data_dependent = {}
        for tensor, shape in zip(outputs, self.output_shapes, strict=True):
            if -1 in shape:
                data_dependent[tensor.name] = tensor
                self.trt_context.set_output_allocator(tensor.name, self._allocator)
                self.trt_context.set_tensor_address(tensor.name, 0)
            else:
                self._set_address(tensor.name, memory.reserve(tensor, shape))
        if not data_dependent:
            self.enqueue(self._stream)
            return memory.take(outputs, self.output_shapes)

        # An output whose shape depends on the data gets its memory, and then its shape, during the run.
        def reserve(name: str, size: int) -> int:
            tensor = data_dependent[name]
            elements = size // numpy_type(tensor.dtype).itemsize + 1
            return memory.reserve(tensor, (elements,))

        self._allocator.reserve = reserve
        self.enqueue(self._stream)
        shapes = [
            self._allocator.shapes[tensor.name] if tensor.name in data_dependent else shape
            for tensor, shape in zip(outputs, self.output_shapes, strict=True)
        ]
        return memory.take(outputs, shapes)


def _output_allocator(trt: Any) -> Any:
    """The class is made here because its base comes from whichever TensorRT package was loaded."""

    class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
        """TensorRT calls this during a run, for each output whose shape depends on the data."""

        reserve: Callable[[str, int], int]
        """Takes an output's name and its size in bytes, and returns an address. It is set before each run."""

        def __init__(self) -> None:
            super().__init__()
            self.shapes: dict[str, Shape] = {}
            self.failure: Exception | None = None

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return self.reserve(name, size)
            except Exception as error:  # an exception can't pass through TensorRT, which takes null for a failure
                self.failure = error
                return 0

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return OutputAllocator()
