"""Blobs, records, digests, timing data and the remote. Knows nothing of models."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    """$ENGINEBUILD_CACHE_DIR, else the user's cache folder."""
    if chosen := os.environ.get("ENGINEBUILD_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base, "enginebuild").expanduser().absolute()
