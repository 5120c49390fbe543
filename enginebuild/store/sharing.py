"""Upload blobs and results from the store to a remote. Downloads happen on demand, in `Store.need`."""

from collections.abc import Iterable
from typing import Any

from enginebuild.store import pin_notes, threads
from enginebuild.store.digests import of_json
from enginebuild.store.local import Store
from enginebuild.store.remotes.remote import Remote
from enginebuild.store.result import Result


def upload(store: Store, remote: Remote, digest: str) -> bool:
    """Upload a blob unless the remote has it. Returns whether the remote has it afterwards."""
    blob = store.blob(digest)
    size = blob.stat().st_size if store.digests.of(blob) == digest else None
    return remote.has(digest, size) or _send(store, remote, digest)


def upload_all(store: Store, remote: Remote, digests: Iterable[str]) -> set[str]:
    """Upload several blobs at once. Returns the digests that the remote still lacks."""
    distinct = sorted(set(digests))
    arrived = threads.each(lambda digest: upload(store, remote, digest), distinct)
    return {digest for digest, is_there in zip(distinct, arrived, strict=True) if not is_there}


def secure(store: Store, remote: Remote, digests: Iterable[str], also_pinned: Iterable[str] = ()) -> set[str]:
    """See that the remote has a sound copy of each blob that a lock file needs. Returns the digests that it lacks.

    The blobs that are `also_pinned` need not be there, and are only spared by `prune` if they are.
    """
    distinct = sorted(set(digests))
    pin_notes.write(remote, {*distinct, *also_pinned})  # first, so that a `prune` now spares what is then found sound
    sound = threads.each(lambda digest: _secure_blob(store, remote, digest), distinct)
    return {digest for digest, is_sound in zip(distinct, sound, strict=True) if not is_sound}


def _secure_blob(store: Store, remote: Remote, digest: str) -> bool:
    """Read a blob back, as a corrupt one may have the right size, and upload it if that fails."""
    if digest in remote.sent and remote.has(digest):
        return True
    with store.scratch() as folder:
        if remote.download(digest, folder / "blob"):
            return True
    return _send(store, remote, digest)


def _send(store: Store, remote: Remote, digest: str) -> bool:
    """Upload a blob in place of any that the remote has. False if that can't be done."""
    if remote.read_only or remote.trouble or not store.has_locally(digest):
        return False
    return remote.upload(digest, store.need(digest))


def push_results(store: Store, remote: Remote, results: Iterable[tuple[str, Result[Any]]]) -> None:
    """Share results, each given with its key. Blobs go first, so that no record names a blob that never arrived."""
    if remote.read_only:
        return
    by_key_and_trace = {(key, of_json(result.trace)): (key, result) for key, result in results}
    distinct = list(by_key_and_trace.values())
    blobs = [digest for _, result in distinct for digest in result.files.values()]
    lacking = upload_all(store, remote, blobs)
    complete = [(key, result) for key, result in distinct if lacking.isdisjoint(result.files.values())]
    threads.each(lambda pair: remote.add_result(*pair), complete)
