"""Choose the engine that suits this GPU and the installed builder, from a model's folder."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import sysconfig
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.common import precisions, words
from enginebuild.common.compatibility import BuiltFor, Card, Fit
from enginebuild.errors import Unavailable
from enginebuild.trt.runtime import header, library, listed
from enginebuild.trt.runtime.cuda import Device
from enginebuild.trt.runtime.errors import LoadError, NotAnEngine

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ManifestEntry

_SUFFIXES = (".engine", ".plan", ".trt")


class _Offered(NamedTuple):
    """A whole engine in the folder."""

    path: Path
    model: str
    precision: str | None
    built: BuiltFor
    is_out_of_date: bool = False

    def rank(self, card: Card) -> tuple[bool, Fit, bool]:
        """The lowest wins. `best` settles a tie, and any other choice between precisions is the user's."""
        return self.is_out_of_date, self.built.fit(card), self.precision != precisions.BEST


def choose(folder: Path, device: int | None = None) -> Path:
    """The most specific engine in `folder` for a GPU. Raises LoadError, which lists them, unless there is just one."""
    offered, refused = _survey(folder)
    try:
        gpu = Device(device)
    except Unavailable as error:
        lines = [f"{each.path.name}: for {each.built.gpus} and {each.built.built_by}" for each in offered]
        raise Unavailable(f"{error}. {folder} has:{_listing([*lines, *refused])}") from None
    card = Card(gpu.name, gpu.sm)
    version_of = functools.cache(installed)
    suitable = []
    for each in offered:
        built = each.built
        problem = built.gpu_problem(card) or built.platform_problem(sysconfig.get_platform())
        if problem := problem or built.builder_problem(version_of(built.builder)):
            refused.append(f"{each.path.name}: {problem}")
        else:
            suitable.append(each)
    if not suitable:
        raise LoadError(f"no engine in {folder} suits {card} and the installed TensorRT:{_listing(refused)}")

    first = min(suitable, key=lambda each: each.rank(card))
    rivals = [each.path.name for each in suitable if each.rank(card) == first.rank(card) or each.model != first.model]
    if len(rivals) > 1:
        raise LoadError(f"several engines in {folder} suit {card}. Name one, or keep only one there:{_listing(rivals)}")
    if first.built.fit(card) == Fit.OTHER_CARD:
        warnings.warn(f"{first.path}: {first.built.other_card_warning(card)}", stacklevel=3)
    return first.path


def installed(builder: str) -> str | None:
    """A builder's version. It is imported only if pip does not know it, so that no process gets both builders."""
    if builder not in library.LOADED:
        for cuda in ("", "-cu13", "-cu12"):
            try:
                return importlib.metadata.version(builder + cuda)
            except importlib.metadata.PackageNotFoundError:
                continue
        if not importlib.util.find_spec(builder.replace("-", "_")):
            return None
    return library.load(builder).version


def _survey(folder: Path) -> tuple[list[_Offered], list[str]]:
    """The engines in a folder, and a line on each file that is named like one and is not to be loaded."""
    paths = sorted(path for path in folder.iterdir() if _is_named_as_engine(path))
    if not paths:
        below = sorted({path.parent.name for path in folder.glob("*/*") if _is_named_as_engine(path)})
        hint = f": name one of its folders ({words.few(below, 12)})" if below else ""
        raise NotAnEngine(f"there is no engine in the folder {folder}{hint}")
    entries = listed.engines(folder)
    has_manifest = any(path.parent == folder.resolve() for path in entries)
    offered = []
    refused = []
    for path in paths:
        entry = entries.get(path.resolve())
        if has_manifest and not entry:
            refused.append(f"{path.name}: the manifest does not list it")
            continue
        try:
            offered.append(_offer(path, entry))
        except NotAnEngine as error:
            refused.append(str(error))
    return offered, refused


def _offer(path: Path, entry: ManifestEntry | None) -> _Offered:
    found = header.read(path)
    if entry and entry["size"] != path.stat().st_size:
        raise NotAnEngine(f"{path.name}: it is not the file that the manifest lists")
    if entry:
        return _Offered(path, entry["model"], entry["precision"], BuiltFor.of(entry), entry.get("up_to_date") is False)
    parts = path.stem.rsplit(".", 2)  # ours are named MODEL.PRECISION.TARGET
    precision = parts[1] if len(parts) == 3 else None
    built = BuiltFor(found.builder, found.version, found.capabilities, precision=precision)
    return _Offered(path, parts[0], precision, built)


def _is_named_as_engine(path: Path) -> bool:
    return path.suffix in _SUFFIXES and not path.name.startswith(".")


def _listing(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in sorted(lines))
