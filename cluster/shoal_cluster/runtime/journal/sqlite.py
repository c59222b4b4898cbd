"""The journal in a SQLite file. Several processes on one machine may share it.

They take turns by a lock of their own, because SQLite up to 3.51.2 can lose a commit when one connection writes while
another copies the write-ahead log into the file.

It goes on when its disk is full. For that, the file keeps a reserve of free pages, and the write-ahead log keeps its
size, so that a small transaction needs no new block. The file never grows further than its disk allows, because a log
that cannot be copied into the file cannot be reused either.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

from shoal_cluster.core.settings import JOURNAL_BYTES
from shoal_cluster.runtime.journal.engine import MAX_MARGIN_BYTES, JournalError, require_format
from shoal_cluster.runtime.journal.transaction import Space, Transaction, delete_discarded
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.journal import Batch, Results

_APPLICATION_ID = 0x53484F4C
_BUSY_S = 2
_TURN_POLL_S = 0.0005
_WAL_BYTES = 16 * 2**20
_PROBLEMS = {
    sqlite3.SQLITE_FULL: "is full",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_CORRUPT: "is damaged",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not a journal",
    sqlite3.SQLITE_BUSY: "is locked by another process",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened for writing",
}
_RESERVE_BYTES = 2**20
_SPARED_BYTES = 8 * 2**20  # The file leaves this much of its disk to the write-ahead log.
_BYTES_PER_DELETION = 16 * 2**10
_SHARES = (1, 1, 1 / 16, 1 / 256)  # How much of its time, its records and its answers each attempt at a batch keeps.


class _Full(JournalError):
    """A transaction did not fit, and was rolled back."""


class SqliteEngine:
    """Applies each batch in one transaction. With `durable`, a commit waits for the disk."""

    def __init__(
        self,
        path: str,
        *,
        durable: bool,
        wall: Callable[[], float] = time.time,
        max_log_bytes: int = JOURNAL_BYTES,
        max_server_tick_ms: int = j.MAX_TICK_MS,
    ) -> None:
        self.location = path
        self.generation = 0
        self.progressed: Callable[[], None] = lambda: None
        self._max_server_tick_ms = max_server_tick_ms
        self._lock: int | None = None
        """The descriptor of the file whose lock gives it its turn."""
        self._durable = durable
        self._wall = wall
        self._max_log_bytes = max_log_bytes
        self._database: sqlite3.Connection | None = None
        self._page_bytes = 0
        self._real_path = path

    def execute(self, batch: Batch) -> Results:
        with self._turn():
            for share in _SHARES[:-1]:
                with contextlib.suppress(_Full):
                    return self._attempt(batch, share)
            return self._attempt(batch, _SHARES[-1])

    def models(self) -> dict[str, int]:
        with self._turn(), self._transaction() as database:
            return dict(database.execute("SELECT name, ? - wall FROM models", (int(self._wall() * 1e3),)))

    def delete(self, model: str) -> None:
        with self._turn():
            self._delete(model)
            self._delete_discarded()

    def follow_loss(self, generation: int) -> None:
        """A file loses no write, and shares a journal only with other files."""

    def _delete(self, model: str) -> None:
        with self._transaction() as database:
            of_model = "model = (SELECT id FROM models WHERE name = ?)"
            database.execute(f"UPDATE sequences SET reason = 'unloaded' WHERE {of_model}", (model,))
            for table in ("sequences", "keys", "notes"):
                database.execute(f"DELETE FROM {table} WHERE {of_model}", (model,))
            database.execute("DELETE FROM models WHERE name = ?", (model,))
            of_server = "SELECT 1 FROM models m WHERE m.name >= servers.name || '/' AND m.name < servers.name || '0'"
            database.execute(f"DELETE FROM servers WHERE NOT EXISTS ({of_server})")

    def describe(self) -> tuple[int, str]:
        files = [Path(self.location + suffix) for suffix in ("", "-wal")]
        survives = "a crash of any process" + (" or of its machine" if self._durable else ", but ends with the server")
        return sum(file.stat().st_size for file in files if file.exists()), survives

    def close(self) -> None:
        self._close_database()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _close_database(self) -> None:
        """SQLite copies the log as it closes only if no other connection is open."""
        if self._database:
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self.location == ":memory:" or not self._durable:  # No other server knows a temporary file.
            yield
            return
        lock, deadline = self._open_lock(), time.monotonic() + _BUSY_S
        while not _try_to_lock(lock):
            if time.monotonic() > deadline:
                raise JournalError(f"at {self.location} {_PROBLEMS[sqlite3.SQLITE_BUSY]}")
            time.sleep(_TURN_POLL_S)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

    def _open_lock(self) -> int:
        """It is not the journal's own file, because closing any descriptor of that would drop SQLite's locks."""
        if self._lock is None:
            try:
                path = Path(f"{os.path.realpath(self.location)}-lock")
                path.parent.mkdir(parents=True, exist_ok=True)
                self._lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            except OSError as error:
                raise JournalError(f"at {self.location} {_PROBLEMS[sqlite3.SQLITE_CANTOPEN]}: {error}") from None
        return self._lock

    def _attempt(self, batch: Batch, share: float) -> Results:
        with self._transaction() as database:
            self._restore_reserve(database)
            pages = _pragma(database, "page_count")
            space, max_payload = self._measure(database, pages, share)
            results = Transaction(database, j.trimmed(batch, max_payload), int(self._wall() * 1e3), space).apply()
            is_tidy = delete_discarded(database, space.max_deletions)
            has_grown = _pragma(database, "page_count") > pages
        if has_grown:  # The file takes its new blocks now, while the disk is known to have them.
            with contextlib.suppress(sqlite3.Error):
                database.execute("PRAGMA wal_checkpoint(PASSIVE)")
        if not is_tidy:
            self._delete_discarded()
        return results

    def _measure(self, database: sqlite3.Connection, pages: int, share: float) -> tuple[Space, int]:
        """Returns the space for a transaction, and how many bytes of records and answers it can write."""
        disk_bytes, wal_bytes = self._disk()
        growth = max(disk_bytes - _SPARED_BYTES, 0) // 2  # A new page is written to the log and then to the file.
        database.execute(f"PRAGMA max_page_count = {min(pages + growth // self._page_bytes, 2**30)}")
        free_bytes = self._free_bytes(database) + growth - _RESERVE_BYTES
        margin_bytes = min((pages * self._page_bytes + growth) // 8, MAX_MARGIN_BYTES)
        writable = int(share * min(wal_bytes // 2 + disk_bytes // 2, j.MAX_BATCH_BYTES))
        deletions = writable // _BYTES_PER_DELETION + 1
        ticks = int(share * j.MAX_TICK_MS), self._max_server_tick_ms
        return Space(self._max_log_bytes, free_bytes, margin_bytes, deletions, *ticks), writable

    def _disk(self) -> tuple[int, int]:
        """Returns the free bytes of the disk, and the size of the write-ahead log."""
        if self.location == ":memory:":
            return 2**40, _WAL_BYTES
        wal = f"{self._real_path}-wal"
        return shutil.disk_usage(wal).free, os.stat(wal).st_size

    def _free_bytes(self, database: sqlite3.Connection) -> int:
        return _pragma(database, "freelist_count") * self._page_bytes

    def _restore_reserve(self, database: sqlite3.Connection) -> None:
        """Writes and deletes a large record, which leaves both files with blocks that are theirs."""
        if self.location == ":memory:":
            return
        disk_bytes, wal_bytes = self._disk()
        if min(self._free_bytes(database), wal_bytes) >= _RESERVE_BYTES or disk_bytes < 6 * _RESERVE_BYTES:
            return
        database.executescript(
            f"""PRAGMA max_page_count = {2**30};
            BEGIN IMMEDIATE;
            INSERT OR IGNORE INTO discarded VALUES (0);
            INSERT INTO records VALUES (NULL, 0, zeroblob({2 * _RESERVE_BYTES}));
            COMMIT;
            DELETE FROM records WHERE log = 0;
            PRAGMA wal_checkpoint(RESTART);
            BEGIN IMMEDIATE;"""
        )

    def _delete_discarded(self) -> None:
        """Frees the pages of discarded logs, in transactions that fit. Whatever is left goes with a later batch."""
        failures, is_done = 0, False
        while not is_done and failures < len(_SHARES):
            try:
                with self._transaction() as database:
                    space, _ = self._measure(database, _pragma(database, "page_count"), _SHARES[failures])
                    is_done = delete_discarded(database, space.max_deletions)
                failures = 0
            except JournalError:
                failures += 1

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            database = self._database or self._open()
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")
        except BaseException as error:
            code = sqlite3.SQLITE_CANTOPEN if isinstance(error, OSError) else getattr(error, "sqlite_errorcode", 0)
            if code == sqlite3.SQLITE_FULL and self._rewind():
                raise _Full(f"at {self.location} is full: {error}") from None
            self._close_database()  # This rolls back, and lets the next batch find a file that has been mended.
            if isinstance(error, JournalError) or not isinstance(error, Exception):
                raise
            problem = _PROBLEMS.get(code & 0xFF, "cannot be used")
            raise JournalError(f"at {self.location} {problem}: {error}") from None

    def _rewind(self) -> bool:
        """Rolls back, and lets the write-ahead log start from its beginning. Closing would give its blocks away."""
        if not self._database or not self._page_bytes:
            return False
        with contextlib.suppress(sqlite3.Error):
            self._database.rollback()
            self._database.execute("PRAGMA wal_checkpoint(RESTART)")
        return not self._database.in_transaction

    def _open(self) -> sqlite3.Connection:
        self._page_bytes = 0  # It is set once the file is ready for use.
        self._real_path = os.path.realpath(self.location)
        if self.location != ":memory:" and not (path := Path(self.location)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # It holds clients' inputs.
        database = self._database = sqlite3.connect(self.location, _BUSY_S, isolation_level=None)
        if self._format(database) < j.JOURNAL_FORMAT:
            database.execute("BEGIN IMMEDIATE")
            for version in range(self._format(database) + 1, j.JOURNAL_FORMAT + 1):  # Another process may be ahead.
                for statement in _statements(f"format{version}.sql"):
                    database.execute(statement)
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {j.JOURNAL_FORMAT}")
            database.execute("COMMIT")
        database.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if self._durable else 'OFF'}; "
            f"PRAGMA journal_size_limit = {_WAL_BYTES}; PRAGMA secure_delete = FAST;"
        )
        self._page_bytes = _pragma(database, "page_size")
        return database

    def _format(self, database: sqlite3.Connection) -> int:
        """Returns the file's format, or 0 if it is new."""
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return 0
        if _pragma(database, "application_id") != _APPLICATION_ID:
            raise JournalError(f"at {self.location} is some other database; give --journal a new file")
        found = _pragma(database, "user_version")
        require_format(found, self.location)
        return found


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def _statements(script: str) -> Iterator[str]:
    """Splits a script, because `executescript` would commit the transaction first."""
    statement = ""
    for line in resources.files(__package__).joinpath(script).read_text().splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
