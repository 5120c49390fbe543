"""Tell that a file is untouched without reading it.

Size and mtime are not enough, as tools restore mtimes. The change time can't be set, but it advances in
ticks, and a second write within one tick leaves it as it was. So a stamp counts only once its tick is over.
"""

import os
import sys
import time

Stamp = list[int]

HAS_CHANGE_TIME = sys.platform != "win32"
"""Windows gives the time of creation in its place."""

FINE_TICK_NS = 25_000_000
_COARSE_TICK_NS = 2_100_000_000

_stat = os.stat  # workers replace os.stat to watch it


def of(path: str | os.PathLike[str]) -> Stamp | None:
    """Size, inode, mtime and change time; None if nothing is there. The device is left out: reboots change it."""
    try:
        found = _stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns]


def is_coarse(stamp: Stamp) -> bool:
    return stamp[3] % 10_000_000 == 0


def unsettled_ns(stamp: Stamp) -> int:
    """How long until another write is sure to change the stamp."""
    return stamp[3] + (_COARSE_TICK_NS if is_coarse(stamp) else FINE_TICK_NS) - time.time_ns()


def settled(path: str | os.PathLike[str]) -> Stamp | None:
    """The stamp, after waiting out the tick of a file that was only just written."""
    stamp = of(path)
    if stamp and 0 < (left := unsettled_ns(stamp)) <= _COARSE_TICK_NS:
        time.sleep(left / 1e9)
    return stamp
