"""A fake cuda.bindings.driver, whose device memory is the host's.

It is cuda-bindings 13 on an old driver: it has no cuEventElapsedTime, except through cuGetProcAddress.
"""

import ctypes
import itertools
import time
from types import SimpleNamespace

from tests.trt.fake import nvml

CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
CUdevice_attribute = SimpleNamespace(
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
)
CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
allocations = {}
captures = {}
"""By each stream that is being captured, the functions that have been put on it."""
_stream_ids = itertools.count(7)
_event_ids = itertools.count(1)
_event_times = {}


def cuMemAlloc(size):
    assert size > 0
    block = ctypes.create_string_buffer(size)
    allocations[ctypes.addressof(block)] = block
    return 0, ctypes.addressof(block)


def cuMemFree(address):
    del allocations[address]
    return (0,)


def cuMemcpyHtoDAsync(device, host, size, stream):
    assert size <= len(allocations[device])
    ctypes.memmove(device, host, size)
    return (0,)


def cuMemcpyDtoHAsync(host, device, size, stream):
    assert size <= len(allocations[device])
    ctypes.memmove(host, device, size)
    return (0,)


def cuStreamBeginCapture(stream, mode):
    captures[stream] = []
    return (0,)


def cuGraphLaunch(graph, stream):
    for work in graph:
        work()
    return (0,)


def cuEventRecord(event, stream):
    _event_times[event] = time.perf_counter()
    return (0,)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
def _elapsed_time(milliseconds, start, end):
    milliseconds[0] = 1000 * (_event_times[end] - _event_times[start])
    return 0


def cuGetProcAddress(symbol, version, flags):
    assert symbol == b"cuEventElapsedTime"
    return 0, ctypes.cast(_elapsed_time, ctypes.c_void_p).value, 0


def cuMemGetInfo():
    total = nvml.current()[3] << 20
    return 0, total, total


_SUCCEED = "Init CtxPushCurrent CtxPopCurrent CtxSynchronize StreamDestroy StreamSynchronize EventDestroy"
_SUCCEED += " GraphDestroy GraphExecDestroy"
globals().update(
    {f"cu{name}": lambda *arguments: (0,) for name in _SUCCEED.split()},
    cuCtxGetDevice=lambda: (0, 0),
    cuDeviceGetCount=lambda: (0, 1),
    cuDeviceGet=lambda index: (0, index),
    cuDeviceGetName=lambda length, device: (0, nvml.current()[0].encode() + b"\0 "),
    cuDeviceGetAttribute=lambda attribute, device: (0, divmod(nvml.current()[1], 10)[attribute]),
    cuDevicePrimaryCtxRetain=lambda device: (0, 1),
    cuStreamCreate=lambda flags: (0, next(_stream_ids)),
    cuStreamIsCapturing=lambda stream: (0, stream in captures),
    cuStreamEndCapture=lambda stream: (0, captures.pop(stream)),
    cuGraphInstantiate=lambda graph, flags: (0, graph),
    cuEventCreate=lambda flags: (0, next(_event_ids)),
)
