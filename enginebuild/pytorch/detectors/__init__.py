"""torchvision's detectors, as modules from a batch of pictures to outputs of fixed size.

Their own `forward` loops over pictures and filters boxes in Python, which no exporter can follow. So there are two:

    reference.py    runs that `forward` unchanged, and pads what it returns. The checks compare with this.
    exportable.py   calls the same layers, and does the rest with tensors of fixed size. It is only for export.

Only this file is imported for other models, and it does not import torchvision.
"""

import torch

from enginebuild.common.contracts import ExportParams, TorchModel
from enginebuild.core.job import Job
from enginebuild.errors import StepError

_CLASSES = ("GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")
_OLDEST_OPSET = 18


def for_reference(module: torch.nn.Module, description: TorchModel) -> torch.nn.Module:
    """`module`, with padded outputs if it is a detector under `detect`."""
    if "detections" not in description or not _is_detector(module):
        return module
    from enginebuild.pytorch.detectors.reference import Padded

    return Padded(module, description["detections"])


def for_export(module: torch.nn.Module, job: Job[ExportParams]) -> torch.nn.Module:
    """`module`, or its exportable form if it is a detector under `detect`."""
    description = job.params["torch"]
    if "detections" not in description:
        if _is_detector(module) and not description["call"]:
            job.warn("this is one of torchvision's detectors: add `detect: {max: 100}` to have it all in one engine")
        return module
    if not _is_detector(module):
        if inner := next((name for name, each in module.named_modules() if _is_detector(each)), None):
            raise StepError(
                f"`detect` needs torchvision's detector itself, and here that is the submodule {inner!r}: "
                "return it from the factory, or from a `wrap` function"
            )
        return module
    settings = job.params["export"]
    if description["call"] or settings.get("exporter") == "torchscript":
        raise StepError("`detect` calls and exports a torchvision detector itself: remove `call` and `export.exporter`")
    if settings.get("opset", _OLDEST_OPSET) < _OLDEST_OPSET:
        raise StepError(f"a torchvision detector needs opset {_OLDEST_OPSET} or later: remove `export.opset`")
    from enginebuild.pytorch.detectors.exportable import Exportable

    job.phase("finding the detector's anchors")
    return Exportable(module, _picture_shape(description), description["detections"])


def _is_detector(module: torch.nn.Module) -> bool:
    return any(
        base.__name__ in _CLASSES and base.__module__.startswith("torchvision.") for base in type(module).__mro__
    )


def _picture_shape(description: TorchModel) -> list[int]:
    """The channels, height and width of the detector's one input."""
    first, *others = description["inputs"]
    shape = first.get("shape", [])
    sizes = [dim for dim in shape[1:] if isinstance(dim, int)]
    if others or len(shape) != 4 or len(sizes) != 3 or first["dtype"] != "float32":
        raise StepError(
            "a torchvision detector takes one float32 input, of pictures whose size is fixed. Write, with your size:\n"
            "  inputs: {images: {shape: [batch, 3, 480, 640], range: [0, 1]}}"
        )
    return sizes
