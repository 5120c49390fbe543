"""A fake pynvml. FAKE_GPUS names the cards, with commas between."""

import os
from types import SimpleNamespace

CARDS = {
    "H100": ("NVIDIA H100 80GB HBM3", 90, 16896, 81559),
    "H200": ("NVIDIA H200", 90, 16896, 143771),
    "L4": ("NVIDIA L4", 89, 7424, 23034),
}


class NVMLError(Exception):
    """What any call of NVML raises."""


def cards():
    return [CARDS[name] for name in os.environ.get("FAKE_GPUS", "L4").split(",")]


def uuid(index):
    """Each of pytest's processes has cards of its own, or its builds would wait for the locks of the others'."""
    owner = os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")
    return f"GPU-{index + 1:08x}-0000-0000-0000-{owner:0>12}"


def current_index():
    """The index of the card that CUDA would use."""
    token = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return next(index for index in range(len(cards())) if token in (str(index), uuid(index)))


def current():
    return cards()[current_index()]


def nvmlDeviceGetMigMode(index):
    raise NVMLError("not supported")


globals().update(
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlDeviceGetCount=lambda: len(cards()),
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetUUID=uuid,
    nvmlDeviceGetName=lambda index: cards()[index][0],
    nvmlDeviceGetCudaComputeCapability=lambda index: divmod(cards()[index][1], 10),
    nvmlDeviceGetNumGpuCores=lambda index: cards()[index][2],
    nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(total=cards()[index][3] << 20),
    nvmlSystemGetDriverVersion=lambda: "580.1",
    nvmlSystemGetCudaDriverVersion=lambda: 13000,
)
