"""The text of a first spec. It is formatted here, and not by a YAML library, so that it can have comments."""

import json
import re
from dataclasses import dataclass, field

from enginebuild.common import words
from enginebuild.common.precisions import PRECISIONS
from enginebuild.common.settings import InputSettings

Profiles = dict[str, dict[str, list[int]]]
"""The min, opt and max of each dimension, by profile."""

_HEAD = """\
# Build with `enginebuild make`. `enginebuild schema` describes every key, for completion in editors.
version: 1
output: {output}  # keep it out of git

# With no `targets`, engines are built for this machine. Name others like this:
# targets:
#   ada: {{builder: tensorrt-rtx, gpu: sm89}}
#   h100: {{builder: tensorrt, gpu: H100}}  # built only where that GPU is

models:
"""
_LAYER_NAME = r"(\w+)\.(0|[1-9]\d*)\.(\w+)"
_YAML_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off")


@dataclass
class Draft:
    """A model that `init` is about to write."""

    name: str
    keys: dict[str, object]
    """Its source, and any other keys that need no comment, as the spec has them. An empty one is left out."""
    inputs: dict[str, InputSettings] = field(default_factory=dict)
    profiles: Profiles = field(default_factory=dict)
    precisions: list[str] | None = None
    """None unless the user asked for some."""
    inherits_precisions: bool = False
    """Whether the spec that it is added to has precisions for all of its models."""
    outputs: list[str] = field(default_factory=list)
    """The outputs that the model is known to have."""
    picks_outputs: bool = False
    """Whether `outputs` is a choice, and so is written as a key, rather than as a comment."""
    part: str | None = None
    """Which part of its source it is, such as `decoder`, where there are several."""
    owner: str | None = None
    """Who published it on the hub. That tells it from another model of the same name."""
    notes: list[str] = field(default_factory=list)
    """What the user should know or do. Notes are printed, and are not in the spec."""


def spec_text(drafts: list[Draft], output_folder: str) -> str:
    return _HEAD.format(output=flow(output_folder)) + models_text(drafts)


def models_text(drafts: list[Draft], margin: int = 0, step: int = 2) -> str:
    """The entries of `models`, which stands at the column `margin`. Each level is indented by `step` more."""
    blocks = []
    for draft in drafts:
        lines = [f"{flow(draft.name)}:", *(" " * step + line for line in _model_lines(draft, " " * step))]
        blocks.append("".join(f"{' ' * (margin + step)}{line}\n" for line in lines))
    return "\n".join(blocks)


def _model_lines(draft: Draft, indent: str) -> list[str]:
    lines = [f"{key}: {flow(value)}" for key, value in draft.keys.items() if value]
    if draft.inputs:
        lines.append("inputs:  # a name is a dynamic dimension")
        described = {name: flow(settings) for name, settings in draft.inputs.items()}
        lines += [f"{indent}{flow(name)}: {text}" for name, text in _with_braces(described).items()]
    outputs = list(_with_braces(dict.fromkeys(draft.outputs or ["name"], "")))
    if draft.picks_outputs:
        lines.append(f"outputs: {flow(outputs)}")
    else:
        lines.append(f"# outputs: {flow(outputs)}  # to pick from them, or name them; the default is all")
    if draft.profiles:
        lines.append("profiles:  # [min, opt, max]: set the sizes that you will serve")
        lines += [f"{indent}{name}: {flow(profile)}" for name, profile in draft.profiles.items()]
    if not draft.inherits_precisions:
        lines.append(f"precisions: {flow(draft.precisions or ['fp16'])}  # also {_precision_choices()}")
    lines.append("# samples: data/*.npz  # real inputs, by name, make the accuracy check mean more")
    return lines


def _with_braces(values: dict[str, str]) -> dict[str, str]:
    """Write `past.0.key` to `past.5.value` as `past.{0..5}.{key,value}`, where those have the same value."""
    layers: dict[tuple[str, str, str], list[int]] = {}  # by what comes before and after the number, and by value
    for name, value in values.items():
        if match := re.fullmatch(_LAYER_NAME, name):
            layers.setdefault((match[1], match[3], value), []).append(int(match[2]))
    shortened: dict[str, str] = {}
    for name, value in values.items():
        match = re.fullmatch(_LAYER_NAME, name)
        numbers = layers[match[1], match[3], value] if match else []
        if not match or len(numbers) < 2 or numbers != list(range(numbers[0], numbers[-1] + 1)):
            shortened[name] = value
            continue
        ends = [
            end for (start, end, other), each in layers.items() if (start, other, each) == (match[1], value, numbers)
        ]
        end = ends[0] if len(ends) == 1 else "{" + ",".join(ends) + "}"
        shortened[f"{match[1]}.{{{numbers[0]}..{numbers[-1]}}}.{end}"] = value
    return shortened


def _precision_choices() -> str:
    calibrated = [name for name, precision in PRECISIONS.items() if precision.quantises_activations]
    others = [name for name in PRECISIONS if name not in calibrated]
    return f"{', '.join(others)}; with `calibration`, {words.joined(calibrated, 'and')}"


def flow(value: object) -> str:
    """`value` in YAML's flow style, on one line. Text is quoted unless it is plainly safe without."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(flow(item) for item in value) + "]"
    if isinstance(value, str) and not _needs_quotes(value):
        return value
    return json.dumps(value)


def _needs_quotes(text: str) -> bool:
    return not re.fullmatch(r"[A-Za-z_][\w./*+-]*(:\w+)?", text) or text.lower() in _YAML_KEYWORDS
