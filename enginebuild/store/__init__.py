"""Where results and their files are kept. Knows nothing of models.

    local.py            Store: the cache on this machine, with its blobs, records and pins
    result.py           Result: what a step made
    database.py         the store's small values, in SQLite
    digests.py          SHA-256 of files, remembered by their stamps (stamps.py)
    timing.py           what has been measured on each kind of GPU
    upkeep.py           measure, verify and shrink the store
    remotes/            Remote: a cache that machines share
    oci/                container images and registries
    sharing.py          upload blobs and results to a remote
    timing_sharing.py   exchange timing data with a remote
    pin_notes.py        note on a remote when its blobs were pinned
    pruning.py          shrink a remote

files.py has atomic writes and locks, and threads.py works on several files at once.
"""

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
