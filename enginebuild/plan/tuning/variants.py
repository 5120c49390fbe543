"""The ways in which one model can be built for one target, and which of them are worth trying."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import precisions, shapes
from enginebuild.common.precisions import BEST, PRECISIONS
from enginebuild.common.tuples import NamedTuple

if TYPE_CHECKING:
    from enginebuild.common.settings import Placement, TuneSettings
    from enginebuild.common.shapes import Profile
    from enginebuild.outputs.formats import Chosen
    from enginebuild.plan.machine import Builder

_LIKELIEST_FIRST = ("fp16", "int8", "fp8", "nvfp4", "int4")
FALLBACKS = ("bf16", "fp32")
"""They are hardly ever faster than fp16, so by default they are tried only if that is not accurate enough."""
_OLDEST_PORTABLE_SM = 80
HIGHEST_LEVEL = 5


class Variant(NamedTuple):
    """One way to build a model. With only a precision, it is what that precision gives outside `best`."""

    precision: str
    exact_profiles: bool = False
    """Whether there is a further profile for each opt, which takes only that size."""
    attention_operator: bool = False
    placement: Placement | None = None
    level: int | None = None
    """These two replace the spec's `convert.placement` and `options.level`."""

    @classmethod
    def of(cls, chosen: Chosen) -> Variant:
        return cls(
            chosen["precision"],
            chosen["exact_profiles"],
            chosen["attention_operator"],
            chosen["placement"],
            chosen["level"],
        )

    def chosen_on(self, gpu: str) -> Chosen:
        return {
            "name": self.name,
            "precision": self.precision,
            "exact_profiles": self.exact_profiles,
            "attention_operator": self.attention_operator,
            "placement": self.placement,
            "level": self.level,
            "gpu": gpu,
        }

    @property
    def name(self) -> str:
        """Such as `fp16.exact.attention`."""
        parts = [self.precision]
        if self.exact_profiles:
            parts.append("exact")
        if self.attention_operator:
            parts.append("attention")
        if self.placement:
            parts.append(f"qdq-{self.placement}")
        if self.level is not None:
            parts.append(f"level{self.level}")
        return ".".join(parts)

    @property
    def label(self) -> str:
        """In place of a precision, in the names of its engine's steps."""
        return f"{BEST}.{self.name}"

    @property
    def graph_label(self) -> str:
        """Likewise for its graph, which variants that differ only in their engines share."""
        return self._replace(exact_profiles=False, level=None).label

    @property
    def daring(self) -> tuple[float, int]:
        """Of two variants, the one with less of this is the plainer: it loses less, or else it changes less."""
        return PRECISIONS[self.precision].tolerance, self.name.count(".")


def usable_precisions(tune: TuneSettings, builder: Builder, can_calibrate: bool) -> list[str]:
    """The precisions that may be tried, the likeliest winner first.

    Unless the spec lists them, they are those that every GPU of the target has, and not just the one that is here.
    """
    here = builder.gpus[0].sm
    if listed := tune.get("precisions"):
        return [name for name in dict.fromkeys(listed) if not precisions.unsupported(name, here)]
    oldest = here if builder.capabilities == "local" else min(builder.capabilities, default=_OLDEST_PORTABLE_SM)
    return [
        name
        for name in (*_LIKELIEST_FIRST, *FALLBACKS)
        if not precisions.unsupported(name, oldest) and (can_calibrate or not PRECISIONS[name].quantises_activations)
    ]


def exact_profiles(profiles: dict[str, Profile]) -> dict[str, Profile]:
    """For each profile, under its name, one that takes only its opt."""
    return {
        name: {dim: [size, size, size] for dim, size in shapes.corners(profile)[1].items()}
        for name, profile in profiles.items()
    }


def with_exact_profiles(profiles: dict[str, Profile]) -> dict[str, Profile]:
    """`profiles`, and after them each exact profile that is not among them already."""
    found = dict(profiles)
    for name, exact in exact_profiles(profiles).items():
        if exact not in found.values():
            exact_name = f"{name}-exact"
            while exact_name in found:
                exact_name += "_"
            found[exact_name] = exact
    return found
