"""A deserialised engine: its inputs and outputs, and which of its profiles fits some inputs."""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from enginebuild.common.builders import RTX
from enginebuild.errors import Unavailable
from enginebuild.trt.runtime import gpu_faults, header
from enginebuild.trt.runtime.cuda import Device
from enginebuild.trt.runtime.errors import GpuFault, InputError, LoadError, NoRuntime
from enginebuild.trt.runtime.library import Log, dtype_name, load

Shape = tuple[int, ...]

_IoMode = Literal["INPUT", "OUTPUT"]
"""The names of the members of TensorRT's TensorIOMode."""

_INT32_LIMIT = 2**31

_USABLE_MEMORY = 0.9
"""The share of the GPU's free memory that streamed weights and activations get. The rest is for inputs and outputs."""


@dataclass(frozen=True)
class Tensor:
    """An input or output of an engine."""

    name: str
    dtype: str
    """numpy's name of the type."""
    shape: Shape
    """-1 where a dimension varies."""
    decides_shapes: bool
    """Whether it is a shape tensor: an input that profiles bound by its values, rather than by its shape."""
    on_host: bool
    """Whether TensorRT wants it in the CPU's memory."""


@dataclass(frozen=True)
class Range:
    """The shapes that an input may have in one profile; for a shape tensor, the values."""

    min: Shape
    opt: Shape
    max: Shape

    def __contains__(self, sizes: Shape) -> bool:
        if len(sizes) != len(self.min):
            return False
        return all(low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True))

    def __str__(self) -> str:
        sizes = (str(low) if low == high else f"{low}..{high}" for low, high in zip(self.min, self.max, strict=True))
        return f"[{', '.join(sizes)}]"


class DeserialisedEngine:
    """An engine file that has been loaded on one GPU: TensorRT's ICudaEngine. An ExecutionContext runs it."""

    def __init__(
        self,
        path: Path,
        device: int | None = None,
        plugins: Iterable[str | Path] = (),
        host_code: bool = False,
        built_for: str | None = None,
        profile_names: Sequence[str] = (),
    ) -> None:
        """`host_code` lets the file run code on the CPU. `built_for` and `profile_names` are for messages."""
        self.path = path
        self._header = header.read(path)
        try:
            self.library = load(self._header.builder)
        except Unavailable as error:
            raise Unavailable(f"{path} was built by {self._built_by}, but {error}") from None
        self.device = Device(device)
        with self.device:
            self.library.load_plugins(plugins)
            self.trt_engine = self._deserialise(host_code, built_for)
            self.inputs = self._tensors("INPUT")
            self.outputs = self._tensors("OUTPUT")
            count = self.trt_engine.num_optimization_profiles
            self.profiles = [self._ranges(profile) for profile in range(count)]
            """For each profile, the Range of each input, in the order of `inputs`."""
        if len(profile_names) == count:
            self.profile_names = list(profile_names)
        else:
            self.profile_names = [str(profile) for profile in range(count)]

    def fitting_profiles(self, sizes: Sequence[Shape]) -> list[int]:
        """The indexes of the profiles that take inputs of these shapes (for a shape tensor, of these values)."""
        return [
            index
            for index, ranges in enumerate(self.profiles)
            if all(size in allowed for size, allowed in zip(sizes, ranges, strict=True))
        ]

    def is_exact(self, profile: int) -> bool:
        """Whether a profile takes only one shape of each input."""
        return all(each.min == each.max for each in self.profiles[profile])

    def choose_profile(self, sizes: Sequence[Shape]) -> int:
        """The index of the profile that is for exactly these sizes, which is the fastest, or else the first that fits.

        Raises InputError, which lists the profiles, if none does.
        """
        if fitting := self.fitting_profiles(sizes):
            return next(filter(self.is_exact, fitting), fitting[0])
        lines = [f"{self.path.name} can't take {self.describe_inputs(map(list, sizes))}. It takes"]
        for name, ranges in zip(self.profile_names, self.profiles, strict=True):
            lines.append(f"  profile {name}: {self.describe_inputs(ranges)}")
        raise InputError("\n".join(lines))

    def describe_inputs(self, sizes: Iterable[list[int] | Range]) -> str:
        """Each input's name with its size or range, for a message."""
        parts = []
        for tensor, size in zip(self.inputs, sizes, strict=True):
            if tensor.decides_shapes:
                parts.append(f"{tensor.name} with values {size}")
            else:
                parts.append(f"{tensor.name} {size}")
        return ", ".join(parts)

    def gpu_memory(self, profile: int) -> int:
        """Bytes on the GPU: the engine file's size, which is nearly all weights, and this profile's activations."""
        activations = int(self.trt_engine.get_device_memory_size_for_profile_v2(profile))
        return self.path.stat().st_size + activations

    def close(self) -> None:
        """Free the weights. Close the engine's ExecutionContexts first."""
        with self.device:
            self.trt_engine = None
            self._trt_runtime = None

    @property
    def _built_by(self) -> str:
        return f"{self._header.builder} {self._header.version or 'older than 8.6'}"

    def _deserialise(self, host_code: bool, built_for: str | None) -> Any:
        with self.library.listen() as log:
            try:
                runtime = self.library.trt.Runtime(self.library.logger)
            except TypeError:  # what pybind11 raises for a null pointer
                self._check_machine(log)
                raise NoRuntime(f"{self.library} can't start on the {self.device}{log.quoted()}") from None
            self._trt_runtime = runtime  # it must outlive the engine
            runtime.engine_host_code_allowed = host_code
            with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                trt_engine = runtime.deserialize_cuda_engine(data)
        if trt_engine is None:
            self._check_machine(log)
            raise LoadError(f"{self.path} will not load: {self._why_not_loaded(log, built_for)}{log.quoted()}")
        if trt_engine.streamable_weights_size:
            trt_engine.weight_streaming_budget_v2 = self._weight_streaming_budget(trt_engine)
        return trt_engine

    def _weight_streaming_budget(self, trt_engine: Any) -> int:
        """How many bytes of its weights an engine keeps on the GPU.

        TensorRT's own answer is at most the weights' size, but its binding cuts it to 32 bits. So for larger weights
        the budget is worked out here.
        """
        weights = int(trt_engine.streamable_weights_size)
        if weights < _INT32_LIMIT:
            return int(trt_engine.get_weight_streaming_automatic_budget())
        trt_engine.weight_streaming_budget_v2 = 0  # now the next size includes the scratch memory for streaming
        activations = int(trt_engine.device_memory_size_v2)
        room = int(_USABLE_MEMORY * self.device.free_memory()) - activations
        return max(0, min(weights, room))

    def _check_machine(self, log: Log) -> None:
        """After a failure, raise GpuFault if TensorRT's errors show one."""
        if fault := gpu_faults.of_machine(log.errors):
            raise GpuFault(f"{self.path} will not load on the {self.device}: {fault}{log.quoted()}") from None

    def _why_not_loaded(self, log: Log, built_for: str | None) -> str:
        """The likeliest cause, from TensorRT's errors and the file's header."""
        errors = " ".join(log.errors).lower()
        if "host code" in errors or "hostcode" in errors or "lean runtime" in errors:
            return "it holds CPU code, as version-compatible engines do. If you trust it, pass host_code=True"
        if _release(self._header.version or "") != _release(self.library.version):
            return f"it was built by {self._built_by}, and this is {self.library}. Use the same version for both"
        if "plugin" in errors:
            return "it needs a plugin that is not loaded. Name the library in `plugins`"
        if self.library.name == RTX and self.device.sm not in self.library.capabilities:
            return f"{self.library} does not support the {self.device}"
        if "compute" in errors or "incompatible device" in errors:
            return f"it was built for {built_for or 'another GPU'}, and this is the {self.device}"
        return f"it is damaged, or was built for another system than this {self.device}"

    def _tensors(self, mode: _IoMode) -> list[Tensor]:
        trt_engine = self.trt_engine
        names = [trt_engine.get_tensor_name(index) for index in range(trt_engine.num_io_tensors)]
        return [self._tensor(name, mode) for name in names if trt_engine.get_tensor_mode(name).name == mode]

    def _tensor(self, name: str, mode: _IoMode) -> Tensor:
        trt_engine = self.trt_engine
        layout = trt_engine.get_tensor_format(name, 0).name
        dtype = dtype_name(trt_engine.get_tensor_dtype(name))
        if layout != "LINEAR" or dtype in ("int4", "fp4", "e8m0"):
            raise LoadError(f"{self.path} holds {name!r} as {dtype} in the {layout} layout, which no array has")
        return Tensor(
            name,
            dtype,
            tuple(trt_engine.get_tensor_shape(name)),
            decides_shapes=mode == "INPUT" and trt_engine.is_shape_inference_io(name),
            on_host=trt_engine.get_tensor_location(name).name == "HOST",
        )

    def _ranges(self, profile: int) -> tuple[Range, ...]:
        return tuple(self._range(tensor, profile) for tensor in self.inputs)

    def _range(self, tensor: Tensor, profile: int) -> Range:
        if tensor.decides_shapes:  # the bindings name these two arguments the other way round
            low, usual, high = self.trt_engine.get_tensor_profile_values(profile, tensor.name)
        elif -1 in tensor.shape:
            low, usual, high = self.trt_engine.get_tensor_profile_shape(tensor.name, profile)
        else:
            return Range(tensor.shape, tensor.shape, tensor.shape)
        return Range(tuple(low), tuple(usual), tuple(high))


def _release(version: str) -> list[str]:
    """The major, minor and patch numbers, without the build number."""
    return version.split(".")[:3]
