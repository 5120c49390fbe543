"""The one writer of the output folder.

The manifest is also the list of which files are ours. Any other file is never replaced or removed, and neither is an
input. Of a file of ours that someone has edited, a copy is kept when it is put back, and it is left when its artifact
goes.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.common.tuples import NamedTuple
from enginebuild.errors import Error
from enginebuild.outputs import artifact, manifest
from enginebuild.outputs.artifact import Artifact, files_of
from enginebuild.store import files

if TYPE_CHECKING:
    from enginebuild.core.journal import Journal
    from enginebuild.outputs.formats import FolderRecord, ManifestEntry, Provenance, Record
    from enginebuild.outputs.placing import FolderChange
    from enginebuild.spec.resolved import Spec
    from enginebuild.store.local import Store

PRIVATE = ".enginebuild"
"""The folder for what only we read: the journal, the records and the lock."""

_RECORDS_FORMAT = 1


class Change(NamedTuple):
    """One update of the output folder."""

    artifacts: Sequence[Artifact] = ()
    """To place, and to list as up to date."""
    provenance: Mapping[str, Provenance] = {}
    """Of those that were made here, by path. Any other is judged by the lock file from now on."""
    outdated: Collection[str] = ()
    """The paths that the manifest must no longer vouch for."""
    departed: Collection[str] = ()
    """The artifacts to remove."""
    inputs: Collection[str] = ()
    """The files that the spec's models read, from the spec's folder. None of them is touched."""
    durable: bool = False
    """Whether the files must outlast a power cut. Those of `make` need not, as the next `make` checks them."""
    single_copy: bool = False
    """For a serving host: whether the names of one engine share a file, and the cache gives up what is placed."""


class Left(NamedTuple):
    """What a change did not simply overwrite or remove."""

    edited_copies: dict[str, Path]
    """Where the edited content of each file that was put back is now."""
    edited: list[str]
    """The files that stay although their artifact has gone, because they were edited."""
    inputs: list[str]
    """The same, because they are inputs."""
    unlisted_copies: dict[str, Path]
    """Where each version of a Triton model that the manifest did not list is now."""


class OutputFolder:
    """The published artifacts of one spec, with the manifest that lists them and the records of their provenance."""

    def __init__(self, spec: Spec, store: Store, journal: Journal) -> None:
        self.path = spec.output
        self.private = self.path / PRIVATE
        self._root = spec.root
        self._store = store
        self._journal = journal
        is_near = spec.path.drive == spec.output.drive
        self._spec = Path(os.path.relpath(spec.path, spec.output) if is_near else spec.path).as_posix()
        self._manifest = manifest.Manifest(self.path / manifest.NAME, self.private)
        for entry in self.entries.values():
            store.spares |= {digest: f"{self.path}/{path}" for path, digest in files_of(entry).items()}

    @property
    def entries(self) -> dict[str, ManifestEntry]:
        return self._manifest.entries

    @cached_property
    def records(self) -> dict[str, Record]:
        """The record of each listed artifact that was made here. A build with nothing to do does not read them."""
        found: dict[str, Record] = {}
        for path, stored in self._stored_records.items():
            if path in self.entries and stored["files"] == files_of(self.entries[path]):
                found[path] = {**_provenance(stored), "manifest": self.entries[path]}
        return found

    def misplaced(self, wanted: Mapping[str, str]) -> dict[str, str | None]:
        """Those of the `wanted` paths that lack their digest, each with the digest that it has, if it is there."""
        found = {path: self._store.digests.of(f"{self.path}/{path}") for path in wanted}
        # Of an engine's several names, the store's spare must be one that is still there.
        self._store.spares |= {wanted[path]: f"{self.path}/{path}" for path in wanted if found[path] == wanted[path]}
        return {path: digest for path, digest in found.items() if digest != wanted[path]}

    def size_of(self, paths: Collection[str]) -> int:
        """The bytes of some published files."""
        return sum((self.path / path).stat().st_size for path in paths)

    def is_listed(self, made: Artifact) -> bool:
        """Whether the manifest already vouches for just this artifact."""
        entry = self.entries.get(made.path)
        return entry is not None and entry == self._entry(made, entry["size"])

    def own_paths(self) -> list[str]:
        """The listed artifacts, but for those of another spec that shares the folder."""
        return [path for path in self.entries if not self.other_owner(path)]

    def vouched_for(self, besides: Collection[str]) -> list[str]:
        """This spec's artifacts that the manifest calls up to date, but for those at some paths."""
        others = (path for path, entry in self.entries.items() if path not in besides and entry["up_to_date"])
        return [path for path in others if not self.other_owner(path)]

    def departed(self, expected: Collection[str]) -> list[str]:
        """The artifacts that have left the spec. Another spec's stay, for as long as that spec does."""
        return [path for path in self.entries if path not in expected and not self.other_owner(path)]

    def other_owner(self, path: str) -> str | None:
        """The spec that published `path`, if that is another one and is still there."""
        spec = self.entries[path]["spec"] if path in self.entries else self._spec
        return spec if spec != self._spec and (self.path / spec).exists() else None

    def require_own_manifest(self) -> None:
        """Raises Error if a file of the user's has the manifest's name."""
        self._manifest.require_ours()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from changing the folder or the lock file, and read what they have written meanwhile."""
        with files.first_free([self.private / "lock"]):
            files.remove_partials(self.path / manifest.NAME)
            self._manifest.read()
            self._forget_records()
            yield

    def refuse_obstacles(self, artifacts: Sequence[Artifact], inputs: Collection[str]) -> None:
        """Raises Error, naming the file, if placing `artifacts` would replace an input or a file that is not ours."""
        self.require_own_manifest()
        wanted = {path: digest for made in artifacts for path, digest in made.files.items()}
        listed = self._listed_files()
        protected = self._real_paths(inputs)
        for path, digest in self.misplaced(wanted).items():
            place = self.path / path
            if not artifact.is_safe(path):
                raise Error(f"refusing to write {path!r}: it is not a plain path inside the output folder")
            if os.path.realpath(place) in protected and (digest or not place.is_symlink()):
                fix = "set another `output`, or copy the file elsewhere and read that"
                raise Error(f"{place} is an input of the spec, where an artifact is to go: {fix}")
            if place.is_dir():
                raise Error(f"{place} is a folder, where a file is to go: move it away")
            if os.path.lexists(place) and path not in listed and not self._was_made_by_us(digest):
                raise Error(f"{place} was not written by enginebuild, and an artifact is to go there: move it away")
            parent = next(folder for folder in place.parents if os.path.lexists(folder))
            if not parent.is_dir():
                raise Error(f"{parent} is not a folder, and {path} is to go there: move it away")

    def apply(self, change: Change) -> Left:
        """Needs the lock. If anything is in the way or can't be had, no file changes."""
        from enginebuild.outputs import placing

        self.mark_outdated(change.outdated)
        self.refuse_obstacles(change.artifacts, change.inputs)
        listed = self._listed_files()
        wanted = {path: digest for made in change.artifacts for path, digest in made.files.items()}
        misplaced = self.misplaced(wanted)
        left = Left({}, [], [], {})
        forgotten = self._forgotten_versions(change, wanted)
        removals = [*self._removals(change, wanted, left), *forgotten]
        folders = self._by_folder(change, {path: wanted[path] for path in misplaced}, removals)
        replaced = [made for made in change.artifacts if not misplaced.keys().isdisjoint(made.files)]
        with contextlib.closing(placing.Placer(self.path, self.private, self._store, change.durable)) as placer:
            try:
                placer.stage(folders, placing.twins(wanted, misplaced) if change.single_copy else {})
                self._return_to_cache(
                    {path: listed[path] for path in (*misplaced, *removals) if path in listed}, wanted
                )
                for path, digest in misplaced.items():
                    if digest and digest != listed.get(path) and not self._was_made_by_us(digest):
                        left.edited_copies[path] = self._keep_copy(path, digest)
                for path, digest in forgotten.items():
                    left.unlisted_copies[path] = self._keep_copy(path, digest)
                with placing.uninterrupted():
                    self._announce(replaced, change.departed)
                    for each in folders:
                        staying = {path: d for path, d in listed.items() if artifact.folder_of(path) == each.folder}
                        placer.apply(each, {p: d for p, d in staying.items() if p not in (*misplaced, *removals)})
                    self._list(change)
            except OSError as error:
                raise placing.cannot_write(Path(error.filename or self.path), error) from None
        if change.single_copy:
            from enginebuild.store import upkeep

            upkeep.hand_over(self._store, set(wanted.values()))
        return left

    def mark_outdated(self, paths: Collection[str]) -> None:
        """Stop vouching for artifacts. Needs the lock."""
        vouched_for = [path for path in paths if path in self.entries and self.entries[path]["up_to_date"]]
        for path in vouched_for:
            self.entries[path] = {**self.entries[path], "up_to_date": False}
        if vouched_for:
            self._manifest.write()

    def remove_if_empty(self) -> None:
        """With no artifact left, remove the manifest and our private files. Copies of edited files stay."""
        if self.entries:
            return
        self._manifest.remove()
        for name in ("journal.json", "records.json", "last.json", "previous", "partial", "lock"):
            files.remove(self.private / name)
        for folder in (self.private, self.path):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _return_to_cache(self, going: dict[str, str], wanted: dict[str, str]) -> None:
        """A pulled file may be the only copy here. So the cache gets it back, and a rollback needs no download."""
        staying = {*wanted.values(), *(digest for path, digest in self._listed_files().items() if path not in going)}
        for path, digest in going.items():
            if digest not in staying and self._store.was_handed_over(digest):
                with contextlib.suppress(OSError):  # a full cache must not stop a release
                    self._store.take_back(digest, self.path / path)

    def _announce(self, replaced: list[Artifact], departed: Collection[str]) -> None:
        """Before any file changes, list what will as out of date, in case this process is killed."""
        new = [made for made in replaced if made.path not in self.entries]
        for made in new:
            self.entries[made.path] = self._entry(made, 0)
        self.mark_outdated([*(made.path for made in replaced), *departed])

    def _list(self, change: Change) -> None:
        """Once the files are in place, write their records and then the manifest."""
        stored = self._stored_records
        for made in change.artifacts:
            self.entries[made.path] = self._entry(made, (self.path / made.path).stat().st_size)
            stored.pop(made.path, None)
        for path in change.departed:
            self.entries.pop(path, None)
        for path, provenance in change.provenance.items():
            stored[path] = {**_provenance(provenance), "files": files_of(self.entries[path])}
        document = {"version": _RECORDS_FORMAT, "records": {p: r for p, r in stored.items() if p in self.entries}}
        files.write(self.private / "records.json", json.dumps(document, separators=(",", ":")).encode())
        self._forget_records()
        self._manifest.write()

    def _removals(self, change: Change, wanted: dict[str, str], left: Left) -> list[str]:
        """The files that no artifact will have any more, and that may go. Those that may not are added to `left`."""
        going = {*change.departed, *(made.path for made in change.artifacts)}
        staying = {file for path, entry in self.entries.items() if path not in going for file in files_of(entry)}
        unused = {p: d for p, d in self._listed_files().items() if p not in wanted and p not in staying}
        protected = self._real_paths(change.inputs) if unused else set()
        found = []
        for path, listed_digest in unused.items():
            digest = self._store.digests.of(f"{self.path}/{path}") if artifact.is_safe(path) else None
            if digest is None:
                continue
            if os.path.realpath(self.path / path) in protected:
                left.inputs.append(path)
            elif digest == listed_digest or self._was_made_by_us(digest):
                found.append(path)
            else:
                left.edited.append(path)
        return found

    def _forgotten_versions(self, change: Change, wanted: dict[str, str]) -> dict[str, str]:
        """Our other versions of a Triton model that a lost manifest had listed, with their digests.

        Triton would serve the highest. They can't be told from the user's copies of our engines, so they are set aside.
        """
        new = {artifact.folder_of(made.path) for made in change.artifacts if made.name.kind == "package"}
        unlisted = new.difference(map(artifact.folder_of, self.entries)) if new else new
        protected = self._real_paths(change.inputs) if unlisted else set()
        found = {}
        for folder in sorted(unlisted):
            for file in (self.path / folder).glob("*/model.plan"):
                path = file.relative_to(self.path).as_posix()
                is_free = path not in wanted and os.path.realpath(file) not in protected
                is_version = file.parent.name.isdigit() and not file.parent.is_symlink() and not file.is_symlink()
                digest = self._store.digests.of(file) if is_free and is_version else None
                if digest and self._was_made_by_us(digest):
                    found[path] = digest
        return found

    def _by_folder(self, change: Change, writes: dict[str, str], removals: list[str]) -> list[FolderChange]:
        from enginebuild.outputs.placing import FolderChange

        folders: dict[str, FolderChange] = {}
        for path in (*writes, *removals):
            folder = artifact.folder_of(path)
            each = folders.setdefault(folder, FolderChange(folder, {}, [], set()))
            if path in writes:
                each.writes[path] = writes[path]
            else:
                each.removals.append(path)
        changing = {*writes, *removals}
        files_before = {path: set(files_of(entry)) for path, entry in self.entries.items()}
        files_after = {made.path: set(made.files) for made in change.artifacts}
        for path in {*files_after, *change.departed}:
            each_or_none = folders.get(artifact.folder_of(path))
            if each_or_none is None:
                continue
            own = files_before.get(path, set()) | files_after.get(path, set())
            is_triton_model = "/" in each_or_none.folder  # whose versions are artifacts of their own
            count = len(each_or_none.writes) + len(each_or_none.removals) if is_triton_model else len(own & changing)
            if count > 1:
                each_or_none.main_files.add(path)
        return list(folders.values())

    def _keep_copy(self, path: str, digest: str) -> Path:
        copy = self.private / "edited" / f"{path}.{digest[:8]}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        files.copy(self.path / path, copy)
        return copy

    def _was_made_by_us(self, digest: str | None) -> bool:
        """Whether some step made this content. It shows that a file is ours although the manifest has been lost."""
        if digest is None:
            return False
        return (
            self._store.has_locally(digest) or self._store.was_handed_over(digest) or digest in self._journal.digests()
        )

    def _listed_files(self) -> dict[str, str]:
        return {path: digest for entry in self.entries.values() for path, digest in files_of(entry).items()}

    def _real_paths(self, inputs: Collection[str]) -> set[str]:
        return {os.path.realpath(self._root / os.path.expanduser(path)) for path in inputs}

    def _entry(self, made: Artifact, size: int) -> ManifestEntry:
        return {**made.entry(size), "spec": self._spec, "up_to_date": True}

    @cached_property
    def _stored_records(self) -> dict[str, FolderRecord]:
        document = files.read_json(self.private / "records.json", _RECORDS_FORMAT) or {}
        return dict(document.get("records", {}))

    def _forget_records(self) -> None:
        for name in ("records", "_stored_records"):
            vars(self).pop(name, None)


def _provenance(record: Provenance) -> Provenance:
    """`record` without the keys of any wider type."""
    found: Provenance = {"spec": record["spec"], "inputs": record["inputs"], "tools": record["tools"]}
    if "sets" in record:
        found["sets"] = record["sets"]
    if "sizes" in record:
        found["sizes"] = record["sizes"]
    if "local" in record:
        found["local"] = record["local"]
    return found
