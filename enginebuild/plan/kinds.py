"""The step functions, as the parent knows them without importing any."""

from functools import cache
from typing import Any, NamedTuple

from enginebuild.core.step import Step
from enginebuild.core.toolchain import Python
from enginebuild.errors import Unavailable

_TENSORRT = ("tensorrt", "tensorrt_rtx")
_ONNX = ("onnx", "onnx-graphsurgeon", "onnxruntime")
_TORCH = ("torch", "onnx", "onnxscript", "onnx-ir")
_FLAVOURS = {"onnxruntime": ("onnxruntime-gpu", "onnxruntime-directml"), "onnx": ("onnx-weekly",)}
_EXTRAS = {
    **dict.fromkeys((*_ONNX, "onnx-ir", "numpy"), "onnx"),
    **dict.fromkeys(("torch", "onnxscript"), "torch"),
    **dict.fromkeys(("transformers", "huggingface-hub"), "hf"),
}


class Kind(NamedTuple):
    revision: int
    """Raise it whenever the function would give another result for the same inputs."""
    tools: tuple[str, ...] = ()
    """The distributions whose versions are in its key."""
    banned: tuple[str, ...] = _TENSORRT


TRACER_REVISION = 1
"""Added to the revision of a step that runs the user's code. Raise it when the tracer comes to see more."""

KINDS = {
    "fetch": Kind(1),
    "export": Kind(1, _TORCH),
    "prepare": Kind(1, _ONNX),
    "reference": Kind(1, _ONNX),
    "calibrate": Kind(1, _ONNX),
    "convert": Kind(1, _ONNX),
    "check": Kind(1, _ONNX),
    "mend": Kind(1, _ONNX),
    "adapt": Kind(1, _ONNX),
    "engine": Kind(1, banned=("torch",)),
    "verify": Kind(1, banned=("torch",)),
    "bench": Kind(1, banned=("torch",)),
    "absorb": Kind(1, banned=("torch",)),
    "diagnose": Kind(1, _ONNX, banned=("torch",)),
    "compare": Kind(1),
    "package": Kind(1),
    "describe": Kind(1),
}


def step(function: str, python: Python, tools: dict[str, str] | None = None, **fields: Any) -> Step:
    """A step of one of the KINDS, with any further `tools` in its key."""
    kind = KINDS[function]
    tools = {**versions(python, kind.tools), **(tools or {})}
    revision = kind.revision + TRACER_REVISION * bool(fields.get("traced") and fields.get("isolated"))
    return Step(f"enginebuild.steps.{function}", revision, python, tools, banned=kind.banned, **fields)


@cache
def versions(python: Python, distributions: tuple[str, ...]) -> dict[str, str]:
    """Raises Unavailable, with the command that installs what is missing."""
    found = {}
    for name in distributions:
        version = next(filter(None, map(python.version_of, (name, *_FLAVOURS.get(name, ())))), None)
        if version is None:
            raise Unavailable(f"{name} is not installed: {python.install_command(_EXTRAS[name])}")
        found[name] = version
    return found


def lacking(python: Python, *distributions: str) -> Unavailable | None:
    try:
        versions(python, distributions)
    except Unavailable as error:
        return error
    return None
