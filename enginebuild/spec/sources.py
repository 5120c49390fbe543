"""The keys that say where a model comes from, and how it is called and exported.

To add a source, write its section here and give it a field in `Sources`. The plan needs a module for it in
plan/sources/, and a PyTorch model needs one in pytorch/sources/.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from enginebuild.common import words
from enginebuild.common.urls import is_url
from enginebuild.spec.reader import Text
from enginebuild.spec.values import AnyJson, Reference, Section, ShortForm, SpecPath, path


def _sha256(value: str) -> str:
    digest = value.lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("a SHA-256 digest has 64 hexadecimal digits")
    return digest


class _File(Section):
    """A file to fetch."""

    url: SpecPath
    """`s3://`, `https://`, or any other scheme that fsspec knows."""
    sha256: Annotated[str, AfterValidator(_sha256)] | None = None
    """What its content must be. If left out, the first fetch pins it."""

    @model_validator(mode="after")
    def _digest_needs_url(self) -> "_File":
        if self.sha256 and not is_url(self.url):
            raise ValueError("`sha256` is for a URL; for a local file, write just its path")
        return self


File = Annotated[_File, ShortForm(lambda value: {"url": value}, {"type": "string"})]


class Torch(Section):
    """A PyTorch model."""

    factory: Reference | None = None
    """`file.py:name` or `package.module:name`: a class or function that returns an nn.Module."""
    args: dict[str, AnyJson] = {}
    """Keyword arguments for the factory."""
    weights: File | None = None
    """A checkpoint, as a path or a URL: torch.save's format or safetensors."""
    key: str | None = None
    """Which state dict to take, where the checkpoint has several: `ema`."""
    allow_pickle: bool = False
    """Load a checkpoint that holds pickled objects, such as a whole module. That runs code from the file."""
    program: File | None = None
    """A `.pt2` file from torch.export.save, in place of a factory."""

    @model_validator(mode="after")
    def _program_or_factory(self) -> "Torch":
        if self.program and (self.factory or self.weights or self.args or self.key):
            raise ValueError("a `program` holds its code and weights: remove the other keys")
        may_be_pickled_module = self.weights is not None and self.allow_pickle
        if not (self.program or self.factory or may_be_pickled_module):
            raise ValueError("add `factory: file.py:name` to make the module, or `program: model.pt2`")
        if self.key and not self.weights:
            raise ValueError("`key` picks from a checkpoint: add `weights`")
        return self


def _repo(value: Any) -> Any:
    """Read `repo` both ways. The plan takes the folder if there is one, and else the name."""
    is_name = isinstance(value, str) and re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", value)
    return {"name": str(value) if is_name else None, "folder": path(value)}


class _Repo(Section):
    """The two things that `repo` may mean."""

    name: str | None = None
    """The name on the hub. None if the text can't be one."""
    folder: str
    """The folder, from the main spec's."""


Repo = Annotated[_Repo, BeforeValidator(_repo, json_schema_input_type=str)]


class _Hub(Section):
    """A model from the Hugging Face hub, or a folder written by save_pretrained."""

    repo: Repo
    """`org/name`, or a folder."""
    revision: str = "main"
    """A branch, tag or commit. It is resolved once; `enginebuild lock --update` moves it."""
    subfolder: str | None = None
    """Where in the repository the model is."""
    class_: str = Field("AutoModel", alias="class", pattern=r"^\w+(\.\w+)*$")
    """What loads it: a class from transformers, or a dotted one such as `diffusers.AutoencoderKL`."""
    args: dict[str, AnyJson] = {}
    """More arguments for from_pretrained."""
    task: Literal["embedding", "encoder", "decoder"] | None = None
    """`embedding` pools as sentence-transformers does; `encoder` and `decoder` are the parts that generate text."""
    adapter: Repo | None = None
    """A PEFT adapter to merge into the model: `org/name`, or a folder."""


Hub = Annotated[_Hub, ShortForm(lambda value: {"repo": value}, {"type": "string"})]


def _timm_name(value: Any) -> Any:
    """As `repo`. timm's own prefixes, `hf-hub:` and `local-dir:`, may be left on."""
    if isinstance(value, str) and (prefix := re.match(r"hf[-_]hub:|local-dir:", value)):
        rest = value[prefix.end() :]
        value = value.part(rest) if isinstance(value, Text) else rest
    return _repo(value)


class _Timm(Section):
    """A model of timm."""

    name: Annotated[_Repo, BeforeValidator(_timm_name, json_schema_input_type=str)]
    """A name in timm's list, such as `resnet18.a1_in1k`; or `org/name` on the hub, or a folder that timm saved."""
    args: dict[str, AnyJson] = {}
    """More arguments for create_model, such as `num_classes`."""
    weights: File | None = None
    """A checkpoint, as a path or a URL, in place of the published weights."""


Timm = Annotated[_Timm, ShortForm(lambda value: {"name": value}, {"type": "string"})]


class Sources(Section):
    """One key for each kind of source. A model sets exactly one of them."""

    torch: Torch | None = None
    """A PyTorch module and its checkpoint, or an exported program."""
    huggingface: Hub | None = None
    """A model from the Hugging Face hub."""
    timm: Timm | None = None
    """A vision model of timm. Its name alone will do."""
    onnx: File | None = None
    """An ONNX file, as a path or a URL. Its side files are found beside it."""


SOURCE_KEYS = tuple(Sources.model_fields)
SOURCE_CHOICES = words.joined([f"`{key}`" for key in SOURCE_KEYS], "or")
"""The keys as a message lists them."""
HAVE_PROCESSORS = ("huggingface", "timm")
"""The sources that need no `preprocess`."""


class Call(Section):
    """How the model is called."""

    method: str | None = None
    """A method or submodule to call in place of `forward`; dots reach further in."""
    kwargs: dict[str, AnyJson] = {}
    """Constant arguments."""


class Export(Section):
    """How a PyTorch model becomes ONNX."""

    exporter: Literal["dynamo", "torchscript"] | None = None
    """Use only this one of torch.onnx's two exporters. By default dynamo is tried, and then TorchScript."""
    opset: Annotated[int, Field(ge=7, le=30)] | None = None
    """The ONNX opset. The default is 18."""
