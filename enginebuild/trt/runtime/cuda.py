"""The little of CUDA that running an engine takes.

Calls go through the driver API, which needs no toolkit. They use each device's primary context, as torch and
TensorRT do, so pointers and streams can pass between the three.
"""

import ctypes
import importlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from enginebuild.common import installing
from enginebuild.errors import StepError, Unavailable

_OLDEST_CUDA = 12000
"""12.0, as the driver writes it. Every function that is called here is in a driver of that age."""

_DEFAULT_STREAM = 0

_ElapsedTime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
"""The C type of cuEventElapsedTime."""


def _checked(returned: tuple[Any, ...], doing: str) -> Any:
    """cuda-bindings returns a status, and then any values. Raise for a bad status, and return the first value."""
    status, *values = returned
    if int(status):
        raise StepError(f"CUDA failed to {doing}: {status.name}")
    return values[0] if values else None


class Device:
    """One GPU; by default the current one. Its methods need `with device:` around them."""

    def __init__(self, index: int | None = None) -> None:
        try:
            cuda = importlib.import_module("cuda.bindings.driver")
        except ImportError:
            install = installing.advice(installing.CUDA_BINDINGS, installing.this_platform())
            raise Unavailable(f"running an engine needs cuda-bindings: {install}") from None
        self._cuda = cuda
        try:
            _checked(cuda.cuInit(0), "start")
        except (RuntimeError, StepError) as error:
            raise Unavailable(f"running an engine needs an NVIDIA GPU and its driver ({error})") from None
        if index is None:
            status, current = cuda.cuCtxGetDevice()
            index = 0 if int(status) else int(current)  # the call fails if no device is current yet
        count = _checked(cuda.cuDeviceGetCount(), "count the GPUs")
        if not 0 <= index < count:
            raise Unavailable(f"there is no GPU {index}: CUDA sees {count}, numbered from 0")
        self.index = index
        handle = _checked(cuda.cuDeviceGet(index), "find the GPU")
        padded_name = _checked(cuda.cuDeviceGetName(128, handle), "name the GPU")
        self.name: str = padded_name.split(b"\0")[0].decode()
        major = self._attribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = self._attribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.sm: int = 10 * major + minor
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(handle), f"open the {self.name}")

    def __str__(self) -> str:
        return f"{self.name} (sm{self.sm})"

    def __enter__(self) -> None:
        _checked(self._cuda.cuCtxPushCurrent(self._context), "select the GPU")

    def __exit__(self, *_: object) -> None:
        self._cuda.cuCtxPopCurrent()

    def free_memory(self) -> int:
        """How many bytes no process is using."""
        return int(_checked(self._cuda.cuMemGetInfo(), "measure the GPU's free memory"))

    def allocate(self, size: int) -> int:
        return int(_checked(self._cuda.cuMemAlloc(size), f"allocate {size:,} bytes"))

    def free(self, address: int) -> None:
        self._cuda.cuMemFree(address)

    def upload(self, address: int, host: int, size: int, stream: int) -> None:
        _checked(self._cuda.cuMemcpyHtoDAsync(address, host, size, stream), "copy an input to the GPU")

    def download(self, host: int, address: int, size: int, stream: int) -> None:
        _checked(self._cuda.cuMemcpyDtoHAsync(host, address, size, stream), "run the engine and copy its output")

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """From one address on the GPU to another."""
        _checked(self._cuda.cuMemcpyDtoDAsync(to, source, size, stream), "copy a tensor within the GPU")

    def create_stream(self) -> int:
        flags = int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(_checked(self._cuda.cuStreamCreate(flags), "create a stream"))

    def destroy_stream(self, stream: int) -> None:
        self._cuda.cuStreamDestroy(stream)

    def wait(self, stream: int) -> None:
        _checked(self._cuda.cuStreamSynchronize(stream), "run the engine")

    def wait_quietly(self, stream: int) -> None:
        """This is for cleaning up, so a failure is not reported."""
        self._cuda.cuStreamSynchronize(stream)

    def wait_for_all_streams(self) -> None:
        """This is for cleaning up, so a failure is not reported."""
        self._cuda.cuCtxSynchronize()

    def order_streams(self, earlier: int, later: int) -> None:
        """Make what is put on `later` from now on wait for what is on `earlier`."""
        cuda = self._cuda
        if self.is_capturing(later):
            return  # a CUDA graph can't wait for work outside it
        event = _checked(cuda.cuEventCreate(0), "create an event")
        try:
            _checked(cuda.cuEventRecord(event, earlier), "record an event")
            _checked(cuda.cuStreamWaitEvent(later, event, 0), "order two streams")
        finally:
            cuda.cuEventDestroy(event)

    def is_capturing(self, stream: int) -> bool:
        """Whether what is put on a stream goes into a CUDA graph, rather than to the GPU."""
        if stream == _DEFAULT_STREAM:  # it can't be captured
            return False
        return bool(int(_checked(self._cuda.cuStreamIsCapturing(stream), "ask about a stream")))

    def capture(self, enqueue: Callable[[int], None]) -> Any:
        """A CUDA graph, ready to launch, of what `enqueue` puts on the stream that it is given. Nothing runs."""
        cuda = self._cuda
        stream = self.create_stream()
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # other threads may go on using CUDA
        graph = None
        try:
            _checked(cuda.cuStreamBeginCapture(stream, mode), "begin a capture")
            try:
                enqueue(stream)
            finally:
                graph = _checked(cuda.cuStreamEndCapture(stream), "capture the engine")
            return _checked(cuda.cuGraphInstantiate(graph, 0), "prepare a graph")
        finally:
            if graph is not None:
                cuda.cuGraphDestroy(graph)
            self.destroy_stream(stream)

    def launch(self, graph: Any, stream: int) -> None:
        _checked(self._cuda.cuGraphLaunch(graph, stream), "launch a graph")

    def destroy_graph(self, graph: Any) -> None:
        self._cuda.cuGraphExecDestroy(graph)

    def time(self, enqueue: Callable[[], None], stream: int, count: int) -> list[float]:
        """The GPU's milliseconds for each of `count` calls, queued back to back."""
        cuda = self._cuda
        events = [_checked(cuda.cuEventCreate(0), "create an event") for _ in range(count + 1)]
        try:
            _checked(cuda.cuEventRecord(events[0], stream), "record an event")
            for event in events[1:]:
                enqueue()
                _checked(cuda.cuEventRecord(event, stream), "record an event")
            self.wait(stream)
            return self._intervals(events)
        finally:
            for event in events:
                cuda.cuEventDestroy(event)

    def _intervals(self, events: list[Any]) -> list[float]:
        """The milliseconds from each event to the next.

        cuda-bindings 13 binds the cuEventElapsedTime of CUDA 12.8, which JetPack 6 and the drivers before R570 lack.
        So the driver is asked for the older one, which all of them have.
        """
        found = self._cuda.cuGetProcAddress(b"cuEventElapsedTime", _OLDEST_CUDA, 0)
        address = int(_checked(found, "find cuEventElapsedTime") or 0)
        if not address:
            raise StepError("the NVIDIA driver has no cuEventElapsedTime")
        elapsed_time = _ElapsedTime(address)
        milliseconds = ctypes.c_float()
        intervals = []
        for start, end in pairwise(events):
            if status := elapsed_time(ctypes.byref(milliseconds), int(start), int(end)):
                raise StepError(f"CUDA failed to read an event: error {status}")
            intervals.append(milliseconds.value)
        return intervals

    def _attribute(self, attribute: Any, handle: Any) -> int:
        return int(_checked(self._cuda.cuDeviceGetAttribute(attribute, handle), "describe the GPU"))
