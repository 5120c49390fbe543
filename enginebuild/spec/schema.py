"""The spec file, format 1, key by key. What keys mean together is in matrix.py."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from enginebuild.spec.dimensions import Inputs, Outputs, Profiles
from enginebuild.spec.reader import resolved
from enginebuild.spec.resolved import PRECISIONS
from enginebuild.spec.settings import Convert, GraphEdits, Options
from enginebuild.spec.sources import Call, Export, File, Hub, Torch
from enginebuild.spec.values import Duration, Free, Many, Name, Path, Precision, Reference, Section, Short, listed, path


def _format(value: Any) -> int:
    if resolved(value) not in (1, "1"):
        raise ValueError(f"this release reads format 1, not {value}: write `version: 1`, or upgrade enginebuild")
    return 1


def _gpu(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if match := re.fullmatch(r"(?:sm[_ -]?|compute_)(\d\d?)\.?(\d)a?|(\d\d?)\.(\d)|([5-9]|1\d)(\d)", word):
        return "sm" + "".join(filter(None, match.groups()))
    if re.match(r"sm[_\d]|sm$", word) or not word:
        raise ValueError(f"{value!r} is no compute capability: write it like sm89")
    return "local" if word == "local" else value.strip()


def _builder(value: Any) -> Any:
    word = str(value).strip().lower().replace("_", "-")
    return {"rtx": "tensorrt-rtx", "trt": "tensorrt"}.get(word, word)


def _interpreter(value: Any) -> Any:
    """A bare name is looked up on PATH."""
    if isinstance(value, str) and re.search(r"[/\\]", value):
        return where if "/" in (where := path(value)) else f"./{where}"
    return value


def _data(value: Any) -> Any:
    is_function = isinstance(value, str) and re.fullmatch(r"(.+\.py|\w\w+(\.\w+)*):[\w.]+", value)
    return {"generator": value} if is_function else {"files": value}


class _Data(Section):
    files: Many[Path] = []
    generator: Reference | None = None


def _without_anchors(value: Any) -> Any:
    return {k: v for k, v in value.items() if not k.startswith("x-")} if isinstance(value, dict) else value


Data = Annotated[_Data, BeforeValidator(_data, json_schema_input_type=str | list[str])]
Interpreter = Annotated[str, BeforeValidator(_interpreter)]
Limit = Annotated[float, Field(ge=0)]
Limits = Annotated[dict[str, Limit], Short(lambda value: {"*": value}, {"type": "number"})]


class _Triton(Section):
    """A model's place in the Triton model repository."""

    name: Name | None = None
    """Its name there. The default is the model's."""
    version: Annotated[int, Field(ge=0)] = 1
    """Its version folder."""
    precision: Precision | None = None
    """Which engine to serve. Needed where there are several."""
    config: dict[str, Free] = {}
    """More fields for config.pbtxt, which replace those that are generated."""


def _switch(value: Any) -> Any:
    on = resolved(value)
    return {} if on is True else None if on is False else value


Triton = Annotated[_Triton | None, BeforeValidator(_switch, json_schema_input_type=_Triton | bool)]


class PerTarget(Section):
    """What can differ from one target to the next."""

    precisions: Annotated[Many[Precision], Field(min_length=1)] = ["fp32"]
    """One engine is built for each. fp32 is the graph as it is."""
    profiles: Profiles = {}
    """Named sets of `dimension: [min, opt, max]`; one number fixes it. All go into one engine, in order."""
    options: Options = Options()
    """Builder options. They merge option by option."""
    triton: Triton = None
    """Write a Triton model repository: `true`, or settings."""


class Target(PerTarget):
    """A builder and the GPUs that it builds for."""

    builder: Annotated[Literal["tensorrt", "tensorrt-rtx", "auto"], BeforeValidator(_builder)]
    """`auto` is `tensorrt` where that is installed and there is a GPU, else `tensorrt-rtx`."""
    version: Annotated[str, Field(pattern=r"^\d+(\.\w+)*$"), WithJsonSchema({"type": ["string", "number"]})] | None = (
        None
    )
    """The builder's version must start with this: `"11.4"`."""
    gpu: Many[Annotated[str, BeforeValidator(_gpu), WithJsonSchema({"type": ["string", "number"]})]] = []
    """`sm89`, a list of those (RTX), words of a GPU's name, or `local`. Default: portable (RTX), or local."""
    python: Interpreter | None = None
    """The interpreter that builds and runs this target's engines."""
    timeout: Duration | None = None
    """The limit for each of this target's steps, unless the model has its own."""

    @model_validator(mode="after")
    def _gpus_fit_builder(self) -> "Target":
        if len(self.gpu) > 1 and (self.builder != "tensorrt-rtx" or not all(g[:2] == "sm" for g in self.gpu)):
            raise ValueError("only tensorrt-rtx takes a list of GPUs, each like sm89; or write a target for each")
        return self


def _named(value: Any) -> Any:
    names = listed(value)
    return dict.fromkeys(names) if all(isinstance(name, str) for name in names) else value


def _for_all_precisions(value: Any) -> Any:
    return dict.fromkeys(PRECISIONS, value)


class Model(PerTarget):
    """A model. It has one source: `torch`, `huggingface` or `onnx`."""

    extends: Name | None = None
    """Another model, whose keys this one starts from."""
    torch: Torch | None = None
    """A PyTorch module and its checkpoint, or an exported program."""
    huggingface: Hub | None = None
    """A model from the Hugging Face hub."""
    onnx: File | None = None
    """An ONNX file, as a path or a URL. Its side files are found beside it."""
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
    convert: Convert = Convert()
    """What stays in fp32, how to calibrate, and the types of inputs and outputs."""
    calibration: Data | None = None
    """Inputs for int8 and fp8: globs of .npz or .npy files, or `file.py:name` yielding dicts of arrays."""
    samples: Data | None = None
    """Inputs for the checks, in the same forms. The default is `calibration`, else seeded random inputs."""
    tolerance: Annotated[dict[Precision, Limits], Short(_for_all_precisions, {"type": "number"})] = {}
    """The error allowed, by precision and then by output: `{int8: 0.1}`, `{int8: {boxes: 0.02}}`."""
    compare: Reference | None = None
    """Your own error measure: a function of (expected, actual) that returns a number, or numbers by name."""
    targets: Annotated[dict[Name, PerTarget], Short(_named, {"type": ["array", "string"]}), Field(min_length=1)] = {}
    """Which targets to build for; the default is all. As a mapping, with settings for each."""
    deps: Many[Path] = []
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
    include: Many[Path] = []
    """More files of `models` and `targets`, as paths or globs."""
    targets: Annotated[dict[Name, Target], BeforeValidator(_without_anchors)] = {}
    """Builders and GPUs, by name. If left out, there is one target, `default`, with builder `auto`."""
    models: Annotated[dict[Name, Model], BeforeValidator(_without_anchors)] = {}
    """The models, by name."""


class Document(Included):
    """An enginebuild spec."""

    output: Path = "build"
    """The folder for engines, ONNX files and the manifest."""
    remote: Path | None = None
    """A shared cache: a folder, or an S3 or HTTP URL."""
    defaults: Model = Model()
    """Any model key, for all models."""
