"""`inspect`: what an engine file is, and whether it loads here.

Three sources tell: the file's header, a manifest near it, and, where there is a GPU, TensorRT itself.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from enginebuild.common import gpu, shapes
from enginebuild.common.compatibility import BuiltFor, Card, Fit
from enginebuild.core import toolchain
from enginebuild.errors import UsageError
from enginebuild.plan import machine
from enginebuild.store import digests
from enginebuild.trt.runtime import header, listed

if TYPE_CHECKING:
    from enginebuild.common.contracts import OutputInfo, TensorInfo
    from enginebuild.outputs.formats import ManifestEntry

_CHILD = """
import sys; sys.path[:] = filter(None, sys.path)
import json
sys.path[:] = json.loads(sys.argv[1])
from enginebuild.trt.runtime import trial
trial.run(json.loads(sys.argv[2]))
"""


class Signature(TypedDict):
    """What an engine takes and gives."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[OutputInfo | TensorInfo]
    profiles: dict[str, dict[str, list[list[int]]]]
    """By profile and input, the min, opt and max shapes. A dimension that is a shape tensor's value is listed too."""


class TrialOrder(TypedDict):
    """What the child process is to load."""

    path: str
    plugins: list[str]
    host_code: bool
    gpu: str
    """For the message."""
    answer: str
    """The file to write the Trial to."""


class Trial(TypedDict):
    """Whether an engine loads here."""

    loads: bool | None
    """None if that can't be told."""
    reason: str
    signature: Signature | None
    """TensorRT's own, if it loaded the engine."""


class Inspection(NamedTuple):
    """All that is known of an engine file."""

    size: int
    sha256: str
    built: BuiltFor
    entry: ManifestEntry | None
    """A manifest's entry for a file with this content."""
    signature: Signature | None
    loads: bool | None
    reason: str
    warnings: list[str]


def inspect(path: Path, plugins: Sequence[str] = (), host_code: bool = False) -> Inspection:
    """Raises NotAnEngine for a file that is not a whole engine."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder: name an engine file")
    found = header.read(path)
    sha256 = digests.of_file(path)
    entries = listed.engines(path.parent)
    at_path = entries.get(path.resolve())
    entry = next((each for each in [at_path, *entries.values()] if each and each["sha256"] == sha256), None)
    built = BuiltFor.of(entry) if entry else BuiltFor(found.builder, found.version, found.capabilities)

    cards = [Card(card.name, card.sm) for card in gpu.visible()]
    trial = _try(path, built, cards[0] if cards else None, plugins, host_code)
    signature = _signature_of(entry) if entry else trial["signature"]

    warnings = []
    if at_path and at_path["sha256"] != sha256:
        warnings.append(f"{path} is not the file that the manifest lists: it is damaged, or was replaced")
    if entry and entry.get("up_to_date") is False:
        warnings.append(f"{path} is out of date: its last build failed, or an input has changed")
    if cards and not built.gpu_problem(cards[0]) and built.fit(cards[0]) == Fit.OTHER_CARD:
        warnings.append(f"{path}: {built.other_card_warning(cards[0])}")
    return Inspection(path.stat().st_size, sha256, built, entry, signature, trial["loads"], trial["reason"], warnings)


def _try(path: Path, built: BuiltFor, card: Card | None, plugins: Sequence[str], host_code: bool) -> Trial:
    """With a GPU, TensorRT has the last word, as a header does not show that an engine is version-compatible."""
    python = toolchain.own()
    installed = machine.installed(python, built.builder)
    problem = built.platform_problem(python.platform) or built.builder_problem(installed)
    if card is None:
        if problem:
            return {"loads": False, "reason": f"{problem}; and no GPU is visible", "signature": None}
        reason = f"{built.builder} {installed} is installed, but no GPU is visible"
        return {"loads": None, "reason": reason, "signature": None}
    trial = _load_in_child(path, card, plugins, host_code)
    if trial["loads"] is None and (problem := built.gpu_problem(card) or problem):
        return {"loads": False, "reason": problem, "signature": None}
    return trial


def _load_in_child(path: Path, card: Card, plugins: Sequence[str], host_code: bool) -> Trial:
    with tempfile.TemporaryDirectory(prefix="enginebuild-") as folder:
        answer = Path(folder, "answer.json")
        order = TrialOrder(
            path=str(path), plugins=list(plugins), host_code=host_code, gpu=str(card), answer=str(answer)
        )
        command = [sys.executable, "-c", _CHILD, json.dumps(sys.path), json.dumps(order)]
        done = subprocess.run(command, capture_output=True)
        if answer.exists():
            trial: Trial = json.loads(answer.read_bytes())
            return trial
    if done.returncode == 1:  # Python's own status after an exception, as for a missing numpy
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"loads": None, "reason": f"it could not be tried: {last_line}", "signature": None}
    return {"loads": False, "reason": f"loading it crashed the process (status {done.returncode})", "signature": None}


def _signature_of(entry: ManifestEntry) -> Signature:
    """The manifest's is preferred to TensorRT's, which has no names for dimensions and profiles."""
    profiles = {}
    for name, profile in entry.get("profiles", {}).items():
        profiles[name] = {tensor["name"]: shapes.bounds(tensor["shape"], profile) for tensor in entry["inputs"]}
        in_shapes = shapes.names(dim for tensor in entry["inputs"] for dim in tensor["shape"])
        profiles[name] |= {dim: shapes.bounds([dim], profile) for dim in profile if dim not in in_shapes}
    return {"inputs": entry["inputs"], "outputs": entry["outputs"], "profiles": profiles}
