"""The table of session and callable handles."""

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.messages import Binding, MakeCallable, encode
from shoal_cluster.sequences.replication.ledger import CallableRecord, Ledger, SessionRecord, Table
from shoal_cluster.sequences.tombstones import Tombstones

MAX_CALLABLES = 1024


class Sessions:
    """Keeps one model's sessions and callables in its ledger, and tracks when each session expires."""

    def __init__(self, ledger: Ledger, tombstones: Tombstones, idle_s: float, limit: int, now: float) -> None:
        self._ledger = ledger
        self._tombstones = tombstones
        self._idle_s = idle_s
        self._limit = limit
        self._callables: dict[str, dict[int, CallableRecord]] = {key.decode(): {} for key in ledger.sessions}
        self.idle: Timers[str] = Timers()
        for record in ledger.callables.values():
            self._callables[record.session][record.handle] = record
        for session in self._callables:
            self.touch(session, now)

    def __contains__(self, session: str) -> bool:
        return session in self._callables

    def revisions(self) -> dict[str, str]:
        return {key.decode(): record.revision for key, record in self._ledger.sessions.items()}

    def touch(self, session: str, now: float) -> None:
        if session in self._callables:
            self.idle.set(session, now + self._idle_s)

    def open(self, session: str, revision: str, now: float) -> Binding | Failure:
        if len(self._callables) >= self._limit:
            return Failure(
                Code.UNAVAILABLE, f"the model has {self._limit} sessions; close some or raise --max-sessions"
            )
        self._ledger.write((Table.SESSIONS, session.encode(), SessionRecord(revision)))
        self._callables[session] = {}
        self.touch(session, now)
        return Binding(revision)

    def end(self, session: str, reason: str) -> None:
        if session in self._callables:
            for handle in self._callables.pop(session):
                self._ledger.write((Table.CALLABLES, encode((session, handle)), None))
            self._ledger.write((Table.SESSIONS, session.encode(), None))
            self._tombstones.record(0, session, reason)
            self.idle.clear(session)

    def describe(self, session: str, handle: int | None) -> Binding | Failure:
        if session not in self._callables:
            return self._tombstones.no_session(session)
        revision = self._ledger.sessions[session.encode()].revision
        if handle is None:
            return Binding(revision)
        if record := self._callables[session].get(handle):
            return Binding(revision, handle, record.feed, record.fetch)
        return Failure(
            Code.INVALID_ARGUMENT, f"this session has no callable {handle}; it was released, or belongs to another"
        )

    def make_callable(self, session: str, handle: int, wanted: MakeCallable) -> Binding | Failure:
        if len(self._callables[session]) >= MAX_CALLABLES:
            return Failure(Code.UNAVAILABLE, f"the session has {MAX_CALLABLES} callables; release some")
        record = self._callables[session][handle] = CallableRecord(session, handle, wanted.feed, wanted.fetch)
        self._ledger.write((Table.CALLABLES, encode((session, handle)), record))
        return self.describe(session, handle)

    def release_callable(self, session: str, handle: int) -> None:
        if self._callables[session].pop(handle, None):
            self._ledger.write((Table.CALLABLES, encode((session, handle)), None))
