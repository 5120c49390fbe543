"""Tell a fault of the GPU or its driver from a fault of an engine or a graph.

TensorRT returns None for both, so its log is the only evidence. The difference matters because what a step finds of an
engine is cached, and a GPU that is full today may be free tomorrow.
"""

import re
from collections.abc import Iterable


def _cuda_error(*codes: int) -> str:
    """A pattern for these codes of CUDA's, as in "CUDA error 2" and "cudaError 35"."""
    return rf"cuda ?error:? \(?({'|'.join(map(str, codes))})\b"


_LACK_OF_MEMORY = (
    f"out[ _]?of[ _]?memory|insufficient memory|could not be allocated|bad_alloc|MemoryAllocation|{_cuda_error(2)}"
)

_DRIVER_FAULTS = {
    f"driver version is insufficient|unsupported toolchain|unsupported_?ptx|{_cuda_error(35, 222)}": (
        "the NVIDIA driver is too old for this TensorRT: update the driver, or install an older TensorRT"
    ),
    f"busy or unavailable|{_cuda_error(46)}": "another process has the GPU to itself: try again when it is free",
    f"ECC error|no CUDA-capable|CUDA initialization failure|{_cuda_error(3, 100, 214, 802, 803, 804, 999)}": (
        "the GPU or its driver is out of order: see what `nvidia-smi` says"
    ),
}
"""Patterns of TensorRT's errors, each with what is wrong and what to do."""

_FAULTS_OF_KERNELS = "ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC|ASSERT"
_UNCLEAR = (
    rf"CUDA_ERROR_(?!{_FAULTS_OF_KERNELS}|STREAM_CAPTURE)|unknown error|launch failure|launch timed out|GPU is lost"
    rf"|{_cuda_error(702, 719)}"
)
"""What a lost GPU or a display's watchdog causes, and a wrong kernel may cause too."""


def lacks_memory(errors: Iterable[str]) -> bool:
    return _mentions(errors, _LACK_OF_MEMORY)


def of_driver(errors: list[str]) -> str | None:
    """What these errors show to be wrong with the GPU or its driver. None if they show nothing."""
    return next((fault for pattern, fault in _DRIVER_FAULTS.items() if _mentions(errors, pattern)), None)


def of_machine(errors: list[str]) -> str | None:
    """As `of_driver`, or a lack of memory."""
    if lacks_memory(errors):
        return "there is too little free memory: stop what else uses the GPU, and try again"
    return of_driver(errors)


def may_be_of_machine(errors: list[str]) -> bool:
    """Whether these errors leave it open that the machine is at fault, or show that it is."""
    return bool(of_machine(errors)) or _mentions(errors, _UNCLEAR)


def _mentions(errors: Iterable[str], pattern: str) -> bool:
    return any(re.search(pattern, text, re.IGNORECASE) for text in errors)
