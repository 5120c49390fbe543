"""What a manifest says of the engines near it. A serving host may have none, so a bad manifest is ignored."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ManifestEntry

_DEPTH = 5
"""How many folders above an engine its manifest may be. An engine in a Triton repository is the deepest."""
_KEYS = {"path", "model", "precision", "target", "sha256", "size", "builder", "builder_version", "inputs", "outputs"}


def entries(folder: Path) -> dict[Path, ManifestEntry]:
    """Each entry, by its file's real path, of the manifests in `folder` and above it. The nearest wins.

    An entry may lack any key but `path`.
    """
    found: dict[Path, ManifestEntry] = {}
    for start in dict.fromkeys([Path(os.path.abspath(folder)), folder.resolve()]):
        for parent in [start, *start.parents][:_DEPTH]:
            try:
                for entry in json.loads((parent / "manifest.json").read_bytes())["artifacts"]:
                    found.setdefault((parent / entry["path"]).resolve(), entry)
            except (OSError, ValueError, KeyError, TypeError):
                continue
    return found


def engines(folder: Path) -> dict[Path, ManifestEntry]:
    """Those of `entries` that describe an engine in full."""
    return {path: entry for path, entry in entries(folder).items() if entry.keys() >= _KEYS}
