"""A router's connection to one model's home."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.replication.partners import spread
from shoal_cluster.sequences.replication.views import Registry, Send, View
from shoal_cluster.sequences.sequencer import TIMED_OUT

_QUIET_S = 0.5
_SILENT_S = 2
_SEARCH_EVERY_S = 0.1


@dataclass(slots=True, eq=False)
class Pending:
    """A call to the home that has not had its final answer."""

    call: m.Call
    answered: Callable[[m.Answer], None]
    """Receives any number of `Granted` answers, and then one final answer."""
    made: float
    expires: float
    sent: bool = False
    finished: Callable[[], None] = lambda: None
    """Runs when the call is answered or withdrawn."""


class HomeClient:
    """Finds a model's home and sends it calls, and sends every unanswered call again when the home moves."""

    def __init__(
        self, model: str, router: str, registry: Registry, stores: Mapping[str, Send], patience_s: float
    ) -> None:
        """`patience_s` must be well below the retry window, or a resent call could find that its key has expired."""
        self._model = model
        self._router = router
        self._registry = registry
        self._stores = stores
        self._patience_s = patience_s
        self._numbers = itertools.count()
        self._unsent: list[m.Call] = []
        self._received: list[bytes] = []
        self._connection = 0
        self._home_clock_ahead_s = 0.0
        self._store: str | None = None
        self._attached = self._searching = False
        self._heard = self._expecting_since = self._probed = self._searched = -math.inf
        self.pending: dict[int, Pending] = {}
        self.routing_table = RoutingTable()

    def call(
        self,
        operation: m.Operation,
        answered: Callable[[m.Answer], None],
        now: float,
        key: bytes = b"",
        fingerprint: bytes = b"",
        session: str = "",
        callable: int | None = None,
    ) -> Pending:
        number = next(self._numbers)
        key = key or b"%b%b.%d" % (m.MINTED, self._router.encode(), number)
        call = m.Call(number, key, fingerprint, operation, session, callable)
        timeout_s = operation.timeout_s if isinstance(operation, m.Step) else 0
        if not self.pending:
            self._expecting_since = now
        pending = self.pending[number] = Pending(call, answered, now, now + (timeout_s or math.inf))
        self._enqueue(pending)
        return pending

    def settle(self, pending: Pending, answer: bytes) -> None:
        if self.pending.get(pending.call.number) is pending:
            pending.call = msgspec.structs.replace(pending.call, operation=m.Settle(answer))
            self._enqueue(pending)

    def withdraw(self, pending: Pending, now: float) -> None:
        call = pending.call
        if self.pending.get(call.number) is pending:
            step = msgspec.structs.replace(call.operation, request=b"") if isinstance(call.operation, m.Step) else None
            # The withdrawal keeps the call's position, so that later steps cannot overtake it when all are resent.
            notice = Pending(msgspec.structs.replace(call, operation=m.Withdraw(step)), lambda _: None, now, math.inf)
            self.pending[call.number] = notice
            pending.finished()
            self._enqueue(notice)

    def receive(self, message: m.Answers | m.NotHere, now: float) -> None:
        if message.connection != self._connection or self._store is None:
            return
        if isinstance(message, m.NotHere):
            self._detach()
            return
        self._home_clock_ahead_s = message.clock - now
        if not self._attached:
            self._give_up_on_overdue(now)
            self._attached, self._expecting_since = True, now
            for pending in self.pending.values():
                if isinstance(step := pending.call.operation, m.Step) and step.timeout_s:
                    step.timeout_s = max(pending.expires - now, 1e-6)
                self._enqueue(pending)
        else:
            for number, answer in message.answers:
                self._answer(number, answer)
            if now >= self._heard + self._patience_s:  # This router was paused, so the message may be stale.
                self._give_up_on_overdue(now)
            self._heard = self._expecting_since = now

    def store_disconnected(self, store: str) -> None:
        if store == self._store:
            self._detach()

    def close(self) -> None:
        """Fails every unanswered call."""
        while self.pending:
            pending = self.pending.pop(next(iter(self.pending)))
            pending.finished()
            pending.answered(self._unreachable(pending))

    def advance(self, now: float) -> float:
        if self._attached and (self._unsent or self._received):
            self._send(now)
        if not self.pending:
            return math.inf
        # This is a heartbeat. The home answers it only while it can commit, and it renews this router's claims.
        if self._attached and now >= self._probed + _QUIET_S:
            self._probed = now
            self._send(now)
        if self._attached and now < self._expecting_since + 2 * _QUIET_S:
            return min(self._probed + _QUIET_S, self._expecting_since + 2 * _QUIET_S)
        self._give_up_on_overdue(now)
        if not self._searching and now >= self._searched + _SEARCH_EVERY_S:
            self._searching = True
            self._registry.look_up(self._model, self._found)
        return now + _SEARCH_EVERY_S

    def _enqueue(self, pending: Pending) -> None:
        if self._attached:
            pending.sent = True
            self._unsent.append(pending.call)

    def _send(self, now: float) -> None:
        assert self._store
        calls = m.Calls(
            self._model, self._router, self._connection, self.routing_table.serial, self._unsent, self._received
        )
        calls.sent = now + self._home_clock_ahead_s
        self._unsent, self._received = [], []
        self._stores[self._store](calls)

    def _answer(self, number: int, answer: bytes) -> None:
        if (pending := self.pending.get(number)) is None:
            return
        if answer != m.GRANTED:
            del self.pending[number]
            pending.finished()
            if pending.call.key.startswith(m.MINTED):
                self._received.append(pending.call.key)
        pending.answered(m.decode_answer(answer))

    def _found(self, view: View | None, now: float) -> None:
        self._searching, self._searched = False, now
        if view is None or view.is_lost(self.routing_table):
            if founder := self._founder():
                self._stores[founder](m.Establish(self._model))
        elif view.primary != self._store and view.primary in self._stores:
            self._detach()
            self._store, self._connection = view.primary, self._connection + 1
            self._stores[view.primary](m.Attach(self._model, self._router, self._connection))

    def _founder(self) -> str | None:
        """Chooses the store to ask to become the model's home.

        One on an instance's node comes first, as that saves a trip between nodes. The choice moves on to the next store
        every few seconds, in case the chosen one is frozen.
        """
        routing_table = self.routing_table
        nodes = {
            a.node_id for r in routing_table.revisions.values() if r.model == self._model for a in r.instances.values()
        }
        stores = spread(self._model, (self._stores.keys() & routing_table.stores.keys()) - routing_table.leaving_stores)
        stores.sort(key=lambda store: routing_table.stores[store].node_id not in nodes)
        return stores[int((self._searched - self._expecting_since) / _SILENT_S) % len(stores)] if stores else None

    def _detach(self) -> None:
        self._store, self._attached, self._unsent = None, False, []

    def _give_up_on_overdue(self, now: float) -> None:
        for pending in list(self.pending.values()):
            silence_s = now - max(self._heard, pending.made)
            if now >= pending.expires and not pending.sent:
                failure = TIMED_OUT
            elif silence_s >= self._patience_s or (now >= pending.expires and silence_s >= _SILENT_S):
                failure = self._unreachable(pending)
            else:
                continue
            if isinstance(pending.call.operation, m.Withdraw):
                del self.pending[pending.call.number]
            elif self.pending.get(pending.call.number) is pending:
                self.withdraw(pending, now)
                pending.answered(failure)

    def _unreachable(self, pending: Pending) -> Failure:
        reason = f"the store that keeps the sequences and retries of model {self._model!r} cannot be reached"
        if pending.sent and pending.call.key.startswith(m.MINTED) and isinstance(pending.call.operation, m.Step):
            return Failure(Code.UNKNOWN, f"{reason}; the step may or may not have been applied", maybe_applied=True)
        return Failure(Code.UNAVAILABLE, f"{reason}; send the request again")
