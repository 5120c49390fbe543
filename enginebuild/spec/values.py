"""The kinds of value in a spec, each read as people type it.

A function here that takes Any runs before pydantic's own validation. It passes on a value of the wrong type as it is,
so that pydantic reports the type.
"""

import math
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import core_schema

from enginebuild.common import precisions
from enginebuild.common.urls import is_url
from enginebuild.spec.reader import Text, guess_types

T = TypeVar("T")

_DTYPE_SPELLINGS = {
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
    "int64": ("long", "i64"),
    "int32": ("i32",),
    "int16": (),
    "int8": (),
    "uint8": (),
    "bool": ("boolean",),
}
"""The types that a tensor may have, by numpy's names, each with the other names that a spec may use."""

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000}


class Section(BaseModel):
    """A mapping with fixed keys. A field's docstring is its description in the schema and the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_anchors_and_blanks(cls, value: Any) -> Any:
        """A key with no value is as if left out. A misspelt one is kept, so that it is reported."""
        if value is None:
            return {}
        if not isinstance(value, dict):
            return value
        known = {info.alias or name for name, info in cls.model_fields.items()}
        return {key: item for key, item in without_anchors(value).items() if item is not None or key not in known}

    def settings(self) -> dict[str, Any]:
        """The keys that differ from their defaults, as JSON. A new key thus changes no existing step's key."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


@dataclass(frozen=True)
class ShortForm:
    """Marks a mapping or a list that also has a short form, such as a bare path for `{url: path}`."""

    expand: Callable[[Any], Any]
    """Turns the short form into the long one."""
    json_schema: dict[str, Any] | None = field(default=None, hash=False)
    """The JSON schema of a mapping's short form. None marks a list, whose short form is one item."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self._long_form, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        long_form = handler(schema)
        return {"anyOf": [long_form, self.json_schema or long_form["items"]]}

    def _long_form(self, value: Any) -> Any:
        marks_mapping = self.json_schema is not None
        if marks_mapping and isinstance(value, dict | None):
            return value
        return self.expand(value)


def without_anchors(value: Any) -> Any:
    """A mapping without its `x-` keys, which are only places for YAML anchors."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if not key.startswith("x-")}


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def path(value: Any) -> Any:
    """A path with forward slashes, relative to the main spec's folder whichever file names it. A URL stays as it is."""
    if not isinstance(value, str) or is_url(value):
        return value
    if not value.strip() or "\0" in value:
        raise ValueError("write a file's path here")
    text = os.path.expanduser(value.replace("\\", "/")).replace("\\", "/")
    if isinstance(value, Text) and not os.path.isabs(text):
        text = posixpath.join(value.folder, text)
    return posixpath.normpath(text)


def size(value: Any) -> int:
    """Bytes. As in trtexec, 4G, 4GB and 4GiB are all 4 x 2**30."""
    units = {}
    for power, prefix in enumerate(["", "k", "m", "g", "t"]):
        for suffix in ("", "b", "ib"):
            units[prefix + suffix] = 1024**power
    return int(_quantity(value, units, "512MiB or 4GiB"))


def duration(value: Any) -> float:
    """Seconds."""
    return _quantity(value, _SECONDS, "90s, 30m, 2h or 7d")


def latency(value: Any) -> float:
    """Milliseconds. A bare number is refused, since it could be meant as seconds."""
    return _quantity(str(value).replace("\u00b5", "u").replace("\u03bc", "u"), _MILLISECONDS, "2ms, 500us or 1.5s")


def _quantity(value: Any, units: Mapping[str, float], example: str) -> float:
    match = re.fullmatch(r"(?P<number>\d+\.?\d*(?:e\d+)?)\s*(?P<unit>[a-z]*)", str(value).strip().lower())
    if not match or match["unit"] not in units or not math.isfinite(float(match["number"])):
        raise ValueError(f"can't read {value!r}: write it like {example}")
    return float(match["number"]) * units[match["unit"]]


def function_reference(value: Any) -> Any:
    """`package.module:name` as it is, or `file.py:name` with the file treated as any other path."""
    if not isinstance(value, str):
        return value
    where, _, name = value.rpartition(":")
    if not re.fullmatch(r"[^\W\d]\w*(\.\w+)*", name) or not re.fullmatch(r".+\.py|\w+(\.\w+)*", where):
        raise ValueError(f"{value!r} names no function: write file.py:name or package.module:name")
    if not where.endswith(".py"):
        return value
    if isinstance(value, Text):
        where = value.part(where)
    return f"{path(where)}:{name}"


def _safe_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,79}", value):
        raise ValueError(f"{value!r} can't be a name: use up to 80 letters, digits, _ and -")
    if re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", value.lower()):
        raise ValueError(f"{value!r} can't name a folder on Windows: choose another name")
    return value


def _precision(value: Any) -> Any:
    return precisions.named(str(value)) or value


def _dtype(value: Any) -> Any:
    """numpy's name for any usual spelling of a type, such as `FP16`, `half` or `torch.float16`."""
    word = str(value).strip().lower().removeprefix("torch.").removeprefix("np.")
    for name, spellings in _DTYPE_SPELLINGS.items():
        if word == name or word in spellings:
            return name
    return value


# The choices come from tables, and mypy can't read a Literal that is computed.
if TYPE_CHECKING:
    _PrecisionChoice = str
    _TablePrecisionChoice = str
    _DTypeChoice = str
else:
    _PrecisionChoice = Literal[precisions.NAMES]
    _TablePrecisionChoice = Literal[tuple(precisions.PRECISIONS)]
    _DTypeChoice = Literal[tuple(_DTYPE_SPELLINGS)]

_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

PrecisionName = Annotated[_PrecisionChoice, BeforeValidator(_precision)]
TablePrecisionName = Annotated[_TablePrecisionChoice, BeforeValidator(_precision)]
"""Any but `best`."""
DType = Annotated[_DTypeChoice, BeforeValidator(_dtype)]
SafeName = Annotated[str, AfterValidator(_safe_name)]
"""The name of a model or a target, which must be able to name a folder on any system."""
SpecPath = Annotated[str, BeforeValidator(path)]
Reference = Annotated[str, BeforeValidator(function_reference)]
Size = Annotated[int, BeforeValidator(size), _NUMBER_OR_TEXT]
Duration = Annotated[float, BeforeValidator(duration), _NUMBER_OR_TEXT]
Latency = Annotated[float, BeforeValidator(latency), WithJsonSchema({"type": "string"})]
Many = Annotated[list[T], ShortForm(as_list)]
"""A list, or a single value that stands for a list of one."""
AnyJson = Annotated[Any, BeforeValidator(guess_types)]
"""Any JSON value. Nothing says what type it should have, so unquoted numbers, `true` and `false` become such."""
