"""SQLite databases as inputs. One step opens them in every way that it can; each test edits one."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.models import hooked

ONNX = ("--until", "onnx", "--no-check")
READ = [
    "import pathlib, shutil, sqlite3, tempfile",
    "def k(db, table='t'): return db.execute(f'select k from {table}').fetchone()[0]",
    "memory = sqlite3.connect(':memory:')",
    "memory.execute(\"attach 'attached.db' as a\")",
    "memory.execute('attach database ? as b', ['bound.db'])",
    "total = k(memory, 'a.t') + k(memory, 'b.t') + k(sqlite3.connect('wal.db')) + k(sqlite3.connect('link.db'))",
    "total += k(sqlite3.connect('file:uri.db?mode=ro', uri=True))",
    "total += k(sqlite3.dbapi2.connect(pathlib.Path('a b%.db').absolute().as_uri(), uri=True))",
    "graph.nodes[0].inputs[1].values = graph.nodes[0].inputs[1].values * total",
]
NAMES = ["attached.db", "bound.db", "wal.db", "link.db", "uri.db", "a b%.db"]


def database(path, mode="wal"):
    """A connection to a new database. While it is open, commits stay in the log."""
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(f"pragma synchronous=off; pragma journal_mode={mode}; create table t as select 3 as k")
    return connection


def reasons(project):
    return project.make("-n", *ONNX).steps["prepare:m"]["reasons"]


def test_every_way_to_open_a_database_is_seen_and_a_checkpoint_is_no_change(project, tmp_path):
    hooked(project, READ)
    (project / "link.db").symlink_to("linked.db")
    writers = [database(project / name, "delete" if name == "uri.db" else "wal") for name in NAMES]
    project.run("lock", *ONNX)
    project.clone(tmp_path / "with logs").run("lock", "--check", *ONNX)
    before = project.digest("build/m/m.fp32.onnx")

    for writer in writers:
        writer.execute("update t set k = 7")
    files = {name: project.digest(name) for name in ("wal.db", "wal.db-wal")}
    assert sorted(reasons(project)) == sorted(f"{name} changed" for name in NAMES)
    assert "wal.db changed" in project.run("lock", "--check", *ONNX, code=1).text
    assert files == {name: project.digest(name) for name in files}
    project.run("lock", *ONNX)
    assert project.digest("build/m/m.fp32.onnx") != before

    for writer in writers:
        writer.close()
    assert not list(project.root.glob("*-wal"))
    project.run("make", "-q", *ONNX)
    project.clone(tmp_path / "clone", tmp_path / "other cache").run("lock", "--check", *ONNX)


def test_a_readers_own_log_checkpoint_and_writes_are_no_edit(project, tmp_path):
    body = [
        "import sqlite3",
        "left = sqlite3.connect('data/left.db')",
        "left.execute('select k from t').fetchall()",
        "left.close()",  # the last connection runs the checkpoint, and removes the log
        "os.listdir('data')",
        "sqlite3.connect('file:data/read.db?mode=ro', uri=True).execute('select k from t').fetchall()",
        "sqlite3.connect('data/runs.db', isolation_level=None).execute('insert into t values (1)')",
    ]
    (hooked(project, body) / "data").mkdir()
    with closing(database(tmp_path / "left.db")):
        for name in ("left.db", "left.db-wal"):
            shutil.copy(tmp_path / name, project / "data")
    for name in ("read.db", "runs.db"):
        database(project / "data" / name).close()
    assert "starts again" not in project.make(*ONNX).err
    assert "left.db-wal" not in os.listdir(project / "data")
    project.run("make", "-q", *ONNX)


@pytest.mark.parametrize("deps", [[], ["data"]], ids=["discovered", "declared"])
@pytest.mark.plain
def test_a_commit_to_the_log_while_the_step_runs_starts_it_again(project, deps):
    commit = "import sqlite3; sqlite3.connect('data/a.db', isolation_level=None).execute('update t set k=7 where k=3')"
    body = [
        "import sqlite3, subprocess",
        "print('k is', *sqlite3.connect('data/a.db').execute('select k from t').fetchone())",
        f"subprocess.run([sys.executable, '-c', {commit!r}], check=True)",
    ]
    (hooked(project, body, deps=deps) / "data").mkdir()
    with closing(database(project / "data/a.db")):
        assert project.make(*ONNX).err.count("starts again") == 1
        assert "k is 7" in project.run("log", "prepare:m").out
    project.run("make", "-q", *ONNX)


def test_code_that_reads_the_file_without_its_log_runs_again_after_a_checkpoint(project):
    hooked(project, ["open('a.db', 'rb').read()"])
    with closing(database(project / "a.db")):
        project.make(*ONNX)
    assert reasons(project) == ["a.db changed"]
