"""Change the files of the output folder so that a reader never sees half of an artifact.

One file is replaced by a rename. That is not enough for a Triton model: a server that reads the new config.pbtxt with
the old engine fails. So where several files of one artifact change, their whole folder is built anew, with hard links
to the files that stay, and exchanged with the old folder in one system call.

A rename can't cross file systems, and a part of the output folder may be a volume of its own. So files are staged on
the file system that they are going to.

On a serving host, an engine and its Triton model are one file. A reflink is best, as an edit reaches only one name.
Else it is a hard link, which is read-only. Whoever writes to it all the same changes every name. So the digest of a
linked file is never taken on trust, and no output is ever linked to the cache, from which it is restored.
"""

import contextlib
import errno
import os
import shutil
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from enginebuild.errors import Error
from enginebuild.outputs import artifact
from enginebuild.store import digests, files, stamps, threads
from enginebuild.store.local import Lost, Store


class FolderChange(NamedTuple):
    """What is to change in one model's folder. Its paths are from the output folder."""

    folder: str
    writes: dict[str, str]
    """Each path with its digest."""
    removals: list[str]
    main_files: set[str]
    """The main file of each artifact in it of which several files change. Those must all change at once."""


class Placer:
    """Stages files, and then puts them in place. The caller holds the output folder's lock."""

    def __init__(self, output: Path, private: Path, store: Store, durable: bool) -> None:
        self._output = output
        self._private = private
        self._store = store
        self._durable = durable
        """Whether files must be on the disk before they are in place. If not, a power cut may leave one short."""
        self._staging_folders: set[Path] = set()
        self._staged: dict[str, Path] = {}
        self._linked: set[str] = set()
        """The paths whose file has another name."""

    def close(self) -> None:
        for folder in self._staging_folders:
            files.remove(folder)

    def stage(self, changes: list[FolderChange], twins: Mapping[str, str]) -> None:
        """Copy all the new files out of the store. This is the slow part, and no reader sees it.

        `twins` has the paths that are to share the file of another path.
        """
        wanted = {path: digest for change in changes for path, digest in change.writes.items()}
        self._staged = {path: self._new_name((self._output / path).parent) for path in wanted}
        threads.each(lambda path: self._copy(wanted[path], path), [path for path in wanted if path not in twins])
        for path, twin in twins.items():
            if not self._share(path, twin, wanted[path]):
                self._copy(wanted[path], path)

    def apply(self, change: FolderChange, known: dict[str, str]) -> None:
        """Put one folder's staged files in place. `known` has the digests of our other files, which stay."""
        if not change.main_files or not self._exchange(change, known):
            self._one_by_one(change)

    def _copy(self, digest: str, path: str) -> None:
        blob = self._store.need(digest)
        try:
            files.copy(blob, self._staged[path])
            self._flush(path)
        except OSError as error:
            if not blob.exists():
                raise Lost(f"the cache's file {digest[:12]} was removed") from None
            raise cannot_write(self._output / path, error) from None

    def _share(self, path: str, twin: str, digest: str) -> bool:
        """Stage `path` as the file of `twin`, which is staged or in place. Returns False where that can't be done."""
        source = self._staged.get(twin, self._output / twin)
        staged = self._staged[path]
        if source.is_symlink():  # the user made it, and it leads to a file that is not ours
            return False
        if files.reflink(source, staged):
            self._flush(path)
        elif files.link_read_only(source, staged):
            self._linked |= {path, twin}
        else:
            return False
        if twin not in self._staged and digests.of_file(staged) != digest:  # it has just been edited
            staged.unlink()
            return False
        return True

    def _flush(self, path: str) -> None:
        if self._durable:
            with self._staged[path].open("rb+") as file:
                os.fsync(file.fileno())

    def _one_by_one(self, change: FolderChange) -> None:
        """Without an exchange, a main file goes first and comes back last, so it is never beside the wrong files."""
        for path in change.main_files & {*change.writes, *change.removals}:
            files.remove(self._output / path)
        for path in sorted(change.writes, key=lambda path: path in change.main_files):
            place = self._output / path
            place.parent.mkdir(parents=True, exist_ok=True)
            if path in self._linked:
                files.swap_in(self._staged[path], place)
            else:
                self._store.digests.install(self._staged[path], place, change.writes[path], files.swap_in)
        for path in change.removals:
            files.remove(self._output / path)
            _remove_empty_parents(self._output / path, self._output)

    def _exchange(self, change: FolderChange, known: dict[str, str]) -> bool:
        """Replace the folder as a whole. Returns False, with nothing changed, where that can't be done."""
        folder = self._output / change.folder
        is_link = folder.is_symlink()
        if is_link:
            folder = folder.resolve()
        if Path.cwd().is_relative_to(folder.resolve()):
            return False
        new = self._new_name(folder.parent)
        inside = {path: path.removeprefix(f"{change.folder}/") for path in (*known, *change.writes, *change.removals)}
        staying = {path: digest for path, digest in known.items() if self._has(path, digest)}
        before = {path: stamps.of(self._output / path) for path in staying}
        try:
            linked = _link_tree(folder, new)
            for path in (*change.writes, *change.removals):
                if not (new / inside[path]).parent.resolve().is_relative_to(new.resolve()):
                    raise OSError(errno.EXDEV, "a link leads out of the folder")
                files.remove(new / inside[path])
                _remove_empty_parents(new / inside[path], new)
            for path in change.writes:
                (new / inside[path]).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._staged[path], new / inside[path])
                before[path] = None if path in self._linked else stamps.backdated(new / inside[path])
            folder.parent.mkdir(parents=True, exist_ok=True)
            old = self._switch(new, folder, may_go=not is_link)
        except OSError:
            return False
        if old:
            _rescue(old, folder, linked)
            files.remove(old)
        _remove_empty_parents(self._output / change.folder, self._output)
        for path in change.writes:
            files.remove(self._staged[path])
        for path, digest in (staying | change.writes).items():  # links move the change time, and would cost a rehash
            self._store.digests.confirm(self._output / path, before[path], digest)
        return True

    def _switch(self, new: Path, folder: Path, may_go: bool) -> Path | None:
        """Put `new` in place of `folder`, in one step. Returns where the old folder is now, if there was one.

        With `may_go`, an empty folder is not left behind.
        """
        if not folder.exists():
            new.rename(folder)
            return None
        if may_go and not any(new.iterdir()):
            new.rmdir()
            folder.rename(new)
        elif not files.exchange(new, folder):
            raise OSError(errno.EINVAL, "this file system can't exchange folders")
        return new

    def _has(self, path: str, digest: str) -> bool:
        return self._store.digests.of(f"{self._output}/{path}") == digest

    def _new_name(self, destination: Path) -> Path:
        """An unused path that can be renamed into the folder `destination`, and is as far outside it as can be."""
        existing = next(folder for folder in (destination, *destination.parents) if folder.is_dir())
        below_output = [folder for folder in reversed(existing.parents) if folder.is_relative_to(self._output)]
        if _is_one_mount(self._private, existing):
            staging = self._private / "partial"
        else:
            parent = next(folder for folder in (*below_output, existing) if _is_one_mount(folder, existing))
            staging = parent.resolve() / f".enginebuild-partial-{digests.of_json(str(self._output))[:8]}"
        if staging not in self._staging_folders:
            files.remove(staging)  # a killed build may have left it
            staging.mkdir()
            self._staging_folders.add(staging)
        return staging / os.urandom(6).hex()


def twins(wanted: Mapping[str, str], to_write: Collection[str]) -> dict[str, str]:
    """Each engine to be written that can share another path's file, with that path. One that is in place is preferred.

    Equal files of other kinds stay apart: people do edit one target's config.pbtxt.
    """
    first: dict[str, str] = {}
    found = {}
    for path in sorted(filter(artifact.is_engine_file, wanted), key=lambda path: path in to_write):
        twin = first.setdefault(wanted[path], path)
        if twin != path and path in to_write:
            found[path] = twin
    return found


def cannot_write(path: Path, error: OSError) -> Error:
    """The error for a failed write in the output folder, which is no fault of the cache's."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Error(f"can't write {path}: the output folder's disk is full. Free some space there")
    return Error(f"can't write {path}: {error.strerror or error}")


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the end of the block."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs signal handlers in the main thread only
        return
    caught: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {stop: signal.signal(stop, lambda number, frame: caught.append(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        if caught:
            signal.raise_signal(caught[0])


def _is_one_mount(one: Path, other: Path) -> bool:
    """Whether a file can be renamed from one folder into the other. Two bind mounts of one disk have one device."""
    if one.stat().st_dev != other.stat().st_dev:
        return False
    missing = os.urandom(6).hex()
    try:
        os.rename(one / missing, other / missing)  # Linux compares the mounts before it looks for the file
    except OSError as error:
        return error.errno != errno.EXDEV
    return True


def _link_tree(folder: Path, copy: Path) -> set[int]:
    """Make `copy` a folder like `folder`, with hard links to its files. Returns the inodes of what it has there."""
    copy.mkdir()
    if not folder.exists():
        return set()
    shutil.copymode(folder, copy)
    inodes = set()
    for entry in os.scandir(folder):
        inodes.add(entry.inode())
        if entry.is_dir(follow_symlinks=False):
            inodes |= _link_tree(Path(entry.path), copy / entry.name)
        else:
            os.link(entry.path, copy / entry.name, follow_symlinks=False)
    return inodes


def _rescue(old: Path, folder: Path, linked: set[int]) -> None:
    """Move back what someone else wrote into the old folder between its linking and the exchange."""
    for entry in os.scandir(old):
        if entry.inode() not in linked:
            folder.mkdir(parents=True, exist_ok=True)
            os.replace(entry.path, folder / entry.name)
        elif entry.is_dir(follow_symlinks=False):
            _rescue(Path(entry.path), folder / entry.name, linked)


def _remove_empty_parents(path: Path, top: Path) -> None:
    for parent in path.parents:
        if parent == top or not parent.is_relative_to(top):
            return
        with contextlib.suppress(OSError):
            parent.rmdir()
