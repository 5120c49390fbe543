"""Which builder, interpreter and GPU serve a target, on this machine or on a cluster's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from enginebuild.common import gpu
from enginebuild.common.builders import CLASSIC, RTX, RTX_CAPABILITIES
from enginebuild.common.gpu import Gpu
from enginebuild.core import toolchain
from enginebuild.core.toolchain import Python
from enginebuild.errors import Unavailable
from enginebuild.spec.patterns import Matcher
from enginebuild.spec.resolved import Target

if TYPE_CHECKING:
    from enginebuild.common.installing import Platform

OLDEST = {CLASSIC: (10, 3), RTX: (1, 4)}

Host = tuple[Python, list[Gpu]]
"""An interpreter, and the GPUs of its machine."""


class NoBuilder(Unavailable):
    """No host can build a target."""

    def __init__(self, target: str, reason: str, on_cluster: bool = False) -> None:
        where = "no node of the cluster can build " if on_cluster else ""
        super().__init__(f"{where}target {target}: {reason}")
        self.reason = reason


class Builder:
    """An installed TensorRT, with the GPUs that it builds for and those that it can run on."""

    def __init__(
        self,
        name: str,
        version: str,
        python: Python,
        capabilities: list[int] | Literal["local"],
        gpus: list[Gpu],
        foreign: bool = False,
    ) -> None:
        self.name = name
        self.version = version
        self.python = python
        self.capabilities = capabilities
        """Compute capabilities, of which a portable engine has none; or "local", for the GPU that builds it."""
        self.gpus = gpus
        """Cards of one model that can run its engines."""
        self.foreign = foreign
        """Whether `gpus` are not what the target names, so that an engine may not load on them."""

    @property
    def needs_gpu(self) -> bool:
        """Whether it needs a GPU in order to build."""
        return self.capabilities == "local"

    @cached_property
    def gpu(self) -> str:
        """What its engines are for, in words."""
        if self.capabilities == "local":
            return self.gpus[0].identity
        return ", ".join(f"sm{sm}" for sm in self.capabilities) or "portable"

    @cached_property
    def tools(self) -> dict[str, str]:
        """What an engine's key holds. The native libraries are a package of their own, named for their CUDA."""
        libraries = []
        for name, (version, _) in sorted(self.python.packages.items()):
            if name.endswith("-libs") and re.fullmatch(rf"{self.name}-cu\d+-libs", name):
                libraries.append(name if version == self.version else f"{name} {version}")
        tools = {self.name: self.version, "libraries": ", ".join(libraries) or "system"}
        tools["platform"] = self.python.platform
        if self.needs_gpu:
            tools["gpu"] = self.gpu
        return tools


class Machine:
    """The interpreters, GPUs and files that a build can use. Each is looked for once, when it is first needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.matcher = Matcher(root)
        self.cluster: Callable[[str | None], list[Host]] | None = None
        """Under `--ray`, gives the cluster's hosts for a target's `python`."""
        self._pythons: dict[str | None, Python] = {}

    @cached_property
    def gpus(self) -> list[Gpu]:
        return gpu.visible()

    def python(self, name: str | None = None) -> Python:
        """The interpreter that a `python` key names, or else this one. Raises Unavailable."""
        if name not in self._pythons:
            if not name:
                self._pythons[name] = toolchain.own()
            else:
                self._pythons[name] = toolchain.other(os.path.normpath(self.root / name) if "/" in name else name)
        return self._pythons[name]

    def builder_or_reason(self, target: Target) -> Builder | Unavailable:
        """The best builder for a target, or an error that says what the target needs."""
        try:
            hosts = self.cluster(target.python) if self.cluster else [(self.python(target.python), self.gpus)]
        except Unavailable as error:
            return error
        able = []
        reasons = []
        for python, gpus in hosts:
            try:
                able.append(_builder(target, python, gpus))
            except Unavailable as reason:
                reasons.append(str(reason))
        if not able:
            return NoBuilder(target.name, "; ".join(dict.fromkeys(reasons)), on_cluster=bool(self.cluster))
        return min(able, key=lambda builder: (not builder.gpus, builder.foreign))


def installed(python: Python, builder: str) -> str | None:
    """The version of a builder that an interpreter has."""
    return next(filter(None, (python.version_of(builder + cuda) for cuda in ("", "-cu13", "-cu12"))), None)


def install_advice(package: str, python: Python, gpus: list[Gpu], version: str | None = None) -> str:
    """How to get a builder, or cuda-bindings, on a host."""
    from enginebuild.common import installing

    return installing.advice(package, platform_of(python, gpus), version)


def platform_of(python: Python, gpus: list[Gpu]) -> Platform:
    from enginebuild.common import installing

    kernel = "" if python.node else installing.kernel()
    return installing.Platform(python.platform, gpus, kernel, python.pip)


def _builder(target: Target, python: Python, gpus: list[Gpu]) -> Builder:
    name = target.builder
    if name == "auto":
        name = CLASSIC if gpus and installed(python, CLASSIC) else RTX
    version = _version(name, target, python, gpus)
    named = _named_gpus(target)
    matching = [card for card in gpus if not named or any(gpu.matches(card, wanted) for wanted in named)]
    capabilities = sorted({gpu.capability(wanted) or 0 for wanted in target.gpu})
    if name == RTX and set(capabilities) <= set(RTX_CAPABILITIES):
        matching = matching or [card for card in gpus if card.sm in capabilities]
        return Builder(name, version, python, capabilities, _of_one_model(matching or gpus), foreign=not matching)
    if matching and len(target.gpu) <= 1:
        return Builder(name, version, python, "local", _of_one_model(matching))
    wanted = f"a GPU that is {' or '.join(named)}" if named else "a GPU"
    here = f"this machine has {', '.join(dict.fromkeys(card.name for card in gpus))}" if gpus else "none is visible"
    message = f"{name} needs {wanted} to build on, and {here}"
    if name == RTX:
        message += f"; without one, it builds for {', '.join(f'sm{sm}' for sm in RTX_CAPABILITIES)}"
    raise Unavailable(message)


def _version(name: str, target: Target, python: Python, gpus: list[Gpu]) -> str:
    """The builder's installed version. Raises Unavailable unless the target can use it."""
    version = installed(python, name)
    if version is None and target.builder == "auto":
        raise Unavailable(f"no builder is installed: {install_advice(CLASSIC if gpus else name, python, gpus)}")
    if version is None:
        needs = name
        if name == CLASSIC and not gpus:
            needs += ", and a GPU" + "".join(f" that is {wanted}" for wanted in _named_gpus(target))
        raise Unavailable(f"it needs {needs}: {install_advice(name, python, gpus)}")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        fix = install_advice(name, python, gpus)
        raise Unavailable(f"{name} {version} is too old, as {oldest} or later is needed: {fix}")
    if target.version and not f"{version}.".startswith(f"{target.version}."):
        install = install_advice(name, python, gpus, target.version)
        fix = f"{install}, or name another interpreter as the target's `python`"
        raise Unavailable(f"it needs {name} {target.version}, and {version} is installed: {fix}")
    return version


def _named_gpus(target: Target) -> list[str]:
    return [wanted for wanted in target.gpu if wanted != "local"]


def _of_one_model(gpus: list[Gpu]) -> list[Gpu]:
    return [card for card in gpus if card.identity == gpus[0].identity]
