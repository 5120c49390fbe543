"""Where a call's inputs and outputs live: numpy arrays are copied, and torch's CUDA tensors are used in place.

torch is never imported here. Whoever passes a torch tensor has imported it already.
"""

import ctypes
import math
import sys
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from enginebuild.trt.runtime.cuda import Device
from enginebuild.trt.runtime.deserialised import Shape, Tensor
from enginebuild.trt.runtime.errors import InputError

_ALIGNMENT = 256
"""TensorRT wants every address to be a multiple of this."""


class Memory(Protocol):
    """Gives a Launcher the addresses of one kind of array.

    An address is never null, even for an empty tensor, because TensorRT takes null for a missing tensor.
    """

    @property
    def stream(self) -> int:
        """The CUDA stream to run on."""

    def put(self, tensor: Tensor, value: Any) -> int:
        """The address on the GPU of an input's value."""

    def reserve(self, tensor: Tensor, shape: Shape) -> int:
        """An address for an output."""

    def take(self, tensors: list[Tensor], shapes: list[Shape]) -> dict[str, Any]:
        """The outputs by name, once the engine has been launched. They may be smaller than what was reserved."""


class CallerMemory(Memory, Protocol):
    """The Memory of a caller's arrays, which can also be copied to and from the buffers of a CUDA graph."""

    def copy_in(self, value: Any, address: int) -> None:
        """Copy an input's value to an address on the GPU."""

    def copy_out(self, tensors: list[Tensor], shapes: list[Shape], addresses: dict[str, int]) -> dict[str, Any]:
        """New arrays, by name, with what the outputs at `addresses` will hold once the engine has run."""


def item_size(name: str) -> int:
    """The bytes of one element of a type. Unlike `numpy_type`, it never needs ml_dtypes."""
    if name.startswith("float8"):
        return 1
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    """The numpy type of this name. ml_dtypes is imported only for a type that needs it."""
    if name == "bfloat16" or name.startswith("float8"):
        try:
            import ml_dtypes  # noqa: F401  (it teaches numpy these names)
        except ImportError:
            raise InputError(f"numpy has no {name}: pip install ml-dtypes, or pass torch tensors") from None
    return np.dtype(name)


def as_array(tensor: Tensor, value: Any) -> NDArray[Any]:
    """`value` as a contiguous numpy array for the input `tensor`.

    An array or a torch tensor must have the input's type already. Python's own numbers and lists are converted.
    """
    if is_torch_tensor(value):
        _check_type(tensor, _torch_type_name(value))
        value = value.detach().cpu().numpy()
    wanted = numpy_type(tensor.dtype)
    if not hasattr(value, "dtype"):
        value = _from_python(tensor, value, wanted)
    array = np.asarray(value, order="C")
    if array.dtype != wanted:
        _check_type(tensor, str(array.dtype))
    return array


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _from_python(tensor: Tensor, value: object, wanted: np.dtype[Any]) -> NDArray[Any]:
    """A number or a list as an array. Floats may be rounded, but integers and booleans must come out exact."""
    message = f"{tensor.name!r} takes {tensor.dtype} values, which this {type(value).__name__} is not"
    try:
        given = np.asarray(value)
    except ValueError:  # a ragged list
        raise InputError(message) from None
    if given.dtype.kind not in "biuf":
        raise InputError(message)
    converted = given.astype(wanted)
    if wanted.kind in "biu" and (converted != given).any():
        raise InputError(message)
    return converted


def _torch_type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def _check_type(tensor: Tensor, dtype: str) -> None:
    if dtype != tensor.dtype:
        raise InputError(f"{tensor.name!r} is {dtype}, but the engine takes {tensor.dtype}: convert it first")


class Buffer(NamedTuple):
    """Memory on the GPU."""

    address: int
    size: int


class NumpyMemory:
    """The Memory for numpy arrays. Its buffers on the GPU are kept between calls, and grow as needed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Buffer] = {}
        self._host_outputs: dict[str, NDArray[Any]] = {}
        self.stream = device.create_stream()

    def put(self, tensor: Tensor, value: NDArray[Any]) -> int:
        address = self._buffer_address(tensor.name, value.nbytes)
        self.copy_in(value, address)
        return address

    def copy_in(self, value: NDArray[Any], address: int) -> None:
        if value.nbytes:
            self._device.upload(address, value.ctypes.data, value.nbytes, self.stream)

    def reserve(self, tensor: Tensor, shape: Shape) -> int:
        dtype = numpy_type(tensor.dtype)
        if tensor.on_host:
            array = np.empty(shape, dtype)
            self._host_outputs[tensor.name] = array
            return array.ctypes.data
        return self._buffer_address(tensor.name, math.prod(shape) * dtype.itemsize)

    def take(self, tensors: list[Tensor], shapes: list[Shape]) -> dict[str, Any]:
        return self.copy_out(tensors, shapes, {name: buffer.address for name, buffer in self._buffers.items()})

    def copy_out(self, tensors: list[Tensor], shapes: list[Shape], addresses: dict[str, int]) -> dict[str, Any]:
        arrays = {}
        for tensor, shape in zip(tensors, shapes, strict=True):
            if tensor.on_host:
                arrays[tensor.name] = self._host_outputs[tensor.name]
                continue
            array = np.empty(shape, numpy_type(tensor.dtype))
            if array.nbytes:
                self._device.download(array.ctypes.data, addresses[tensor.name], array.nbytes, self.stream)
            arrays[tensor.name] = array
        self._device.wait(self.stream)
        return arrays

    def close(self) -> None:
        while self._buffers:
            _, buffer = self._buffers.popitem()
            self._device.free(buffer.address)
        self._device.destroy_stream(self.stream)

    def _buffer_address(self, name: str, size: int) -> int:
        """The address of a tensor's buffer, which is replaced if it has fewer than `size` bytes."""
        if name in self._buffers and self._buffers[name].size < size:
            self._device.free(self._buffers.pop(name).address)
        if name not in self._buffers:
            self._buffers[name] = Buffer(self._device.allocate(max(size, 1)), size)
        return self._buffers[name].address


class TorchMemory:
    """The Memory for torch tensors. It runs on torch's current stream, with outputs from torch's allocator."""

    def __init__(self, device: Device, tensors: list[Tensor]) -> None:
        """`tensors` are the engine's inputs and outputs."""
        torch = sys.modules["torch"]
        if not torch.cuda.is_available():
            raise InputError("this torch can't use CUDA: pass numpy arrays")
        self._torch = torch
        self._gpu = device
        self._device_index = device.index
        self._device = torch.device("cuda", device.index)
        self._types = {tensor.name: getattr(torch, tensor.dtype) for tensor in tensors}
        self._outputs: dict[str, Any] = {}
        """What has been reserved and not yet taken."""
        self._placeholder = torch.empty(1, device=self._device)
        """Its address stands in for that of an empty tensor, which is null."""
        self._raw_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        """Quicker than torch.cuda.current_stream, but private, so it may be missing."""

    @property
    def stream(self) -> int:
        if self._raw_current_stream is not None:
            return int(self._raw_current_stream(self._device_index))
        return int(self._torch.cuda.current_stream(self._device_index).cuda_stream)

    def as_cuda_tensor(self, tensor: Tensor, value: Any) -> Any:
        """`value` as a torch tensor on this GPU. It is copied only if it is on the CPU, strided or misaligned."""
        torch = self._torch
        dtype = self._types[tensor.name]
        if not isinstance(value, torch.Tensor):
            array = as_array(tensor, value)
            on_cpu = torch.empty(array.shape, dtype=dtype)
            ctypes.memmove(on_cpu.data_ptr(), array.ctypes.data, array.nbytes)  # from_numpy knows no bfloat16
            value = on_cpu
        if value.dtype is not dtype:
            _check_type(tensor, _torch_type_name(value))
        if value.get_device() != self._device_index:
            if value.is_cuda:
                raise InputError(
                    f"{tensor.name!r} is on {value.device}, but the engine was loaded on {self._device}: "
                    f"move it, or use load_engine(path, device={value.device.index})"
                )
            value = value.to(self._device)
        if value.data_ptr() % _ALIGNMENT or not value.is_contiguous():
            value = value.clone(memory_format=torch.contiguous_format)
        return value

    def put(self, tensor: Tensor, value: Any) -> int:
        return self._address(value)

    def reserve(self, tensor: Tensor, shape: Shape) -> int:
        device = "cpu" if tensor.on_host else self._device
        value = self._torch.empty(shape, dtype=self._types[tensor.name], device=device)
        self._outputs[tensor.name] = value
        return self._address(value)

    def take(self, tensors: list[Tensor], shapes: list[Shape]) -> dict[str, Any]:
        outputs = {}
        for tensor, shape in zip(tensors, shapes, strict=True):
            value = self._outputs.pop(tensor.name)
            if value.shape != shape:  # its shape depended on the data, so it was reserved flat, and larger
                value = value[: math.prod(shape)].view(shape)
            outputs[tensor.name] = value
        return outputs

    def copy_in(self, value: Any, address: int) -> None:
        if size := value.nbytes:
            self._gpu.copy(address, value.data_ptr(), size, self.stream)

    def copy_out(self, tensors: list[Tensor], shapes: list[Shape], addresses: dict[str, int]) -> dict[str, Any]:
        outputs = {}
        for tensor, shape in zip(tensors, shapes, strict=True):
            value = self._torch.empty(shape, dtype=self._types[tensor.name], device=self._device)
            if size := value.nbytes:
                self._gpu.copy(value.data_ptr(), addresses[tensor.name], size, self.stream)
            outputs[tensor.name] = value
        return outputs

    def _address(self, value: Any) -> int:
        return int(value.data_ptr() or self._placeholder.data_ptr())
