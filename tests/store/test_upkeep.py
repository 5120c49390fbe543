"""`cache gc`, `cache verify` and `cache info`."""

import os
import sqlite3
import sys
import time

import pytest

from enginebuild.errors import Error
from enginebuild.store import upkeep
from enginebuild.store.upkeep import Removed
from tests.store.helpers import KEY, OTHER_KEY, add_blob, add_result, digest_of, flip_a_bit

DAY = 24 * 60 * 60
BLOB_BYTES = 100


def content(name):
    return name.encode().ljust(BLOB_BYTES)


def blobs_left(store):
    return {path.read_text().strip() for path in store.folder.glob("blobs/*/*")}


@pytest.fixture
def built(open_store, monkeypatch):
    """Records a result with one blob under a key, by a build that ended some days ago."""

    def build(key, days_ago, blob=None):
        store = open_store()
        result = add_result(store, content(blob or key))
        then = time.time() - days_ago * DAY
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: then)
            store.keep(key, result)
        store.close()

    return build


@pytest.fixture
def three_ages(built):
    built("middle", days_ago=10)
    built("old", days_ago=20)
    built("new", days_ago=0)


def test_without_limits_only_what_nothing_names_goes(store, open_store, three_ages):
    ended = open_store()
    add_blob(ended, content("unnamed"))
    ended.pin(KEY, add_result(ended, content("pinned")))
    ended.close()
    assert upkeep.collect(store, None, None) == Removed(1, BLOB_BYTES)
    assert blobs_left(store) == {"old", "middle", "new", "pinned"}


@pytest.mark.parametrize(
    ("max_size", "max_age", "left"),
    [
        (None, 15 * DAY, {"middle", "new"}),
        (None, 5 * DAY, {"new"}),
        (3 * BLOB_BYTES, None, {"old", "middle", "new"}),
        (3 * BLOB_BYTES - 1, None, {"middle", "new"}),
        (BLOB_BYTES, 15 * DAY, {"new"}),
        (0, None, set()),
    ],
)
def test_the_oldest_blobs_go_with_their_records(store, three_ages, max_size, max_age, left):
    count = 3 - len(left)
    assert upkeep.collect(store, max_size, max_age) == Removed(count, count * BLOB_BYTES)
    assert blobs_left(store) == set(store.recorded_keys()) == left


def test_a_dry_run_only_counts(store, three_ages):
    assert upkeep.collect(store, BLOB_BYTES, None, dry=True) == Removed(2, 2 * BLOB_BYTES)
    assert blobs_left(store) == set(store.recorded_keys()) == {"old", "middle", "new"}


def test_a_shared_blob_is_as_new_as_its_latest_use(store, built):
    built("new", days_ago=0, blob="shared")
    built("old", days_ago=20, blob="shared")
    upkeep.collect(store, None, DAY)
    assert blobs_left(store) == {"shared"}
    assert store.recorded_keys() == ["new"]


def test_a_leased_blob_stays_until_its_build_ends(store, open_store, three_ages):
    running = open_store()
    running.need(digest_of(content("old")))
    add_blob(running, content("not recorded yet"))
    upkeep.collect(store, 0, None)
    assert blobs_left(store) == {"old", "not recorded yet"}
    running.close()
    upkeep.collect(store, 0, None)
    assert blobs_left(store) == set()
    assert store.database.names("digest/") == []


def test_a_pin_stays_when_its_blob_goes(store, open_store):
    ended = open_store()
    result = add_result(ended, content("download"))
    ended.pin(KEY, result)
    ended.close()
    assert upkeep.collect(store, 0, 0).files == 1
    assert store.pinned(KEY) == result


def test_a_log_goes_once_it_is_old_and_has_no_result(store, built):
    succeeded, failed, running = (digest_of(name) for name in (b"succeeded", b"failed", b"running"))
    built(succeeded, days_ago=2)
    store.log("any").parent.mkdir()
    for key, days_ago in {succeeded: 2, failed: 2, running: 0}.items():
        then = time.time() - days_ago * DAY
        store.log(key).touch()
        os.utime(store.log(key), (then, then))
    upkeep.collect(store, None, None)
    assert {path.stem for path in store.folder.glob("logs/*")} == {succeeded, running}


def test_the_users_own_files_in_the_cache_folder_stay(store):
    names = ["work/thesis/draft.txt", "work/todo.txt", "work/0123456789ab/commit.txt", "logs/train.log"]
    names += ["blobs/ab/photo.jpg", f"blobs/sha256/{KEY}", f"blobs/bb/{OTHER_KEY}/file", "pins/board.json"]
    theirs = [store.folder / name for name in names]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"version": 1}')
        os.utime(path, (1000, 1000))
    add_blob(store, b"ours")
    store.close()
    assert upkeep.verify(store) == (1, [])
    assert upkeep.collect(store, 0, 0) == Removed(1, len("ours"))
    assert all(path.exists() for path in theirs)


def test_gc_removes_nothing_while_the_records_cannot_be_read(store, three_ages, monkeypatch):
    def refuse(*args, **options):
        raise sqlite3.OperationalError("locking protocol")

    monkeypatch.setattr("enginebuild.store.database.sqlite3.connect", refuse)
    with pytest.raises(Error, match="nothing was removed"):
        upkeep.collect(store, None, None)
    assert blobs_left(store) == {"old", "middle", "new"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077], ids=oct)
def test_all_in_the_cache_honours_the_umask(store, umask):
    before = os.umask(umask)
    try:
        store.keep(KEY, add_result(store, b"engine"))
        with store.scratch() as folder:
            (folder / "private").touch(0o600)
            store.add(folder / "private")
    finally:
        os.umask(before)
    paths = list(store.folder.rglob("*"))
    assert {"cache.db", "cache.db-wal", "cache.db-shm"} <= {path.name for path in paths}
    assert list(store.folder.glob("locks/*"))
    for path in paths:
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_verify_removes_the_damaged(store, three_ages):
    damaged = digest_of(content("old"))
    flip_a_bit(store.blob(damaged))
    assert upkeep.verify(store) == (3, [damaged])
    assert blobs_left(store) == {"middle", "new"}


def test_info(store, three_ages):
    store.pin(KEY, add_result(store, content("new")))
    assert upkeep.info(store) == {"folder": str(store.folder), "files": 3, "size": 300, "steps": 3, "pins": 1}
