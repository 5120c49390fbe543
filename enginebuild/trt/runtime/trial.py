"""Load an engine for `inspect`, which runs this in a child process: a damaged engine can crash TensorRT."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.errors import Error, Unavailable
from enginebuild.trt.runtime.errors import GpuFault
from enginebuild.trt.runtime.loader import load_engine

if TYPE_CHECKING:
    from enginebuild.commands.inspecting import Trial, TrialOrder
    from enginebuild.common.contracts import TensorInfo
    from enginebuild.trt.runtime.deserialised import Tensor


def run(order: TrialOrder) -> None:
    """Write a Trial, as JSON, to the file that the order names. TensorRT and plugins may print on stdout."""
    trial: Trial
    try:
        with load_engine(order["path"], plugins=order["plugins"], host_code=order["host_code"]) as engine:
            profiles = {
                profile: {name: [list(sizes.min), list(sizes.opt), list(sizes.max)] for name, sizes in ranges.items()}
                for profile, ranges in engine.profiles.items()
            }
            trial = {
                "loads": True,
                "reason": f"it was loaded on {order['gpu']}",
                "signature": {"inputs": _infos(engine.inputs), "outputs": _infos(engine.outputs), "profiles": profiles},
            }
    except (Unavailable, GpuFault) as error:
        trial = {"loads": None, "reason": str(error), "signature": None}
    except Error as error:
        trial = {"loads": False, "reason": str(error), "signature": None}
    Path(order["answer"]).write_text(json.dumps(trial), "utf-8")


def _infos(tensors: list[Tensor]) -> list[TensorInfo]:
    return [{"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape)} for tensor in tensors]
