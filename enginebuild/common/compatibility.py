"""Whether an engine suits a GPU and an installed builder, as far as can be told without loading it.

`pull --for-gpu`, `inspect` and `load_engine` on a folder all ask here. The rules are those of NVIDIA's manuals.
"""

from __future__ import annotations

import enum
import re
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.common import gpu, precisions
from enginebuild.common.builders import CLASSIC, RTX, RTX_CAPABILITIES

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ArtifactEntry

_AMPERE = 80
_RTX_REFUSES_UNLISTED = (1, 7)
"""From this version on, RTX does not run on a GPU that it does not list. Earlier ones run on Hopper anyway."""


class Fit(enum.IntEnum):
    """How an engine suits a GPU, from the most specific way to the least."""

    CARD = 0
    """It was built on this model of GPU."""
    CAPABILITY = 1
    """It was built for this compute capability alone."""
    SEVERAL = 2
    """It was built for a list of compute capabilities that has this one."""
    PORTABLE = 3
    """It was built for every GPU from Ampere on."""
    OTHER_CARD = 4
    """Classic TensorRT tuned it on another model with this compute capability. NVIDIA advises against running it."""
    UNKNOWN = 5
    """Nothing says what it was built for."""


class Card(NamedTuple):
    """A GPU that is to run an engine."""

    name: str | None
    """As the driver has it. None for any GPU with the compute capability."""
    sm: int

    def __str__(self) -> str:
        return f"the {self.name} (sm{self.sm})" if self.name else f"sm{self.sm}"


class BuiltFor(NamedTuple):
    """What an engine needs in order to load. The defaults are for what an engine's own header does not say."""

    builder: str
    version: str | None
    capabilities: tuple[int, ...] | None
    """A portable engine has none. None if they are not known."""
    card_name: str | None = None
    """Of the GPU that built it, if it took one."""
    platform: str | None = None
    precision: str | None = None
    """For `best`, the one that was chosen."""
    hardware_compatibility: str | None = None
    version_compatible: bool = False

    @classmethod
    def of(cls, entry: ArtifactEntry) -> BuiltFor:
        """From an engine's entry in a manifest or a lock file, whose `gpu` is as plan/machine.py writes it."""
        described = entry.get("gpu", "")
        capabilities = tuple(map(int, re.findall(r"(?:^|, )sm(\d+)\b", described)))
        is_identity = bool(capabilities) and not described.startswith("sm")
        options = entry.get("options", {})
        return cls(
            entry["builder"],
            entry["builder_version"],
            capabilities if capabilities or described == "portable" else None,
            card_name=gpu.name_in(described) if is_identity else None,
            platform=entry.get("platform"),
            precision=entry["chosen"]["precision"] if "chosen" in entry else entry["precision"],
            hardware_compatibility=options.get("hardware_compatibility"),
            version_compatible=options.get("version_compatible", False),
        )

    @property
    def built_by(self) -> str:
        return f"{self.builder} {self.version or 'older than 8.6'}"

    @property
    def gpus(self) -> str:
        """What it is for, in words."""
        if self.capabilities is None:
            return "an unknown GPU"
        if self._is_portable:
            return f"GPUs from sm{_AMPERE} on"
        if self.card_name and not self.hardware_compatibility:
            return str(Card(self.card_name, self.capabilities[0]))
        return ", ".join(f"sm{sm}" for sm in self.capabilities)

    def gpu_problem(self, card: Card) -> str | None:
        """Why it will not run on a GPU."""
        if self.capabilities is None:
            return None
        if card.sm in self.capabilities:
            return None
        if not self._is_portable or card.sm < _AMPERE:
            return f"it is for {self.gpus}, and not for {card}"
        is_unlisted = card.sm < max(RTX_CAPABILITIES) and card.sm not in RTX_CAPABILITIES
        if self.builder == RTX and is_unlisted and _release(self.version) >= _RTX_REFUSES_UNLISTED:
            return f"{self.built_by} does not support {card}"
        if self.precision and self.precision in precisions.PRECISIONS:
            return precisions.unsupported(self.precision, card.sm)
        return None

    def fit(self, card: Card) -> Fit:
        """For a GPU with which it has no problem."""
        if self.capabilities is None:
            return Fit.UNKNOWN
        if self._is_portable:
            return Fit.PORTABLE
        if len(self.capabilities) > 1:
            return Fit.SEVERAL
        if self.hardware_compatibility or not self.card_name or not card.name:
            return Fit.CAPABILITY
        if self.card_name == card.name:
            return Fit.CARD
        return Fit.OTHER_CARD if self.builder == CLASSIC else Fit.CAPABILITY

    def builder_problem(self, installed: str | None) -> str | None:
        """Why it will not load under the installed version of its builder, which is None if there is none."""
        if installed is None:
            return f"it needs {self.built_by}, which is not installed"
        here = _release(installed)
        needed = _release(self.version)
        if here == needed or (self.version_compatible and here > needed):
            return None
        return f"it needs {self.built_by}, and {installed} is installed"

    def platform_problem(self, platform: str) -> str | None:
        """Why it will not load on a system such as `linux-x86_64`. RTX's engines are not bound to one."""
        if self.builder == CLASSIC and self.platform not in (None, platform):
            return f"it is for {self.platform}, and this is {platform}"
        return None

    def other_card_warning(self, card: Card) -> str:
        """For Fit.OTHER_CARD."""
        return f"it was built on {self.gpus}, and may be slow or fail on {card}: add a target for that GPU"

    @property
    def _is_portable(self) -> bool:
        return self.capabilities == () or self.hardware_compatibility == "ampere_plus"


def _release(version: str | None) -> tuple[int, ...]:
    """The major, minor and patch numbers, without the build number."""
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))
