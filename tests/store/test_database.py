"""The database never gives a wrong value and never raises. These tests also hold diskcache to its private table."""

import contextlib
import sqlite3

import diskcache
import pytest

from enginebuild.store.database import Database


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def database(folder, warnings):
    with contextlib.closing(Database(folder, warnings.append)) as database:
        yield database


@pytest.mark.parametrize("value", [{"a": [1, 2.5, None, "é"]}, "x" * 100_000], ids=["nested", "large"])
def test_what_diskcache_writes_our_queries_read(database, value, warnings):
    database.set("name", "replaced")
    database.set("name", value)
    assert database.get("name") == value
    database.delete("name")
    assert database.get("name") is None
    assert not warnings


def test_names_by_folder_and_by_prefix(database):
    for name in ("a", "a/1", "a/b/2", "a.b/3", "a0", "ab/4"):
        database.set(name, name.upper())
    assert database.under("a") == {"a/1": "A/1", "a/b/2": "A/B/2"}
    assert sorted(database.names("a/")) == ["a/1", "a/b/2"]


def test_a_name_need_not_be_valid_unicode(database):
    database.set("caf\udce9", 1)
    assert database.get("caf\udce9") == 1


def test_a_flipped_bit_is_a_miss(database, folder):
    database.set("harmed", "value-0")
    database.set("sound", "other")
    database.close()
    content = (folder / "cache.db").read_bytes()
    assert b"value-0" in content
    (folder / "cache.db").write_bytes(content.replace(b"value-0", b"value-1"))
    assert database.get("harmed") is None
    assert database.get("sound") == "other"


def test_a_value_under_another_name_is_a_miss(database, folder):
    database.set("first", 1)
    with contextlib.closing(sqlite3.connect(folder / "cache.db", isolation_level=None)) as connection:
        connection.execute("UPDATE Cache SET key = 'second'")
    assert database.names("second") == ["second"]
    assert database.get("second") is None


def test_nothing_is_unpickled(database, folder):
    with diskcache.Cache(str(folder)) as cache:
        cache["name"] = {"pickled": True}
    assert database.get("name") is None


@pytest.mark.parametrize("first_use", [lambda d: d.get("name"), lambda d: d.set("new", 0)], ids=["read", "write"])
def test_a_corrupt_file_is_one_warning_and_a_fresh_start(database, folder, warnings, first_use):
    database.set("name", 1)
    database.close()
    (folder / "cache.db").write_bytes(b"not a database" * 1000)
    first_use(database)
    assert database.get("name") is None
    database.set("name", 2)
    assert database.get("name") == 2
    assert len(warnings) == 1
    assert "starts afresh" in warnings[0]
    (aside,) = folder.parent.glob("records.corrupt-*")
    assert (aside / "cache.db").read_bytes() == b"not a database" * 1000


@pytest.mark.parametrize(
    ("message", "is_corrupt"),
    [("locking protocol", False), ("out of memory", False), ("database disk image is malformed", True)],
)
def test_without_error_codes_only_corruption_costs_the_records(database, warnings, monkeypatch, message, is_corrupt):
    """An error that SQLite did not raise has no code, as on Python 3.10."""

    def fail(*args, **options):
        raise sqlite3.OperationalError(message)

    database.set("name", 1)
    database.close()
    with monkeypatch.context() as patch:
        patch.setattr("enginebuild.store.database.sqlite3.connect", fail)
        assert database.get("name") is None
        database.set("other", 2)
    assert database.get("name") == (None if is_corrupt else 1)
    assert len(warnings) == 1
    assert message in warnings[0]


def test_a_database_that_stays_locked_is_one_warning(database, folder, warnings, monkeypatch):
    monkeypatch.setattr("enginebuild.store.database._BUSY_SECONDS", 0.01)
    database.set("name", 1)
    with contextlib.closing(sqlite3.connect(folder / "cache.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        database.set("name", 2)
        database.delete("name")
    assert database.get("name") == 1
    assert len(warnings) == 1
    assert "database is locked" in warnings[0]


def test_a_folder_that_cannot_be_made_is_one_warning(database, folder, warnings):
    folder.write_text("a file is in the way")
    database.set("first", 1)
    database.set("second", 2)
    assert database.get("first") is None
    assert len(warnings) == 1
    assert "can't use the cache's database" in warnings[0]
    assert folder.read_text() == "a file is in the way"


def test_a_database_that_another_build_is_still_making_is_left_alone(database, folder, warnings):
    folder.mkdir()
    (folder / "cache.db").touch()
    assert database.get("name") is None
    assert (folder / "cache.db").exists()
    assert not warnings
