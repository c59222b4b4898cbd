"""The journal in a SQLite file. Several processes on one machine may share it."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from shoal_cluster.runtime.journal.engine import JournalError, require_format
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.journal import KEPT_STEPS, KEY_BYTES, Batch, Results

_APPLICATION_ID = 0x53484F4C
_BUSY_S = 2
_WAL_BYTES = 16 * 2**20
_PROBLEMS = {
    sqlite3.SQLITE_FULL: "is full",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_CORRUPT: "is damaged",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not a journal",
    sqlite3.SQLITE_BUSY: "is locked by another process",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened for writing",
}
_IS_KEPT = f"""EXISTS (
    SELECT 1 FROM sequences s WHERE s.id = keys.sequence AND s.reason = '' AND s.started
    AND keys.step >= s.started AND keys.step > s.steps - {KEPT_STEPS} AND s.scope = keys.scope)"""
_KEY_COLUMNS = "sequence, step, holder, lease, expires, due, counted, fingerprint, applied, answer"
_PUT_KEY = f"""INSERT INTO keys VALUES ({", ".join("?" * 13)}) ON CONFLICT (model, scope, key) DO UPDATE
    SET ({_KEY_COLUMNS}) = ({", ".join("excluded." + name for name in _KEY_COLUMNS.split(", "))})"""


class SqliteEngine:
    """Applies each batch in one transaction. With `durable`, a commit waits for the disk."""

    def __init__(self, path: str, *, durable: bool, wall: Callable[[], float] = time.time) -> None:
        self.location = path
        self._durable = durable
        self._wall = wall
        self._database: sqlite3.Connection | None = None

    def execute(self, batch: Batch) -> Results:
        with self._transaction() as database:
            transaction = _Transaction(database, batch, int(self._wall() * 1e3))
            results = [_APPLY[type(operation)](transaction, operation) for operation in batch.operations]
            return Results(batch.model, batch.number, results, transaction.finish(), crowded=False)

    def models(self) -> dict[str, int]:
        with self._transaction() as database:
            return dict(database.execute("SELECT name, ? - wall FROM models", (int(self._wall() * 1e3),)))

    def delete(self, model: str) -> None:
        with self._transaction() as database:
            of_model = "model = (SELECT id FROM models WHERE name = ?)"
            database.execute(f"UPDATE sequences SET reason = 'unloaded' WHERE {of_model}", (model,))
            for table in ("sequences", "keys", "notes"):
                database.execute(f"DELETE FROM {table} WHERE {of_model}", (model,))
            database.execute("DELETE FROM models WHERE name = ?", (model,))

    def describe(self) -> tuple[int, str]:
        files = [Path(self.location + suffix) for suffix in ("", "-wal")]
        survives = "a crash of any process" + (" or of its machine" if self._durable else ", but ends with the server")
        return sum(file.stat().st_size for file in files if file.exists()), survives

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            database = self._database or self._open()
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")
        except BaseException as error:
            self.close()  # This rolls back, and lets the next batch find a file that has been mended.
            if not isinstance(error, sqlite3.Error | OSError):
                raise
            code = sqlite3.SQLITE_CANTOPEN if isinstance(error, OSError) else getattr(error, "sqlite_errorcode", 0)
            problem = _PROBLEMS.get(code & 0xFF, "cannot be used")
            raise JournalError(f"at {self.location} {problem}: {error}") from None

    def _open(self) -> sqlite3.Connection:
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
        return database

    def _format(self, database: sqlite3.Connection) -> int:
        """Returns the file's format, or 0 if it is new."""
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return 0
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise JournalError(f"at {self.location} is some other database; give --journal a new file")
        found: int = database.execute("PRAGMA user_version").fetchone()[0]
        require_format(found, self.location)
        return found


def _statements(script: str) -> Iterator[str]:
    """Splits a script, because `executescript` would commit the transaction first."""
    statement = ""
    for line in resources.files(__package__).joinpath(script).read_text().splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


class _Stored(NamedTuple):
    """A row of the table of sequences."""

    id: int
    pin: int
    token: str
    holder: str
    position: int
    steps: int
    started: int
    recoverable: int
    reason: str
    expires: int
    number: int
    strikes: int
    calling: int | None
    ends: int
    log: int
    dropped: int


_ROW = f"SELECT {', '.join(_Stored._fields)} FROM sequences"


class _Transaction:
    """One batch's operations. It first advances the model's clock, and deletes what has expired."""

    def __init__(self, database: sqlite3.Connection, batch: Batch, wall: int) -> None:
        self._run = run = database.execute
        self._batch = batch
        self._first_position = wall * 10  # No sequence is written ten times in a millisecond.
        run("INSERT OR IGNORE INTO models (name, wall) VALUES (?, ?)", (batch.model, wall))
        model, clock, last = run("SELECT id, now, wall FROM models WHERE name = ?", (batch.model,)).fetchone()
        self._model, self._now = at = model, clock + min(max(wall - last, 0), j.MAX_TICK_MS)
        # A shortened window makes new keys due before those that were last evicted.
        changes = "now = ?2, wall = ?3, evicted = min(evicted, ?2 + ?4)"
        run(f"UPDATE models SET {changes} WHERE id = ?1", (*at, wall, batch.window_ms))
        due = "model = ?1 AND due <= ?2"
        if self._now > clock:
            run(f"UPDATE sequences SET reason = 'expired', due = ?2 WHERE {due} AND reason = '' AND expires <= ?2", at)
            run(f"UPDATE sequences SET due = expires WHERE {due} AND reason = ''", at)
            run(f"DELETE FROM keys WHERE {due} AND NOT {_IS_KEPT}", at)
            run(f"UPDATE keys SET due = ?2 + ?3, counted = 0 WHERE {due}", (*at, batch.window_ms))

    def finish(self) -> bool:
        """Deletes the oldest answers, tombstones and notes beyond their limits. Returns whether no other key fits."""
        run, model, limit = self._run, self._model, self._batch.max_bytes
        sizes = "SELECT keys, bytes, evicted, tombstones, notes FROM models WHERE id = ?"
        keys, size, evicted, tombstones, notes = run(sizes, (model,)).fetchone()
        if (excess := keys * KEY_BYTES + size - limit) > 0 and size:
            oldest = "SELECT rowid, length(answer), due FROM keys WHERE model = ? AND due >= ? AND length(answer)"
            victims, cursor = [], run(f"{oldest} ORDER BY due", (model, evicted))
            while excess > 0 and (victim := cursor.fetchone()):
                victims.append(victim[0])
                excess, evicted = excess - victim[1], victim[2]
            cursor.close()
            for rowid in victims:
                run("UPDATE keys SET answer = x'' WHERE rowid = ?", (rowid,))
            run("UPDATE models SET evicted = ? WHERE id = ?", (evicted, model))
        if (surplus := tombstones - j.MAX_TOMBSTONES) > 0:
            oldest = "SELECT id FROM sequences WHERE model = ? AND reason != '' ORDER BY due LIMIT ?"
            run(f"DELETE FROM sequences WHERE id IN ({oldest})", (model, surplus))
            run("UPDATE models SET tombstones = ? WHERE id = ?", (j.MAX_TOMBSTONES, model))
        if (surplus := notes - j.MAX_NOTES) > 0:
            oldest = "SELECT id FROM notes WHERE model = ? ORDER BY id LIMIT ?"
            run(f"DELETE FROM notes WHERE id IN ({oldest})", (model, surplus))
        return bool((keys + 1) * KEY_BYTES > limit)

    def lookup(self, op: j.Lookup) -> j.Found:
        run, scope = self._run, (self._model, op.scope)
        if op.position:
            self._current(op.scope, op.pin, op.position)
        if op.touch:
            run("UPDATE sequences SET expires = ? + ttl WHERE model = ? AND scope = ?", (self._now, *scope))
        rows = list(map(_Stored._make, run(f"{_ROW} WHERE model = ? AND scope = ? ORDER BY pin", scope)))
        found = None
        if op.callable and rows:
            wanted = (rows[0].id, op.callable)
            found = run("SELECT data FROM callables WHERE sequence = ? AND handle = ?", wanted).fetchone()
        receipt = self._receipt(op.scope, op.key)[0] if op.key else None
        note = self._note(op.scope) if op.note else b""
        return j.Found(list(map(self._describe, rows)), receipt, found[0] if found else b"", note, self._now)

    def claim(self, op: j.Claim) -> j.Claimed | bool:
        run, row, expires = self._run, self._current(op.scope, op.pin, op.position), self._now + op.ttl_ms
        is_open = bool(row and not row.reason)
        if not (row and is_open and row.token == op.token):
            if (row.token if row else "") != op.expected or is_open == op.fresh:
                return False
            sessions = "SELECT count(*) FROM sequences WHERE model = ? AND reason = '' AND session"
            if op.max_sessions and run(sessions, (self._model,)).fetchone()[0] >= op.max_sessions:
                return False
            row = row or self._insert(op.scope, op.pin, "unknown")
            if op.fresh:
                position = max(row.position + 1, self._first_position)
                changes = "reason = '', position = ?1, steps = ?1, started = 0, recoverable = 1, session = ?2, "
                changes += "number = 0, strikes = 0, calling = NULL, ends = 0, dropped = 0"
                run(f"UPDATE sequences SET {changes} WHERE id = ?3", (position, op.max_sessions > 0, row.id))
            changes = "token = ?1, holder = ?2, ttl = ?3, expires = ?4, due = ?4"
            run(f"UPDATE sequences SET {changes} WHERE id = ?5", (op.token, op.holder, op.ttl_ms, expires, row.id))
            row = self._read(row.id)
        records = run("SELECT data FROM records WHERE sequence = ? ORDER BY id", (row.id,))
        keys = run("SELECT key FROM keys WHERE model = ? AND scope = ?", (self._model, op.scope))
        return j.Claimed(self._describe(row), [data for (data,) in records], [key for (key,) in keys])

    def write(self, op: j.Write) -> bool:
        run, now = self._run, self._now
        row = self._current(op.scope, op.pin, op.position) or self._insert(op.scope, op.pin, "lost")
        if row.token != op.token or row.reason or row.position != op.position:
            return row.token == op.token and row.position - row.ends == op.position + 1  # It is a resend.
        step = row.steps + op.is_step
        started = step if op.starts else row.started
        number, calling = (op.number, None) if op.is_step else (row.number, row.calling)
        if op.calls and not op.is_step and calling is None:
            calling = now
        log = len(op.record) + (0 if op.truncate else row.log)
        run(
            "UPDATE sequences SET position = position + 1, steps = ?, started = ?, recoverable = ?, expires = ? + ttl, "
            "number = ?, strikes = ?, calling = ?, log = ? WHERE id = ?",
            (step, started, op.recoverable, now, number, op.strikes, calling, log, row.id),
        )
        if op.truncate:
            run("DELETE FROM records WHERE sequence = ?", (row.id,))
        if op.record:
            run("INSERT INTO records (sequence, data) VALUES (?, ?)", (row.id, op.record))
        if op.key:
            expires, receipt = now + self._batch.window_ms, (op.counted, op.fingerprint, 1, op.answer)
            run(_PUT_KEY, (self._model, op.scope, op.key, row.id, step, "", 0, expires, expires, *receipt))
        if op.reason:
            self._end(row, op.reason)
        return True

    def end(self, op: j.End) -> bool:
        row = self._current(op.scope, op.pin, op.position)
        if ((row.token, row.position) if row else ("", 0)) != (op.token, op.position):
            if not row or not row.ends or row.token != op.token:
                return False
            return row.position == op.position + 1 or not (op.token or op.position)  # It is a resend.
        row = row or self._insert(op.scope, op.pin, op.reason)
        self._run("UPDATE sequences SET position = position + 1, ends = ends + 1 WHERE id = ?", (row.id,))
        self._end(row, op.reason)
        return True

    def keep(self, op: j.Keep) -> j.Receipt | bool:
        (old, holder), now, key = self._receipt(op.scope, op.key), self._now, (self._model, op.scope, op.key)
        if old and holder != op.holder:
            if old.fingerprint != op.fingerprint or old.applied or (old.leased and not op.answer):
                return old
        elif not old and not op.answer and op.lease_ms:
            keys = self._run("SELECT keys FROM models WHERE id = ?", (self._model,)).fetchone()[0]
            if (keys + 1) * KEY_BYTES > self._batch.max_bytes:
                return False
        if not op.answer and not op.lease_ms:
            self._run("DELETE FROM keys WHERE model = ? AND scope = ? AND key = ?", key)
            return True
        expires = now + self._batch.window_ms + (0 if op.answer else op.lease_ms)
        lease = (op.holder, now + op.lease_ms) if op.lease_ms else ("", 0)  # A settled answer has no holder.
        receipt = (1, op.fingerprint, bool(op.answer), op.answer)
        self._run(_PUT_KEY, (*key, 0, old.step if old else now, *lease, expires, expires, *receipt))
        return True

    def set_callable(self, op: j.SetCallable) -> bool:
        if not (row := self._current(op.scope, 0, 0)) or row.reason:
            return False
        self._run("DELETE FROM callables WHERE sequence = ? AND handle = ?", (row.id, op.handle))
        if self._run("SELECT count(*) FROM callables WHERE sequence = ?", (row.id,)).fetchone()[0] >= j.MAX_CALLABLES:
            return not op.data
        if op.data:
            self._run("INSERT INTO callables VALUES (?, ?, ?)", (row.id, op.handle, op.data))
        return True

    def note(self, op: j.Note) -> bool:
        if (old := self._note(op.scope)) != op.expected:
            return old == op.data
        self._run("DELETE FROM notes WHERE model = ? AND scope = ?", (self._model, op.scope))
        if op.data:
            self._run("INSERT INTO notes VALUES (NULL, ?, ?, ?)", (self._model, op.scope, op.data))
        return True

    def census(self, op: j.Census) -> j.Population:
        run, model = self._run, self._model
        if op.unload:
            own = "model = ?1 AND reason = '' AND substr(holder, 1, length(?3)) = ?3"
            run(f"UPDATE sequences SET reason = 'unloaded', due = ?2 WHERE {own}", (model, self._now, f"{op.unload}/"))
        rows = run("SELECT holder, count(*) FROM sequences WHERE model = ? AND reason = '' GROUP BY holder", (model,))
        return j.Population(dict(rows), bool(run("SELECT 1 FROM keys WHERE model = ? LIMIT 1", (model,)).fetchone()))

    def _current(self, scope: bytes, pin: int, position: int) -> _Stored | None:
        """Reads a row. If it is open and behind `position`, the journal has rolled back and the sequence is lost."""
        fields = self._run(f"{_ROW} WHERE model = ? AND scope = ? AND pin = ?", (self._model, scope, pin)).fetchone()
        row = _Stored._make(fields) if fields else None
        if row and not row.reason and row.position < position:
            self._end(row, "lost")
            return row._replace(reason="lost")
        return row

    def _insert(self, scope: bytes, pin: int, reason: str) -> _Stored:
        values = (self._model, scope, pin, self._first_position, reason, self._now)
        blank = "NULL, ?, ?, ?, '', '', ?, 0, 0, 1, ?, 0, 0, 0, ?, 0, 0, NULL, 0, 0, 0"
        return self._read(self._run(f"INSERT INTO sequences VALUES ({blank})", values).lastrowid or 0)

    def _read(self, row_id: int) -> _Stored:
        return _Stored._make(self._run(f"{_ROW} WHERE id = ?", (row_id,)).fetchone())

    def _note(self, scope: bytes) -> bytes:
        found = self._run("SELECT data FROM notes WHERE model = ? AND scope = ?", (self._model, scope)).fetchone()
        return found[0] if found else b""

    def _end(self, row: _Stored, reason: str) -> None:
        self._run("UPDATE sequences SET reason = ?, due = ? WHERE id = ?", (reason, self._now, row.id))

    def _receipt(self, scope: bytes, key: bytes) -> tuple[j.Receipt | None, str]:
        found = self._run(
            "SELECT fingerprint, applied, answer, lease > ?4, step, holder FROM keys "
            f"WHERE model = ?1 AND scope = ?2 AND key = ?3 AND (expires > ?4 OR {_IS_KEPT})",
            (self._model, scope, key, self._now),
        ).fetchone()
        if not found:
            return None, ""
        fingerprint, applied, answer, leased, step, holder = found
        return j.Receipt(fingerprint, bool(applied), answer, bool(leased), step), holder

    def _describe(self, row: _Stored) -> j.Row:
        remaining_ms = 0 if row.reason else row.expires - self._now
        state = (bool(row.started), bool(row.recoverable), row.reason, remaining_ms)
        calling_ms = None if row.calling is None else self._now - row.calling
        progress = (row.steps, row.started, row.number, row.strikes)
        return j.Row(row.pin, row.token, row.holder, row.position, *state, *progress, calling_ms=calling_ms)


_APPLY: dict[type, Callable[[_Transaction, Any], j.Result]] = {
    j.Lookup: _Transaction.lookup,
    j.Claim: _Transaction.claim,
    j.Write: _Transaction.write,
    j.End: _Transaction.end,
    j.Keep: _Transaction.keep,
    j.SetCallable: _Transaction.set_callable,
    j.Note: _Transaction.note,
    j.Census: _Transaction.census,
}
