"""The SQLite engine's file, and what it says when that cannot be used."""

import contextlib
import sqlite3
import stat

import pytest

from shoal_cluster.runtime.journal import sqlite as sqlite_module
from shoal_cluster.runtime.journal.engine import JournalError
from shoal_cluster.sequences import journal as j


@pytest.fixture
def path(sqlite, tmp_path):
    """The closed file of the `sqlite` journal, which has one sequence."""
    sqlite.claim("a")
    sqlite.write(b"key", record=b"step")
    sqlite.engine.close()
    return tmp_path / "journal"


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def complaint(journal, operation=None):
    with pytest.raises(JournalError) as raised:
        journal.do(operation or j.Lookup(b"s"))
    assert str(raised.value).startswith(f"at {journal.engine.location} ")
    return str(raised.value)


def test_a_new_journal_makes_its_folder_and_only_its_owner_can_read_it(drive, tmp_path):
    journal = drive(tmp_path / "new/folder/journal", durable=True)
    journal.claim("a")
    files = list((tmp_path / "new/folder").iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    size, survives = journal.engine.describe()
    assert 0 < size <= sum(file.stat().st_size for file in files) and "of its machine" in survives


def test_two_engines_on_one_file_fence_each_other(sqlite, drive, path):
    late = sqlite.step()
    assert drive(path).claim("b").records == [b"step"]
    assert sqlite.do(late) is False


def test_a_copy_of_the_files_of_a_running_journal_has_every_commit(sqlite, drive, tmp_path):
    """This is what a killed process leaves behind."""
    sqlite.claim("a")
    sqlite.write(record=b"step")
    for suffix in ("", "-wal"):
        (tmp_path / f"copy{suffix}").write_bytes((tmp_path / f"journal{suffix}").read_bytes())
    assert drive(tmp_path / "copy").claim("b").records == [b"step"]


def test_a_file_that_is_restored_from_an_older_copy_loses_the_sequences_that_went_on(sqlite, path):
    older = path.read_bytes()
    sqlite.write()
    next_step = sqlite.step()
    sqlite.engine.close()
    path.write_bytes(older)
    assert sqlite.do(next_step) is False and sqlite.row().reason == "lost"


def test_a_read_only_file_is_named(sqlite, path):
    with path.open("r+b") as file:  # Permissions do not bind root, but this byte of the header does.
        file.seek(18)
        file.write(b"\3")
    assert "is read-only" in complaint(sqlite)


@pytest.mark.parametrize("intact_bytes", [0, 4096], ids=["its header", "its tables"])
def test_a_damaged_file_is_named_and_is_used_again_once_it_is_mended(sqlite, path, intact_bytes):
    good = path.read_bytes()
    path.write_bytes(good[:intact_bytes].ljust(len(good), b"\xa5"))
    assert "is damaged" in complaint(sqlite)
    path.write_bytes(good)
    assert sqlite.claim("b").records == [b"step"]


def test_some_other_database_is_refused_and_left_as_it_is(drive, tmp_path):
    run_sql(other := tmp_path / "other", "CREATE TABLE models (name); INSERT INTO models VALUES ('mine');")
    before = other.read_bytes()
    assert "some other database; give --journal a new file" in complaint(drive(other))
    assert other.read_bytes() == before


def test_a_newer_format_is_refused_and_left_as_it_is(sqlite, path):
    run_sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    assert f"format version 99, but this release of Shoal reads version {j.JOURNAL_FORMAT}" in complaint(sqlite)
    assert path.read_bytes() == before


def test_a_lock_that_another_process_keeps_is_named(sqlite, path, monkeypatch):
    monkeypatch.setattr(sqlite_module, "_BUSY_S", 0)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "is locked by another process" in complaint(sqlite)
    assert sqlite.row().token == "a"


def test_a_path_that_cannot_be_a_file_is_named(drive, path):
    assert "cannot be opened for writing" in complaint(drive(path.parent))
    assert "cannot be opened for writing" in complaint(drive(path / "journal"))
