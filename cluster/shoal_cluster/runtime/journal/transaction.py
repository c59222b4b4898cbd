"""Applies one batch of operations to the tables of the SQLite journal, by the same rules as journal.lua."""

import sqlite3
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.answers import DERIVED_KEY
from shoal_cluster.sequences.journal import KEPT_STEPS, KEY_BYTES, Batch, Results

_IS_KEPT = f"""EXISTS (
    SELECT 1 FROM sequences s WHERE s.id = keys.sequence AND s.reason = '' AND s.started
    AND keys.step >= s.started AND keys.step > s.steps - {KEPT_STEPS} AND s.scope = keys.scope)"""
_KEY_COLUMNS = "sequence, step, holder, lease, expires, due, counted, fingerprint, applied, answer"
_PUT_KEY = f"""INSERT INTO keys VALUES ({", ".join("?" * 13)}) ON CONFLICT (model, scope, key) DO UPDATE
    SET ({_KEY_COLUMNS}) = ({", ".join("excluded." + name for name in _KEY_COLUMNS.split(", "))})"""
# It starts at the wall's time, so that the leases of format 1, which have no date, count as old.
_TICK_SERVER = """INSERT INTO servers VALUES (?1, ?2, ?2) ON CONFLICT (name) DO UPDATE
    SET now = now + min(max(?2 - wall, 0), ?3), wall = ?2"""
_BEGIN = """UPDATE sequences SET start_position = position, began = max(?2, (
    SELECT coalesce(max(began) + 1, 0) FROM sequences other
    WHERE other.model = sequences.model AND other.scope = sequences.scope AND other.id != ?1)) WHERE id = ?1"""
_OF_SERVER = "name >= ?1 || '/' AND name < ?1 || '0'"


class Space(NamedTuple):
    """What a transaction may use."""

    max_log_bytes: int
    free_bytes: int
    """What the store can still take besides its reserve. It is negative while the reserve is in use."""
    margin_bytes: int
    """With less than this free, the store is nearly full."""
    max_deletions: int
    """How many records it may delete."""
    max_tick_ms: int
    max_server_tick_ms: int


def delete_discarded(database: sqlite3.Connection, limit: int) -> bool:
    """Deletes some of the records of discarded logs. Returns whether none is left."""
    if not database.execute("SELECT 1 FROM discarded LIMIT 1").fetchone():
        return True
    some = "SELECT id FROM discarded CROSS JOIN records USING (log) LIMIT ?"
    if database.execute(f"DELETE FROM records WHERE id IN ({some})", (limit,)).rowcount == limit:
        return False
    database.execute("DELETE FROM discarded")
    return True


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
    calling_key: bytes
    calling_fingerprint: bytes
    ends: int
    log: int
    log_id: int
    dropped: int
    ended: int
    began: int
    start_position: int


_ROW = f"SELECT {', '.join(_Stored._fields)} FROM sequences"


class Transaction:
    """One batch's operations. It first advances the model's clock, and deletes what has expired."""

    def __init__(self, database: sqlite3.Connection, batch: Batch, wall: int, space: Space) -> None:
        self._run = run = database.execute
        self._database = database
        self._batch = batch
        self._space = space
        self._free_bytes = space.free_bytes
        self._server = batch.model.partition("/")[0]
        self._wall = wall
        self._first_position = wall * 10  # No sequence is written ten times in a millisecond.
        run("INSERT OR IGNORE INTO models (name, wall) VALUES (?, ?)", (batch.model, wall))
        clocks = "SELECT id, now, wall, behind FROM models WHERE name = ?"
        model, clock, last, was_behind = run(clocks, (batch.model,)).fetchone()
        self._model, self._now = at = model, clock + min(max(wall - last, 0), space.max_tick_ms)
        run(_TICK_SERVER, (self._server, wall, space.max_server_tick_ms))
        (self._server_now,) = run("SELECT now FROM servers WHERE name = ?", (self._server,)).fetchone()
        behind = self._server_now - self._now
        if was_behind is not None and behind > was_behind:
            earlier = "expires = expires - ?2, due = due - ?2 WHERE model = ?1 AND substr(key, 1, 1) = ?3"
            run(f"UPDATE keys SET {earlier}", (model, behind - was_behind, DERIVED_KEY))
            run("UPDATE models SET evicted = evicted - ?2 WHERE id = ?1", (model, behind - was_behind))
        # A shortened window makes new keys due before those that were last evicted.
        changes = "now = ?2, wall = ?3, evicted = min(evicted, ?2 + ?4), behind = ?5"
        run(f"UPDATE models SET {changes} WHERE id = ?1", (*at, wall, batch.window_ms, behind))
        due = "model = ?1 AND due <= ?2"
        if self._now > clock:
            run(f"UPDATE sequences SET reason = 'expired', due = ?2 WHERE {due} AND reason = '' AND expires <= ?2", at)
            run(f"UPDATE sequences SET due = expires WHERE {due} AND reason = ''", at)
            run(f"DELETE FROM keys WHERE {due} AND NOT {_IS_KEPT}", at)
            run(f"UPDATE keys SET due = ?2 + ?3, counted = 0 WHERE {due}", (*at, batch.window_ms))
        self._most_log_bytes = self._log_bytes()

    def apply(self) -> Results:
        batch, space = self._batch, self._space
        results = [_APPLY[type(operation)](self, operation) for operation in batch.operations]
        self._make_room(0, 0)
        full = self._evict()
        crowded = self._free_bytes < space.margin_bytes or self._log_bytes() > 0.9 * space.max_log_bytes
        return Results(batch.model, batch.number, results, full, crowded=crowded)

    def _evict(self) -> bool:
        """Deletes the oldest answers, tombstones and notes beyond their limits. Returns whether no other key fits."""
        run, model, limit = self._run, self._model, self._batch.max_bytes
        sizes = "SELECT keys, bytes, evicted, tombstones, notes FROM models WHERE id = ?"
        keys, size, evicted, tombstones, notes = run(sizes, (model,)).fetchone()
        margin = self._space.margin_bytes
        # Answers give way early, so that they neither crowd the store nor cost a sequence its log.
        excess = max(keys * KEY_BYTES + size - limit, min(2 * margin - self._free_bytes, size - margin // 4))
        if excess > 0 and size:
            oldest = "SELECT rowid, length(answer), due FROM keys WHERE model = ? AND due >= ? AND length(answer)"
            victims, cursor = [], run(f"{oldest} ORDER BY due", (model, evicted))
            while excess > 0 and (victim := cursor.fetchone()):
                victims.append(victim[0])
                excess, evicted = excess - victim[1], victim[2]
                self._free_bytes += victim[1]
            cursor.close()
            for rowid in victims:
                run("UPDATE keys SET answer = x'' WHERE rowid = ?", (rowid,))
            run("UPDATE models SET evicted = ? WHERE id = ?", (evicted, model))
        if (surplus := tombstones - j.MAX_TOMBSTONES) > 0:
            oldest = "SELECT id FROM sequences WHERE model = ? AND reason != '' ORDER BY due LIMIT ?"
            run(f"DELETE FROM sequences WHERE id IN ({oldest})", (model, surplus))
            run("UPDATE models SET tombstones = ? WHERE id = ?", (j.MAX_TOMBSTONES, model))
        if (surplus := notes - j.MAX_NOTES) > 0:
            self._evict_notes(min(surplus, 2 * len(self._batch.operations)))
        return bool((keys + 1) * KEY_BYTES > limit)

    def _evict_notes(self, count: int) -> None:
        """Deletes so many of the oldest notes, but renews those whose scopes have keys."""
        oldest = "SELECT scope, data FROM notes WHERE model = ? ORDER BY id LIMIT ?"
        any_key = "SELECT 1 FROM keys WHERE model = ? AND scope = ? LIMIT 1"
        for scope, data in self._run(oldest, (self._model, count)).fetchall():
            is_needed = self._run(any_key, (self._model, scope)).fetchone()
            self.note(j.Note(scope, data, data if is_needed else b""))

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
        described = list(map(self._describe, rows))
        return j.Found(described, receipt, found[0] if found else b"", note, self._now, self._server_now)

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
                may_be_repeat = row.ends or row.calling is not None
                steps = row.steps if row.steps and may_be_repeat and self._may_count_on(op.scope, row) else position
                changes = "reason = '', position = ?1, steps = ?4, started = 0, recoverable = 1, session = ?2, "
                changes += "number = 0, strikes = 0, ends = 0, dropped = 0"
                if row.calling is not None and not op.stays_calling:
                    self._set_calling(row, None)
                run(f"UPDATE sequences SET {changes} WHERE id = ?3", (position, op.max_sessions > 0, row.id, steps))
                run(_BEGIN, (row.id, self._wall))
            changes = "token = ?1, holder = ?2, ttl = ?3, expires = ?4, due = ?4"
            run(f"UPDATE sequences SET {changes} WHERE id = ?5", (op.token, op.holder, op.ttl_ms, expires, row.id))
            row = self._read(row.id)
        records = run("SELECT data FROM records WHERE log = ? ORDER BY id", (row.log_id,))
        keys = run("SELECT key FROM keys WHERE model = ? AND scope = ?", (self._model, op.scope))
        return j.Claimed(self._describe(row), [data for (data,) in records], [key for (key,) in keys])

    def write(self, op: j.Write) -> bool:
        run, now = self._run, self._now
        row = self._current(op.scope, op.pin, op.position) or self._insert(op.scope, op.pin, "lost")
        if row.token != op.token or row.reason or row.position != op.position:
            return row.token == op.token and row.position - row.ends == op.position + 1  # It is a resend.
        step = row.steps + op.is_step
        started = step if op.starts else row.started
        number = op.number if op.is_step else row.number
        if op.is_step and row.calling is not None:
            self._set_calling(row, None)
        elif op.calls and not op.is_step and row.calling is None:
            self._set_calling(row, self._server_now, op.key, op.fingerprint)
        log = self._log(row, op)
        run(
            "UPDATE sequences SET position = position + 1, steps = ?, started = ?, recoverable = ?, expires = ? + ttl, "
            "number = ?, strikes = ?, log = ?, dropped = ? WHERE id = ?",
            (step, started, op.recoverable, now, number, op.strikes, log or 0, log is None, row.id),
        )
        if op.starts:
            run(_BEGIN, (row.id, self._wall))
        if op.key and not op.calls:
            expires, receipt = now + self._batch.window_ms, (op.counted, op.fingerprint, 1, self._fitting(op.answer))
            run(_PUT_KEY, (self._model, op.scope, op.key, row.id * op.kept, step, "", 0, expires, expires, *receipt))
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
        if op.reason == j.SUPERSEDED:
            self._run(_BEGIN, (row.id, self._wall))
        self._end(row, op.reason)
        return True

    def keep(self, op: j.Keep) -> j.Receipt | bool:
        (old, holder), now, key = self._receipt(op.scope, op.key), self._now, (self._model, op.scope, op.key)
        if 0 < op.leased_ms <= self._server_now - self._batch.window_ms and not (old and old.step == op.leased_ms):
            return old or True
        if old and holder != op.holder:
            needs_lease = op.needs_lease or not (op.answer or op.lease_ms)
            if old.fingerprint != op.fingerprint or old.applied or needs_lease or (old.leased and not op.answer):
                return old
        elif not old and not op.answer and op.lease_ms:
            keys = self._run("SELECT keys FROM models WHERE id = ?", (self._model,)).fetchone()[0]
            if (keys + 1) * KEY_BYTES > self._batch.max_bytes or self._free_bytes < 0:
                return False
        if not op.answer and not op.lease_ms:
            self._run("DELETE FROM keys WHERE model = ? AND scope = ? AND key = ?", key)
            return True
        expires = now + self._batch.window_ms + (0 if op.answer else op.lease_ms)
        lease = (op.holder, now + op.lease_ms) if op.lease_ms else ("", 0)  # A settled answer has no holder.
        receipt = (1, op.fingerprint, bool(op.answer), self._fitting(op.answer))
        leased_ms = old.step if old else op.leased_ms or self._server_now
        self._run(_PUT_KEY, (*key, 0, leased_ms, *lease, expires, expires, *receipt))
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

    def _set_calling(self, row: _Stored, since: int | None, key: bytes = b"", fingerprint: bytes = b"") -> None:
        changes = "calling = ?, calling_key = ?, calling_fingerprint = ?"
        self._run(f"UPDATE sequences SET {changes} WHERE id = ?", (since, key, fingerprint, row.id))

    def _may_count_on(self, scope: bytes, row: _Stored) -> bool:
        """Receipts that another version's sequence wrote since must stay below the new START."""
        latest = self._run("SELECT max(steps) FROM sequences WHERE model = ? AND scope = ?", (self._model, scope))
        return row.calling is not None or row.steps >= latest.fetchone()[0]

    def _log(self, row: _Stored, op: j.Write) -> int | None:
        """Stores a write's record. Returns the size of the row's log, or None if that has been dropped."""
        if op.truncate and row.log:
            # A lone checkpoint, which is the common case, is deleted at once.
            alone = self._run("DELETE FROM records WHERE log = ? AND length(data) = ?", (row.log_id, row.log))
            self._run("UPDATE sequences SET log = 0 WHERE id = ? AND ?", (row.id, alone.rowcount))
            self._free_bytes += row.log
            if not alone.rowcount:
                self._discard(row.id)
        elif row.dropped and not op.truncate:
            return None
        kept, size = 0 if op.truncate else row.log, len(op.record)
        if not size:
            return kept
        if op.record == j.TOO_LARGE or not self._make_room(size, kept + size):
            self._discard(row.id)
            self._free_bytes += kept
            return None
        self._run("INSERT INTO records SELECT NULL, log_id, ? FROM sequences WHERE id = ?", (op.record, row.id))
        self._free_bytes -= size
        return kept + size

    def _make_room(self, size: int, own_log: int) -> bool:
        """Drops logs that are larger than `own_log`, the largest first, until `size` more bytes fit."""
        # The logs of a batch's steps nearly always fit, which a bound shows without a query for each.
        self._most_log_bytes += size
        if self._most_log_bytes <= self._space.max_log_bytes and size <= self._free_bytes:
            return True
        while True:
            logs = self._log_bytes()
            lacking = max(logs + size - self._space.max_log_bytes, size - self._free_bytes)
            if not 0 < lacking <= logs:  # If all the logs together would not make the room, they stay.
                return lacking <= 0
            largest = self._run(
                f"SELECT id, log FROM sequences WHERE model IN (SELECT id FROM models WHERE {_OF_SERVER}) "
                "AND reason = '' AND log > ?2 ORDER BY log DESC LIMIT 1",
                (self._server, own_log),
            ).fetchone()
            if not largest:
                return False
            self._discard(largest[0])
            self._run("UPDATE sequences SET dropped = 1 WHERE id = ?", largest[:1])
            self._free_bytes += largest[1]

    def _log_bytes(self) -> int:
        return int(self._run(f"SELECT total(logs) FROM models WHERE {_OF_SERVER}", (self._server,)).fetchone()[0])

    def _discard(self, row_id: int) -> None:
        self._run("UPDATE sequences SET log = 0, log_id = random() WHERE id = ?", (row_id,))
        delete_discarded(self._database, self._space.max_deletions)

    def _fitting(self, answer: bytes) -> bytes:
        """Returns an answer as it is stored. A small one may use the reserve."""
        if answer == j.TOO_LARGE or len(answer) > max(self._free_bytes, KEY_BYTES):
            return b""
        self._free_bytes -= len(answer)
        return answer

    def _current(self, scope: bytes, pin: int, position: int) -> _Stored | None:
        """Reads a row. If it is open and behind `position`, the journal has rolled back and the sequence is lost."""
        fields = self._run(f"{_ROW} WHERE model = ? AND scope = ? AND pin = ?", (self._model, scope, pin)).fetchone()
        row = _Stored._make(fields) if fields else None
        if row and not row.reason and row.position < position:
            self._end(row, "lost")
            return row._replace(reason="lost", ended=self._wall)
        return row

    def _insert(self, scope: bytes, pin: int, reason: str) -> _Stored:
        values = (self._model, scope, pin, self._first_position, reason, self._now, self._wall)
        blank = "NULL, ?, ?, ?, '', '', ?, 0, 0, 1, ?, 0, 0, 0, ?, 0, 0, NULL, x'', x'', 0, 0, 0, 0, 0, ?, 0"
        row_id = self._run(f"INSERT INTO sequences VALUES ({blank})", values).lastrowid or 0
        self._run(_BEGIN, (row_id, self._wall))
        return self._read(row_id)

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
        state = (bool(row.started), bool(row.recoverable and not row.dropped), row.reason, remaining_ms)
        calling_ms = None if row.calling is None else self._server_now - row.calling
        calling = (calling_ms, row.calling_key, row.calling_fingerprint)
        progress = (row.steps, row.started, row.number, row.strikes)
        began = (row.start_position, self._wall - row.began, self._wall - row.ended if row.reason else 0)
        return j.Row(row.pin, row.token, row.holder, row.position, *state, *progress, *calling, *began)


_APPLY: dict[type, Callable[[Transaction, Any], j.Result]] = {
    j.Lookup: Transaction.lookup,
    j.Claim: Transaction.claim,
    j.Write: Transaction.write,
    j.End: Transaction.end,
    j.Keep: Transaction.keep,
    j.SetCallable: Transaction.set_callable,
    j.Note: Transaction.note,
    j.Census: Transaction.census,
}
