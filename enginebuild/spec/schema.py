"""The spec file, format 1, key by key. matrix.py merges the sections, and rules.py checks keys together.

The name and docstring of each section, and the docstring of each field, are published by `enginebuild schema`.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from enginebuild.common import precisions as known_precisions
from enginebuild.spec.accuracy import Accuracy
from enginebuild.spec.data import Data, Preprocess
from enginebuild.spec.detect import Detect
from enginebuild.spec.dimensions import Inputs, Outputs, Profiles
from enginebuild.spec.reader import guess_types
from enginebuild.spec.settings import Budget, Convert, GraphEdits, Options, Tune
from enginebuild.spec.sources import SOURCE_CHOICES, Call, Export, Sources
from enginebuild.spec.values import (
    AnyJson,
    Duration,
    Many,
    PrecisionName,
    Reference,
    SafeName,
    Section,
    ShortForm,
    SpecPath,
    as_list,
    path,
    without_anchors,
)

_CAPABILITY_SPELLINGS = (
    r"(?:sm[_ -]?|compute_)(\d\d?)\.?(\d)a?",  # sm89, sm_8.9, compute_90a
    r"(\d\d?)\.(\d)",  # 8.9
    r"([5-9]|1\d)(\d)",  # 89
)
"""Each has a group for the major version, and one for the minor."""


def _format(value: Any) -> int:
    if guess_types(value) not in (1, "1"):
        raise ValueError(f"this release reads format 1, not {value}: write `version: 1`, or upgrade enginebuild")
    return 1


def _gpu(value: Any) -> Any:
    """`sm89` for any spelling of a compute capability. Other text is `local`, or words of a GPU's name."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    for spelling in _CAPABILITY_SPELLINGS:
        if match := re.fullmatch(spelling, word):
            major, minor = match.groups()
            return f"sm{major}{minor}"
    if re.match(r"sm[_\d]|sm$", word) or not word:
        raise ValueError(f"{value!r} is no compute capability: write it like sm89")
    return "local" if word == "local" else value.strip()


def _builder(value: Any) -> Any:
    word = str(value).strip().lower().replace("_", "-")
    return {"rtx": "tensorrt-rtx", "trt": "tensorrt"}.get(word, word)


def _interpreter(value: Any) -> Any:
    """A bare name is looked up on PATH, so a path must keep a slash in it."""
    if not isinstance(value, str) or not re.search(r"[/\\]", value):
        return value
    where = path(value)
    return where if "/" in where else f"./{where}"


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})

BuilderVersion = Annotated[str, Field(pattern=r"^\d+(\.\w+)*$"), _TEXT_OR_NUMBER]
GpuName = Annotated[str, BeforeValidator(_gpu), _TEXT_OR_NUMBER]
Interpreter = Annotated[str, BeforeValidator(_interpreter)]


class _Triton(Section):
    """A model's place in the Triton model repository."""

    name: SafeName | None = None
    """Its name there. The default is the model's."""
    version: Annotated[int, Field(ge=0)] = 1
    """Its version folder."""
    keep: Annotated[int, Field(ge=1)] = 1
    """How many versions to hold side by side, this one included. Triton serves them all."""
    precision: PrecisionName | None = None
    """Which engine to serve. Needed where there are several."""
    config: dict[str, AnyJson] = {}
    """More fields for config.pbtxt, which replace those that are generated."""


def _true_or_false(value: Any) -> Any:
    """`true` is a section with every default, and `false` is none."""
    guessed = guess_types(value)
    if guessed is True:
        return {}
    if guessed is False:
        return None
    return value


Triton = Annotated[_Triton | None, BeforeValidator(_true_or_false, json_schema_input_type=_Triton | bool)]


class PerTarget(Section):
    """What can differ from one target to the next."""

    precisions: Annotated[Many[PrecisionName], Field(min_length=1)] = ["fp32"]
    """One engine is built for each. fp32 is the graph as it is, and `best` the fastest that is accurate enough."""
    profiles: Profiles = {}
    """Named sets of `dimension: [min, opt, max]`; one number fixes it. All go into one engine, in order."""
    options: Options = Options()
    """Builder options. They merge option by option."""
    tune: Tune = Tune()
    """Limits on the search for `best`: `{precisions: [fp16, int8], minutes: 20}`."""
    budget: Budget = Budget()
    """The most that each engine may cost: `{latency: 2ms, size: 200MiB, memory: 1GiB}`."""
    triton: Triton = None
    """Write a Triton model repository: `true`, or settings."""


class Target(PerTarget):
    """A builder and the GPUs that it builds for."""

    builder: Annotated[Literal["tensorrt", "tensorrt-rtx", "auto"], BeforeValidator(_builder)]
    """`auto` is `tensorrt` where that is installed and there is a GPU, else `tensorrt-rtx`."""
    version: BuilderVersion | None = None
    """The builder's version must start with this: `"11.4"`."""
    gpu: Many[GpuName] = []
    """`sm89`, a list of those (RTX), words of a GPU's name, or `local`. Default: portable (RTX), or local."""
    python: Interpreter | None = None
    """The interpreter that builds and runs this target's engines."""
    timeout: Duration | None = None
    """The limit for each of this target's steps, unless the model has its own."""

    @model_validator(mode="after")
    def _gpus_fit_builder(self) -> "Target":
        may_be_several = self.builder == "tensorrt-rtx" and all(gpu.startswith("sm") for gpu in self.gpu)
        if len(self.gpu) > 1 and not may_be_several:
            raise ValueError("only tensorrt-rtx takes a list of GPUs, each like sm89; or write a target for each")
        return self


def _targets_by_name(value: Any) -> Any:
    """A name, or a list of names, stands for those targets with no settings."""
    names = as_list(value)
    return dict.fromkeys(names) if all(isinstance(name, str) for name in names) else value


def _for_all_outputs(value: Any) -> Any:
    return {"*": value}


def _for_all_precisions(value: Any) -> Any:
    return dict.fromkeys(known_precisions.NAMES, value)


Limit = Annotated[float, Field(ge=0)]
LimitsByOutput = Annotated[dict[str, Limit], ShortForm(_for_all_outputs, {"type": "number"})]
Tolerance = Annotated[dict[PrecisionName, LimitsByOutput], ShortForm(_for_all_precisions, {"type": "number"})]
ModelTargets = Annotated[
    dict[SafeName, PerTarget], ShortForm(_targets_by_name, {"type": ["array", "string"]}), Field(min_length=1)
]


class Model(Sources, PerTarget):
    __doc__ = f"A model. It has one source: {SOURCE_CHOICES}."

    extends: SafeName | None = None
    """Another model, whose keys this one starts from."""
    wrap: Reference | None = None
    """A function from module to module, applied after the weights are loaded."""
    call: Call = Call()
    """A method other than `forward`, and constant arguments."""
    export: Export = Export()
    """The exporter and the opset."""
    inputs: Inputs = {}
    """Each input's type and shape. Braces expand: `past.{0..31}.{key,value}`. An ONNX file has its own."""
    outputs: Outputs = []
    """Picks from a result that is a dict or a dataclass; names the items of a tuple."""
    graph: GraphEdits = GraphEdits()
    """Freeze inputs, cut the graph, allow rewrites, or add your own."""
    detect: Annotated[Detect | None, BeforeValidator(_true_or_false, json_schema_input_type=Detect | bool)] = None
    """Return detections in outputs of fixed size: `{max: 100}`. See [detection](detection.md)."""
    convert: Convert = Convert()
    """What stays in fp32, how to calibrate, and the types of inputs and outputs."""
    preprocess: Preprocess | None = None
    """How pictures, sound or text become inputs. For a hub model, the default is its own processor."""
    calibration: Data | None = None
    """Data to quantise with: globs of pictures, sound, text or arrays, or `file.py:name` yielding dicts of arrays."""
    samples: Data | None = None
    """Inputs for the checks, in the same forms. The default is `calibration`, else seeded random inputs."""
    tolerance: Tolerance = {}
    """The error allowed, by precision and then by output: `{int8: 0.1}`, `{int8: {boxes: 0.02}}`."""
    accuracy: Accuracy = {}
    """Bounds on metrics over all samples, by precision (a glob), output and metric: `{"*": {y: {top1: 0.99}}}`."""
    compare: Reference | None = None
    """Your own error measure: a function of (expected, actual) that returns a number, or numbers by name."""
    targets: ModelTargets = {}
    """Which targets to build for; the default is all. As a mapping, with settings for each."""
    deps: Many[SpecPath] = []
    """Files, folders or globs that the model depends on in a way that can't be discovered."""
    env: Many[str] = []
    """Likewise, names of environment variables."""
    timeout: Duration | None = None
    """The limit for each step: `90s`, `30m`, `2h`. The default is none."""
    python: Interpreter | None = None
    """The interpreter that runs the model's code."""


class Included(Section):
    """A file that `include` names."""

    version: Annotated[Literal[1], BeforeValidator(_format)] = 1
    """The spec's format."""
    include: Many[SpecPath] = []
    """More files of `models` and `targets`, as paths or globs."""
    targets: Annotated[dict[SafeName, Target], BeforeValidator(without_anchors)] = {}
    """Builders and GPUs, by name. If left out, there is one target, `default`, with builder `auto`."""
    models: Annotated[dict[SafeName, Model], BeforeValidator(without_anchors)] = {}
    """The models, by name."""


class Document(Included):
    """An enginebuild spec."""

    output: SpecPath = "build"
    """The folder for engines, ONNX files and the manifest."""
    remote: SpecPath | None = None
    """A shared cache: a folder, or an S3, HTTP or OCI URL."""
    defaults: Model = Model()
    """Any model key, for all models."""
