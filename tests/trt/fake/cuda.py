"""A fake cuda.bindings.driver, whose device memory is the host's."""

import ctypes
import time
from types import SimpleNamespace

from tests.trt.fake import nvml

CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
CUdevice_attribute = SimpleNamespace(
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
)
allocations = {}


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


def cuEventRecord(event, stream):
    event.time = time.perf_counter()
    return (0,)


_SUCCEED = "Init CtxPushCurrent CtxPopCurrent CtxSynchronize StreamDestroy StreamSynchronize EventDestroy"
globals().update(
    {f"cu{name}": lambda *arguments: (0,) for name in _SUCCEED.split()},
    cuCtxGetDevice=lambda: (0, 0),
    cuDeviceGetCount=lambda: (0, 1),
    cuDeviceGet=lambda index: (0, index),
    cuDeviceGetName=lambda length, device: (0, nvml.current()[0].encode() + b"\0 "),
    cuDeviceGetAttribute=lambda attribute, device: (0, divmod(nvml.current()[1], 10)[attribute]),
    cuDevicePrimaryCtxRetain=lambda device: (0, 1),
    cuStreamCreate=lambda flags: (0, 7),
    cuEventCreate=lambda flags: (0, SimpleNamespace()),
    cuEventElapsedTime=lambda start, end: (0, 1000 * (end.time - start.time)),
)
