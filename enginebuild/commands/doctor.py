"""`doctor`: what this machine has, what it can build, and what is known to go wrong on it."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from enginebuild import __version__, spec
from enginebuild.common.builders import CLASSIC, RTX, RTX_CAPABILITIES
from enginebuild.common.gpu import Gpu
from enginebuild.common.installing import CUDA_BINDINGS, OLDEST_DRIVER, driver_suffices
from enginebuild.core.toolchain import Python
from enginebuild.errors import Unavailable, UsageError
from enginebuild.plan.machine import Machine, NoBuilder, install_advice, installed, platform_of
from enginebuild.spec.resolved import Target
from enginebuild.store import cache_folder, upkeep
from enginebuild.store.local import Store

MOUNT_TABLE = Path("/proc/self/mounts")
"""Only Linux has it."""

_PACKAGES = (
    "torch",
    "transformers",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnx-graphsurgeon",
    "numpy",
    "cuda-bindings",
    "s3fs",
    "ray",
)
_OLDEST_SM = 75


class CacheUse(upkeep.CacheInfo):
    """The cache's size, and the bytes that are free on its disk."""

    free: int


class TargetAbility(TypedDict):
    """What this machine can do for one target."""

    build: bool
    verify: bool
    note: str


class Findings(TypedDict):
    """The fields of `doctor --json`."""

    versions: dict[str, str]
    gpus: list[str]
    targets: dict[str, TargetAbility]
    cache: CacheUse
    problems: list[str]


def examine(file: str | None) -> Findings:
    """Examine this machine, for the targets of a spec. With no valid spec, the default target stands in for them."""
    problems = []
    machine = Machine(Path.cwd())
    targets = {"default": Target("default", builder="auto", version=None, gpu=[], python=None)}
    if file or any(os.path.exists(name) for name in spec.NAMES):
        try:
            loaded = spec.load(spec.find(file))
        except UsageError as error:
            problems.append(f"the spec is not valid:\n{error}")
        else:
            machine = Machine(loaded.root)
            targets = loaded.targets

    python = machine.python()
    with contextlib.closing(Store(cache_folder(), warn=problems.append)) as store:
        cache: CacheUse = {**upkeep.info(store), "free": _free_bytes(store.folder)}
    problems += _cache_problems(store.folder)
    problems += installation_problems(python, machine.gpus)
    return {
        "versions": versions(python),
        "gpus": [describe_gpu(card) for card in machine.gpus],
        "targets": {name: _ability(machine, target) for name, target in targets.items()},
        "cache": cache,
        "problems": problems,
    }


def versions(python: Python) -> dict[str, str]:
    """Of the packages that matter, where they are installed."""
    versions = {"enginebuild": __version__, "python": f"{python.version} on {python.platform}"}
    for builder in (CLASSIC, RTX):
        if version := installed(python, builder):
            versions[builder] = version
    for package in _PACKAGES:
        if version := python.version_of(package):
            versions[package] = version
    return versions


def describe_gpu(card: Gpu) -> str:
    return f"{card.identity}, driver {card.driver} (CUDA {card.cuda})"


def _ability(machine: Machine, target: Target) -> TargetAbility:
    builder = machine.builder_or_reason(target)
    if isinstance(builder, Unavailable):
        reason = builder.reason if isinstance(builder, NoBuilder) else str(builder)
        return {"build": False, "verify": False, "note": reason}
    built_by = f"built by {builder.name} {builder.version} for {builder.gpu}"
    if not builder.gpus:
        return {"build": True, "verify": False, "note": f"{built_by}; not verified, as there is no GPU"}
    if builder.foreign:
        return {"build": True, "verify": False, "note": f"{built_by}; tried on the {builder.gpus[0].name}"}
    return {"build": True, "verify": True, "note": f"{built_by}; verified on the {builder.gpus[0].name}"}


def _free_bytes(folder: Path) -> int:
    """On the disk of a folder that may not exist yet."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    return shutil.disk_usage(nearest).free


def _cache_problems(folder: Path) -> Iterator[str]:
    if _file_system(folder) in ("nfs", "nfs4"):
        fix = "set ENGINEBUILD_CACHE_DIR to a local disk, and share results through a folder on NFS with --remote"
        yield f"the cache {folder} is on NFS, where SQLite's locking is unsafe: {fix}"


def _file_system(folder: Path) -> str | None:
    """The type of the file system that a folder is on, or would be made on. None if the system does not say."""
    try:
        table = os.fsdecode(MOUNT_TABLE.read_bytes())
    except OSError:
        return None
    types = {}
    for line in table.rstrip("\n").split("\n"):  # of two mounts on one folder, the later hides the earlier
        _, escaped, kind, *_ = line.split(" ")
        mount_point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)  # a space is \040
        types[Path(mount_point)] = kind
    real = Path(os.path.realpath(folder))
    return next((types[place] for place in (real, *real.parents) if place in types), None)


def installation_problems(python: Python, gpus: list[Gpu]) -> Iterator[str]:
    """Known bad combinations of packages, drivers and cards, each with its fix."""
    if python.version_of("onnxruntime") and python.version_of("onnxruntime-gpu"):
        fix = "pip uninstall -y onnxruntime onnxruntime-gpu, then install just one"
        yield f"onnxruntime and onnxruntime-gpu overwrite each other's files: {fix}"
    if python.version_of("ml-dtypes") == "0.7.0":
        yield "ml-dtypes 0.7.0 takes two seconds to import, in every step: pip install 'ml-dtypes!=0.7.0'"
    if gpus and not python.version_of(CUDA_BINDINGS):
        fix = install_advice(CUDA_BINDINGS, python, gpus)
        yield f"engines can't be run, and so not verified, without {CUDA_BINDINGS}: {fix}"
    one_of_each_model = {card.identity: card for card in gpus}.values()
    for builder in (CLASSIC, RTX):
        cudas = [cuda for cuda in OLDEST_DRIVER if python.version_of(f"{builder}-cu{cuda}-libs")]
        if len(cudas) > 1:
            fix = _reinstall_advice(builder, python, gpus)
            yield f"{builder} is installed for CUDA 12 and for 13, in one folder: {fix}"
        if installed(python, builder):
            for card in one_of_each_model:
                yield from _card_problems(builder, python, cudas, card)


def _reinstall_advice(builder: str, python: Python, gpus: list[Gpu]) -> str:
    """A builder's packages for CUDA 12 and 13 have the same files, and pip removes no dependency by itself."""
    packages = sorted(name for name in python.packages if re.fullmatch(rf"{builder}(-cu\d+.*)?", name))
    return f"{python.pip} uninstall -y {' '.join(packages)}; then {install_advice(builder, python, gpus)}"


def _card_problems(builder: str, python: Python, cudas: list[int], card: Gpu) -> Iterator[str]:
    """`cudas` are the major versions of CUDA that the builder's libraries are installed for."""
    if len(cudas) == 1 and int(card.cuda.partition(".")[0]) < cudas[0]:
        fix = f"install driver {OLDEST_DRIVER[cudas[0]]} or later"
        if driver_suffices(builder, platform_of(python, [card])):
            fix += f", or {_reinstall_advice(builder, python, [card])}"
        yield f"{builder} is for CUDA {cudas[0]}, and driver {card.driver} stops at {card.cuda}: {fix}"
    if card.sm < _OLDEST_SM:
        yield f"{builder} needs sm{_OLDEST_SM} or later, and the {card.name} is sm{card.sm}: build on a newer GPU"
    elif builder == RTX and card.sm not in RTX_CAPABILITIES:
        yield f"NVIDIA does not list the {card.name} (sm{card.sm}) for {RTX}: use `builder: tensorrt` for this GPU"
