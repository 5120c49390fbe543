"""Carry a trtexec command line over into the keys of a spec. Each word that is not carried over gets a note."""

import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from enginebuild.commands.init.template import Profiles
from enginebuild.common.precisions import PRECISIONS, UNCONVERTED
from enginebuild.common.shapes import Dim
from enginebuild.errors import UsageError
from enginebuild.spec import values

Shapes = dict[str, list[int]]
"""The value of a flag such as --minShapes, by input."""
NamedShapes = dict[str, list[Dim]]
"""Shapes in which each dynamic dimension has a name, by input."""
FindFile = Callable[[str], str | None]
"""Gives a path as the spec should have it, or None if there is no such file."""

_CORNERS = ("minShapes", "optShapes", "maxShapes")
_SWITCHES = {
    "noTF32": ("tf32", False),
    "refit": ("refit", True),
    "versionCompatible": ("version_compatible", True),
    "vc": ("version_compatible", True),
    "allowWeightStreaming": ("weight_streaming", True),
    "errorOnTimingCacheMiss": ("fail_on_timing_miss", True),
}
"""For each flag without a value, the option that it sets and to what."""
_COMPATIBILITY = {"ampere+": "ampere_plus", "samecomputecapability": "same_compute_capability"}
_WHY_DROPPED = {
    "saveEngine": "engines go to build/MODEL/, named by precision and target",
    "stronglyTyped": "every network is strongly typed",
    "explicitBatch": "the batch is always explicit",
    "verbose": "the whole log is always kept: `enginebuild log`",
    "calib": "TensorRT's calibrators are gone: int8 is calibrated from `calibration` data",
    "inputIOFormats": "see `convert.io` for the types of inputs",
    "outputIOFormats": "see `convert.io` for the types of outputs",
    "layerPrecisions": "see `convert.keep_fp32`",
}
_LINE_CONTINUATION = r"[\\^`][ \t]*\r?\n"
"""As sh, cmd and PowerShell write it."""
_SHELL_OPERATORS = ("|", ">", "2>&1", "&&", ";", ">>", "2>", "&>", "||", "|&", "&")
_TAKE_NO_VALUE = {*_SWITCHES, *PRECISIONS, "best"}
_PASTED = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
        **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033", '"'),
        **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u00ad\u200b\u2060\ufeff"),
        "\u00d7": "x",
        "\uff0c": ",",
        "\uff1a": ":",
    }
)
"""What editors and web pages make of quotes, spaces and other signs, and the unseen characters that they add."""
_FLAG = r"(?s)[-\u2010-\u2015\u2212\uff0d]+(?P<flag>[A-Za-z][^=]*)(=(?P<value>.*))?"
"""An editor may have turned the two hyphens into any kind of dash."""


@dataclass
class Command:
    """What a trtexec command line asks for."""

    onnx: str = ""
    precisions: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """The spec's `options`, as a person would write them: `workspace` is `512MiB`."""
    profiles: list[dict[str, Shapes]] = field(default_factory=lambda: [{}])
    """Each has shapes under some of minShapes, optShapes and maxShapes. The last may be empty."""
    dropped: list[str] = field(default_factory=list)
    """Each flag or other word that is not carried over, with the reason in brackets."""


def parse(line: str, find_file: FindFile) -> Command:
    command = Command()
    for flag, value in _flags(line, command.dropped):
        try:
            why_dropped = _carry_over(command, flag, value, find_file)
        except (ValueError, KeyError):
            raise UsageError(f"can't read --{flag}={value} in the trtexec command") from None
        if why_dropped:
            typed = f"--{flag}={value}" if value else f"--{flag}"
            command.dropped.append(f"{typed} ({why_dropped})")
    if not command.onnx:
        raise UsageError("the trtexec command has no --onnx=FILE; pass the whole of it, in quotes")
    return command


def _flags(line: str, dropped: list[str]) -> list[tuple[str, str]]:
    """Each flag without its dashes, and its value: what follows `=` or a space. Other words go to `dropped`."""
    words = _words(line.translate(_PASTED))
    programs = (
        index
        for index, word in enumerate(words)
        if re.fullmatch(r"(?!-)(.*[/\\])?(trtexec|tensorrt_rtx)(\.exe)?", word)
    )
    start = next(programs, -1)
    if before := [word for word in words[: max(start, 0)] if word != "$"]:
        dropped.append(f"{' '.join(before)} (it comes before trtexec)")
    flags: list[tuple[str, str]] = []
    for index in range(start + 1, len(words)):
        word = words[index]
        flag, value = flags[-1] if flags else ("", "")
        if word in _SHELL_OPERATORS:
            dropped.append(f"{' '.join(words[index:])} (it is for the shell)")
            break
        if match := re.fullmatch(_FLAG, word):
            flags.append((match["flag"], match["value"] or ""))
        elif flag and flag not in _TAKE_NO_VALUE and not value:
            flags[-1] = (flag, word.removeprefix("="))
        elif value.endswith((",", ":")) or (value and word.startswith(",")):
            flags[-1] = (flag, value + word)
        elif word != "\\":  # a line's continuation, after the lines were joined
            dropped.append(f"{word} (it is no flag, and no flag's value)")
    return flags


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(re.sub(_LINE_CONTINUATION, " ", line), posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""  # keep the backslashes of Windows paths
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"can't read the trtexec command: {str(error).lower()}") from None


def _carry_over(command: Command, flag: str, value: str, find_file: FindFile) -> str | None:
    """Put one flag into `command`. Returns None, or the reason why the flag can't be carried over."""
    options = command.options
    if flag in _TAKE_NO_VALUE and value:
        return "this flag takes no value"
    if flag == "onnx":
        if command.onnx:
            return "the command has another --onnx before it"
        command.onnx = find_file(value) or values.path(value)
    elif flag in _CORNERS or flag == "shapes":
        corner = "optShapes" if flag == "shapes" else flag
        command.profiles[-1].setdefault(corner, {}).update(_parse_shapes(value))
    elif flag == "profile":
        if command.profiles[-1]:
            command.profiles.append({})
    elif flag in PRECISIONS and flag != UNCONVERTED:
        command.precisions.append(flag)
    elif flag == "best":
        command.precisions += ["fp16", "int8"]
    elif flag == "workspace":
        _set_workspace(command, value)
    elif flag == "memPoolSize":
        pools = dict(pool.strip().split(":") for pool in value.split(","))
        _set_workspace(command, pools.pop("workspace", ""))
        if pools:
            return f"of the pools, {', '.join(pools)} can't be set"
    elif flag in ("plugins", "staticPlugins", "dynamicPlugins"):
        options.setdefault("plugins", []).append(find_file(value) or values.path(value))
    elif flag == "timingCacheFile":
        path = find_file(value)
        if not path:
            return "there is no such file to pin as `timing_cache`, and one is kept for each GPU anyway"
        options["timing_cache"] = path
    elif flag == "builderOptimizationLevel":
        options["level"] = int(value)
    elif flag == "sparsity" and value != "force":
        options["sparsity"] = {"enable": True, "disable": False}[value]
    elif flag == "hardwareCompatibilityLevel" and value != "none":
        options["hardware_compatibility"] = _COMPATIBILITY[value.lower()]
    elif flag in _SWITCHES:
        option, setting = _SWITCHES[flag]
        options[option] = setting
    else:
        return _WHY_DROPPED.get(flag, "no key stands for it")
    return None


def _set_workspace(command: Command, size: str) -> None:
    if not size:
        return
    if not size[-1].isalpha():
        size += "M"  # trtexec's default unit
    command.options["workspace"] = f"{values.size(size) >> 20}MiB"


def _parse_shapes(value: str) -> Shapes:
    """Read `x:1x8,'y':scalar`."""
    shapes = {}
    for item in value.rstrip(", ").split(","):
        name, _, dims = item.rpartition(":")
        sizes = [] if dims.strip() == "scalar" else dims.lower().split("x")
        shapes[name.strip("'\\ ")] = [int(size) for size in sizes]
    return shapes


def shapes_and_profiles(command: Command, graph_shapes: NamedShapes) -> tuple[NamedShapes, Profiles]:
    """The spec's shape for each input that the command sizes, and the spec's profiles.

    An axis whose size varies gets a name. Inputs share that name where the same axis has the same sizes throughout.
    """
    profiles = [_three_corners(profile) for profile in command.profiles if profile]
    if not profiles:
        return {}, {}
    names: dict[tuple[int, tuple[int, ...]], str] = {}  # by axis, and by the sizes of that axis
    named_shapes: NamedShapes = {}
    for tensor in dict.fromkeys(name for corners in profiles for corner in corners for name in corner):
        for axis, sizes in enumerate(_sizes_by_axis(tensor, profiles)):
            dim: Dim
            if len(set(sizes)) == 1:
                dim = sizes[0]
            else:
                if (axis, sizes) not in names:
                    names[axis, sizes] = _new_name(tensor, axis, graph_shapes.get(tensor, []), names.values())
                dim = names[axis, sizes]
            named_shapes.setdefault(tensor, []).append(dim)

    ranges: Profiles = {}
    if names:
        for index in range(len(profiles)):
            label = "default" if len(profiles) == 1 else f"profile{index}"
            ranges[label] = {name: list(sizes[3 * index : 3 * index + 3]) for (_, sizes), name in names.items()}
    return named_shapes, ranges


def _three_corners(profile: dict[str, Shapes]) -> list[Shapes]:
    """The min, opt and max shapes. As in trtexec, opt stands for a corner that is left out; failing that, max does."""
    fallback = {**profile.get("maxShapes", {}), **profile.get("optShapes", {})}
    return [{**fallback, **profile.get(corner, {})} for corner in _CORNERS]


def _sizes_by_axis(tensor: str, profiles: list[list[Shapes]]) -> list[tuple[int, ...]]:
    """For each axis of an input: its min, opt and max in the first profile, then in the second, and so on."""
    try:
        every_shape = [corner[tensor] for corners in profiles for corner in corners]
        return list(zip(*every_shape, strict=True))
    except (KeyError, ValueError):
        raise UsageError(
            f"the trtexec command must give {tensor} an opt or a max in each profile, of one rank"
        ) from None


def _new_name(tensor: str, axis: int, graph_shape: list[Dim], taken: Collection[str]) -> str:
    """A name for a dynamic axis: the graph's own, `batch` for a first axis, or one made from the input's name."""
    choices = []
    if axis < len(graph_shape) and str(graph_shape[axis]).isidentifier():
        choices.append(str(graph_shape[axis]))
    if axis == 0:
        choices.append("batch")
    choices.append(re.sub(r"\W|^(?=\d)", "_", f"{tensor}_{axis}"))
    return next((name for name in choices if name not in taken), f"size{len(taken)}")
