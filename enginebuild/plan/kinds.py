"""The kinds of step, as the parent knows them without importing their code, which is in steps/."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from enginebuild.core.step import Step
from enginebuild.errors import Unavailable

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.core.toolchain import Python
    from enginebuild.store.result import Result

Params = TypeVar("Params", bound=Mapping[str, object])
Facts = TypeVar("Facts")

_TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
_ONNX_TOOLS = ("onnx", "onnx-graphsurgeon", "onnxruntime")
_TORCH_TOOLS = ("torch", "onnx", "onnxscript", "onnx-ir")
_SUBSTITUTES = {"onnxruntime": ("onnxruntime-gpu", "onnxruntime-directml"), "onnx": ("onnx-weekly",)}
"""Distributions that provide the same module under another name."""
_EXTRAS = {
    **dict.fromkeys((*_ONNX_TOOLS, "onnx-ir", "numpy"), "onnx"),
    **dict.fromkeys(("torch", "onnxscript"), "torch"),
    **dict.fromkeys(("transformers", "huggingface-hub"), "hf"),
    **dict.fromkeys(("pillow", "soundfile", "scipy"), "data"),
}
"""The extra of ours that installs each distribution. Any other is installed by the extra of its own name."""

TRACER_REVISION = 2
"""Added to the revision of a step that runs the user's code. It rises when the tracer comes to see more."""

KINDS: dict[str, Kind[Any, Any]] = {}
"""By name."""


class Kind(Generic[Params, Facts]):
    """A module of steps/, generic in the parameters that it takes and the facts that it reports."""

    def __init__(self, name: str, revision: int, tools: tuple[str, ...] = (), loads_tensorrt: bool = False) -> None:
        self.name = name
        self.revision = revision
        """It rises whenever the step would give another result for the same inputs. tests/test_keys.py sees to that."""
        self.tools = tools
        """The distributions whose versions are in its key."""
        self.banned = ("torch",) if loads_tensorrt else _TENSORRT_MODULES
        """torch and TensorRT crash each other in one process."""
        KINDS[name] = self

    def step(
        self,
        python: Python,
        params: Params,
        inputs: Mapping[str, Result[object]] | None = None,
        reads: tuple[str, ...] = (),
        tools: Mapping[str, str] | None = None,
        runs_user_code: bool = False,
    ) -> Step[Facts]:
        """A step of this kind. `tools` are versions for its key, beyond the kind's own."""
        every_tool = {**versions(python, self.tools), **(tools or {})}
        revision = self.revision
        if runs_user_code:
            every_tool["python"] = python.version
            revision += TRACER_REVISION
        function = f"enginebuild.steps.{self.name}"
        step: Step[Facts] = Step(function, revision, python, every_tool, params, inputs or {}, reads)
        step.banned = self.banned
        step.traced = runs_user_code
        step.isolated = runs_user_code
        return step


FETCH: Kind[contracts.FetchParams, contracts.FetchFacts]
FETCH = Kind("fetch", revision=1)

DATA: Kind[contracts.DataParams, contracts.NoFacts]
DATA = Kind("data", revision=2)

EXPORT: Kind[contracts.ExportParams, contracts.ExportFacts]
EXPORT = Kind("export", revision=4, tools=_TORCH_TOOLS)

PREPARE: Kind[contracts.PrepareParams, contracts.PrepareFacts]
PREPARE = Kind("prepare", revision=4, tools=_ONNX_TOOLS)

REFERENCE: Kind[contracts.ReferenceParams, contracts.ReferenceFacts]
REFERENCE = Kind("reference", revision=4, tools=_ONNX_TOOLS)

CALIBRATE: Kind[contracts.CalibrateParams, contracts.CalibrateFacts]
CALIBRATE = Kind("calibrate", revision=2, tools=_ONNX_TOOLS)

CONVERT: Kind[contracts.ConvertParams, contracts.GraphFacts]
CONVERT = Kind("convert", revision=2, tools=_ONNX_TOOLS)

CHECK: Kind[contracts.CheckParams, contracts.Measured]
CHECK = Kind("check", revision=3, tools=_ONNX_TOOLS)

PARSE: Kind[contracts.EngineParams, contracts.ParseFacts]
PARSE = Kind("parse", revision=1, loads_tensorrt=True)

MEND: Kind[contracts.MendParams, contracts.MendFacts]
MEND = Kind("mend", revision=3, tools=_ONNX_TOOLS)

WIDEN: Kind[contracts.WidenParams, contracts.GraphFacts]
WIDEN = Kind("widen", revision=1, tools=_ONNX_TOOLS)

ADAPT: Kind[contracts.AdaptParams, contracts.AdaptFacts]
ADAPT = Kind("adapt", revision=4, tools=_ONNX_TOOLS)

ENGINE: Kind[contracts.EngineParams, contracts.EngineFacts]
ENGINE = Kind("engine", revision=1, loads_tensorrt=True)

VERIFY: Kind[contracts.VerifyParams, contracts.VerifyFacts]
VERIFY = Kind("verify", revision=4, loads_tensorrt=True)

FUSE: Kind[contracts.NoParams, contracts.FuseFacts]
FUSE = Kind("fuse", revision=1, tools=_ONNX_TOOLS)

RACE: Kind[contracts.RaceParams, contracts.RaceFacts]
RACE = Kind("race", revision=1, loads_tensorrt=True)

COMPARE: Kind[contracts.CompareParams, contracts.Measured]
COMPARE = Kind("compare", revision=3)

PACKAGE: Kind[contracts.PackageParams, contracts.NoFacts]
PACKAGE = Kind("package", revision=2)

BENCH: Kind[contracts.BenchParams, contracts.BenchFacts]
BENCH = Kind("bench", revision=1, loads_tensorrt=True)

LAYERS: Kind[contracts.LayersParams, contracts.LayersFacts]
LAYERS = Kind("layers", revision=1, loads_tensorrt=True)

DIAGNOSE: Kind[contracts.DiagnoseParams, contracts.DiagnoseFacts]
DIAGNOSE = Kind("diagnose", revision=4, tools=_ONNX_TOOLS, loads_tensorrt=True)

ABSORB: Kind[contracts.AbsorbParams, contracts.TimingIdentity]
ABSORB = Kind("absorb", revision=1, loads_tensorrt=True)

DESCRIBE: Kind[contracts.DescribeParams, contracts.DescribeFacts]
DESCRIBE = Kind("describe", revision=1)


def version_of(python: Python, distribution: str) -> str | None:
    """The installed version of a distribution, or of its substitute."""
    names = (distribution, *_SUBSTITUTES.get(distribution, ()))
    return next(filter(None, map(python.version_of, names)), None)


@cache
def versions(python: Python, distributions: tuple[str, ...]) -> dict[str, str]:
    """The version of each. Raises Unavailable, with the command that installs what is missing."""
    found = {}
    for name in distributions:
        version = version_of(python, name)
        if version is None:
            raise Unavailable(f"{name} is not installed: {python.install_command(_EXTRAS.get(name, name))}")
        found[name] = version
    return found
