"""One model's home, where its sequences, sessions and keyed requests are coordinated."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import Report, RevisionInfo, RoutingTable
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.claims import Claims
from shoal_cluster.sequences.duplicates import DuplicateTable, Post, Sighting, Waiter
from shoal_cluster.sequences.receipts import Receipts
from shoal_cluster.sequences.replication.replica import Replica
from shoal_cluster.sequences.replication.views import Send
from shoal_cluster.sequences.sequence_batcher import SequenceBatcher
from shoal_cluster.sequences.sequencer import Sequencer
from shoal_cluster.sequences.sessions import Sessions
from shoal_cluster.sequences.tombstones import Tombstones

_ABSENT_S = 3
_FORGOTTEN_S = 3600
_SWEEP_S = 1
_WITHDRAWN = m.encode(m.Binding(""))


@dataclass(slots=True)
class _Router:
    """A router's latest connection to the home."""

    connection: int
    send: Send
    heard: float
    refused: bool = False


class Home:
    """Dispatches the routers' calls for one model, and sends the answers once they are committed."""

    def __init__(
        self,
        replica: Replica,
        epoch: int,
        routing_table: RoutingTable,
        settings: Settings,
        counts: dict[int, Counts],
        now: float,
    ) -> None:
        self.model = replica.model
        self.replica = replica
        ledger = replica.ledger
        self._counts = counts
        self._routers: dict[str, _Router] = {}
        self._owed_heartbeats: set[str] = set()
        self._next_sweep = now
        self._max_transit_s = settings.retry_window_secs / 4
        self._receipts = Receipts(ledger, settings.retry_window_secs, settings.retry_bytes, now)
        self._duplicates = DuplicateTable(self._receipts, self._count_replay)
        self._claims = Claims(self._duplicates)
        tombstones = Tombstones(self.model, ledger)
        self._sessions = Sessions(ledger, tombstones, settings.session_idle_secs, settings.max_sessions, now)
        self._sequencer = Sequencer(
            ledger, self._duplicates, tombstones, self._sessions, replica.after_commit, epoch, settings.max_queue_bytes
        )
        self.batcher = SequenceBatcher(self._sequencer, counts)
        self.batcher.update(self._own(routing_table), now)
        self._sequencer.recover(now)
        self.update(routing_table, now)
        self._newest_counts().failovers += epoch > 1

    def update(self, routing_table: RoutingTable, now: float) -> None:
        self._table_serial, own = routing_table.serial, self._own(routing_table)
        unloaded = not any(info.current for info in own.values())
        for session, revision in self._sessions.revisions().items():
            if unloaded or revision not in own:
                self._sequencer.close_session(session, "unloaded", now)
        for queue in self._sequencer.queues.all() if unloaded else ():
            self._sequencer.end(queue, "unloaded")
        self.batcher.update({} if unloaded else own, now)
        for queue in self._sequencer.queues.all() if unloaded else ():
            self._sequencer.consider(queue, now)

    def attach(self, message: m.Attach, send: Send, now: float) -> None:
        known = self._routers.get(message.router)
        if known is None or known.connection < message.connection:
            self._routers[message.router] = _Router(message.connection, send, now)
            send(m.Answers(self.model, message.connection, [], now))

    def receive(self, message: m.Calls, send: Send, now: float) -> None:
        router = self._routers.get(message.router)
        if router is None or router.connection != message.connection or router.refused:
            send(m.NotHere(self.model, message.connection))
            return
        # A call that was delayed in transit could be a repeat whose key has since expired.
        stale = now > message.sent + self._max_transit_s
        if stale or (
            message.table_serial > self._table_serial and any(map(self._names_unknown_revision, message.calls))
        ):
            router.refused = True  # Its later calls must not overtake these, so all are sent again.
            send(m.NotHere(self.model, message.connection))
            return
        router.heard = now
        for key in message.received:
            self._receipts.discard(key)
        for call in message.calls:
            self._take((message.router, call.number), call, now)
        if not message.calls and not message.received:
            self._owed_heartbeats.add(message.router)

    def advance(self, now: float) -> float:
        self._sequencer.advance(now)
        wake = min(self.batcher.advance(now), self._sequencer.next_wake(), self._receipts.advance(now))
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_S
            self._routers = {name: r for name, r in self._routers.items() if r.heard > now - _FORGOTTEN_S}
            self._claims.reassign(lambda name: name not in self._routers or self._routers[name].heard < now - _ABSENT_S)
        duplicates = self._duplicates
        if duplicates.free:
            self._post(duplicates.free, set(), now)
            duplicates.free = []
        if duplicates.held or self._owed_heartbeats:
            self.replica.after_commit(partial(self._post, duplicates.held, self._owed_heartbeats))
            duplicates.held, self._owed_heartbeats = [], set()
        return min(wake, self._next_sweep) if self._claims else wake

    def close(self) -> None:
        for router in self._routers.values():
            router.send(m.NotHere(self.model, router.connection))

    def report(self, report: Report) -> None:
        queues = [queue for queue in self._sequencer.queues.all() if queue.pool]
        report.sequences |= Counter(queue.pool.revision for queue in queues if queue.pool)
        report.in_use |= {*report.sequences, *(queue.owner.name for queue in queues if queue.owner)}
        for pending in self._sequencer.pending.values():
            if not pending.is_running:
                depths = report.queues.setdefault(pending.step.revision, {})
                depths[pending.step.priority] = depths.get(pending.step.priority, 0) + 1

    def _own(self, routing_table: RoutingTable) -> dict[str, RevisionInfo]:
        return {revision: info for revision, info in routing_table.revisions.items() if info.model == self.model}

    def _names_unknown_revision(self, call: m.Call) -> bool:
        """Returns whether a call names a revision that this home does not know."""
        operation = call.operation
        return isinstance(operation, m.Step | m.OpenSession) and operation.revision not in self._sequencer.pools

    def _take(self, waiter: Waiter, call: m.Call, now: float) -> None:
        operation, duplicates = call.operation, self._duplicates
        if isinstance(operation, m.Withdraw):
            self._withdraw(waiter, call, operation.step, now)
            return
        if (sighting := duplicates.see(waiter, call)) is Sighting.ANSWERED:
            return
        if isinstance(operation, m.Settle):
            self._claims.settle(call, operation.answer, now)
        elif sighting is Sighting.IN_PROGRESS:
            if isinstance(operation, m.Claim):
                self._claims.claim(waiter, call.key)
        elif call.session and (refusal := self._check_session(call, now)):
            duplicates.dismiss(call.key, refusal)
        elif isinstance(operation, m.Step):
            self._sequencer.submit(call, operation, now)
        elif isinstance(operation, m.Claim):
            self._claims.claim(waiter, call.key)
        elif isinstance(operation, m.Describe):
            duplicates.dismiss(call.key, self._sessions.describe(call.session, call.callable))
        elif isinstance(answer := self._manage_session(call, now), Failure):
            duplicates.dismiss(call.key, answer)
        else:
            duplicates.commit(call.key, call.fingerprint, m.encode(answer), now)

    def _check_session(self, call: m.Call, now: float) -> Failure | None:
        if isinstance(call.operation, m.OpenSession):
            return None
        self._sessions.touch(call.session, now)
        needs_callable = isinstance(call.operation, m.Step | m.Claim)
        binding = self._sessions.describe(call.session, call.callable if needs_callable else None)
        return binding if isinstance(binding, Failure) else None

    def _manage_session(self, call: m.Call, now: float) -> m.Binding | Failure:
        operation, session, handle = call.operation, call.session, call.callable or 0
        if isinstance(operation, m.OpenSession):
            return self._sessions.open(session, operation.revision, now)
        if isinstance(operation, m.MakeCallable):
            return self._sessions.make_callable(session, handle, operation)
        if isinstance(operation, m.ReleaseCallable):
            self._sessions.release_callable(session, handle)
        else:
            self._sequencer.close_session(session, "closed", now)
        return m.Binding("")

    def _withdraw(self, waiter: Waiter, call: m.Call, step: m.Step | None, now: float) -> None:
        key = call.key
        if (
            step
            and key.startswith(m.MINTED)
            and not call.session
            and self._duplicates.see(waiter, call) is Sighting.NEW
        ):
            # The step is submitted only to be dropped below, which ends its sequence at this position.
            self._sequencer.submit(call, step, now)
        self._duplicates.tell(waiter, _WITHDRAWN)
        if waiter in (waiters := self._duplicates.waiters(key)):
            was_first = waiters[0] == waiter
            waiters.remove(waiter)
            if not waiters:
                self._sequencer.abandoned(key, now)
            self._claims.withdrawn(key, was_first)

    def _post(self, post: Post, owed_heartbeats: set[str], now: float) -> None:
        by_router: dict[str, list[tuple[int, bytes]]] = {name: [] for name in sorted(owed_heartbeats)}
        for (name, number), answer in post:
            by_router.setdefault(name, []).append((number, answer))
        for name, answers in by_router.items():
            if router := self._routers.get(name):
                router.send(m.Answers(self.model, router.connection, answers, now))

    def _count_replay(self) -> None:
        self._newest_counts().replays += 1

    def _newest_counts(self) -> Counts:
        """Returns the newest version's statistics, which also count the events that concern the whole model."""
        return self._counts.setdefault(max(self._counts, default=1), Counts())
