"""The lock file as it was before `lock` last changed it, kept in the output folder for the report.

The copy is named after the content that replaced it. So it no longer counts once git has brought another lock file.
"""

from pathlib import Path

from enginebuild.errors import Error
from enginebuild.outputs.lock import Lock
from enginebuild.store import digests, files

FOLDER = "previous"
"""In the output folder's private one."""


def keep(private: Path, lock_path: Path, replaced: bytes) -> None:
    """Call it once the new lock file is written, with the output folder's lock."""
    if replaced == lock_path.read_bytes():
        return
    for earlier in (private / FOLDER).glob("*"):
        if earlier.suffix == f".{_tag(lock_path)}":
            files.remove(earlier)
    files.write(_place(private, lock_path), replaced)


def read(private: Path, lock_path: Path) -> Lock | None:
    place = _place(private, lock_path)
    try:
        return Lock.read(place) if place.exists() else None
    except Error:
        return None


def _place(private: Path, lock_path: Path) -> Path:
    return private / FOLDER / f"{digests.of_file(lock_path)[:16]}.{_tag(lock_path)}"


def _tag(lock_path: Path) -> str:
    """Several specs may share an output folder."""
    return digests.of_json(str(lock_path))[:8]
