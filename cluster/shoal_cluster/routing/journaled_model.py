"""One model's sequences and keyed requests in one gateway."""

import asyncio
import itertools
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, cast

import msgspec

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, KeyOrigin, Request
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.messages import Layout, Part, Ping
from shoal_cluster.scheduling.queue import MEMORY_FULL
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.scheduler import PendingRequest
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.scheduling.validation import BatchingInfo
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.journal import Keep, Operation
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.keyed import KeyedRequest, note_call
from shoal_cluster.sequences.messages import Answers, Running, Step
from shoal_cluster.sequences.pool import Call
from shoal_cluster.sequences.sequence_links import SequenceLinks
from shoal_cluster.sequences.sequence_router import CANCELLED, SequenceRouter

_DECODER = msgspec.msgpack.Decoder(Answers | Running | Part | Ping)


class Admitted(NamedTuple):
    """A request that has passed validation, with all that came with it."""

    served: ServedModel
    request: Request
    batching: BatchingInfo
    reply: Reply
    deadline: float
    scope: Scope


class JournaledModel:
    """Connects one model's sequences and keyed requests to the clock, the journal and the model's instances."""

    def __init__(self, router: SequenceRouter, events: SequenceLinks, journal: JournalClient) -> None:
        self.router = router
        self._events = events
        self._journal = journal
        self._settings = settings = router.settings
        self.ticker = Ticker(self._advance)
        journal.wake = self.ticker.wake
        self._links = LinkPool(
            _DECODER,
            settings,
            opened=lambda name, channel: self._events.connected(name, channel.send),
            received=lambda name, message: self._events.receive(name, message, monotonic()),
            closed=lambda name: self._events.disconnected(name, monotonic()),
            wake=self.ticker.wake,
            pause=lambda name, paused: not self.router.targets[name].calls,
        )
        self._timers: Timers[KeyedRequest] = Timers()
        self._held: dict[KeyedRequest | Reply, tuple[str, int]] = {}
        """The revision and the size of each unanswered keyed request, and of each request that waits behind one."""
        self._held_bytes = 0
        self._turns: dict[bytes, dict[KeyedRequest | Reply, Callable[[], None]]] = {}
        """How to start each request of a correlation ID that has not reached its ensemble yet, in order."""
        self._numbers = itertools.count()

    def update(self, table: RoutingTable) -> None:
        self._events.update(table, monotonic())
        self._links.update({n: a for pool in self.router.pools.values() for n, a in pool.info.instances.items()})
        self.ticker.wake()

    def step(self, admitted: Admitted, otherwise: Callable[[], None] | None = None) -> None:
        """Sends one step of a sequence. `otherwise` serves the request if it belongs to none."""
        served, request, batching, reply, deadline, scope = admitted
        now = monotonic()
        request.deadline = None if deadline == math.inf else deadline - now
        layout = cast(Layout, batching.layout)
        step = Step(answers.encode(request), b"", b"", request.start, request.end, request.priority, layout)
        call = self.router.new_call(step, request.sequence_id, scope.session, self.router.pools[served.revision], reply)
        if request.request_id:
            step.key, step.fingerprint = _identity(served, request, scope)
            call.repeatable = request.key_origin is not KeyOrigin.MINTED
        call.pin = served.spec.version if scope.pinned else 0
        call.deadline, call.streamed_in, call.otherwise = deadline, scope.streamed, otherwise
        reply.on_cancel = partial(self._cancel_step, call)
        self.router.submit(call, request.timeout_us / 1e6, now)
        self.ticker.wake()

    def run_once(self, admitted: Admitted) -> None:
        """Runs a stateless request unless the journal has an answer under its key."""
        served, request, batching, reply, deadline, scope = admitted
        within = answers.scope_of(request.sequence_id, scope.session)
        lease = Keep(within, *_identity(served, request, scope), f"{self.router.name}.{next(self._numbers)}", b"", 0)
        request.key_origin = min(request.key_origin, KeyOrigin.DERIVED)  # From here on it can be repeated.

        def submit(run: Reply, alone: bool) -> PendingRequest | None:
            single = msgspec.structs.replace(batching, layout=None) if alone else batching
            run.sender = reply.sender
            pending = served.submit(request, single, run, deadline)
            self._end_turn(within, keyed)
            return pending

        finished, limit = partial(self._finished, within), self._settings.retry_bytes
        keyed = KeyedRequest(
            self._journal, self._timers, lease, submit, reply, served.counts, limit, finished, served.spec.may_call
        )
        self._hold(keyed, admitted)
        reply.on_cancel = keyed.cancel
        if served.spec.is_ensemble and request.sequence_id:
            self._take_turn(within, keyed, keyed.start)
        else:
            keyed.start()

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    def run_in_turn(self, admitted: Admitted) -> None:
        """Runs an ensemble's request that has no key, without overtaking one that still waits for its lease."""
        served, request, batching, reply, deadline, scope = admitted
        within = answers.scope_of(request.sequence_id, scope.session)

        def start() -> None:
            served.submit(request, batching, reply, deadline)
            self._finished(within, reply)

        self._hold(reply, admitted)
        reply.on_cancel = partial(self._finished, within, reply)
        self._take_turn(within, reply, start)

    def note_call(self, request: Request, shared: bool, done: Callable[[bool], None]) -> None:
        """For a request whose key was minted, leaves the note that a client's repeat under that key would look for."""
        within, key = answers.scope_of(request.sequence_id), answers.key_of(request.request_id, request.key_origin)
        note_call(self._journal, within, key, shared, done)

    async def ask(self, operation: Operation) -> Any:
        """Returns an operation's result. Raises Unavailable if the journal cannot be used."""
        results: asyncio.Queue[Any] = asyncio.Queue()
        self._journal.call(operation, lambda result, now: results.put_nowait(result))
        if isinstance(result := await results.get(), Failure):
            raise result.to_error()
        return result

    def report(self, report: Report) -> dict[str, str]:
        """Adds what is in use to a report, and returns the links that have fallen back to Ray calls."""
        self._events.report(report, monotonic())
        report.in_use.update(revision for revision, _ in self._held.values())
        return self._links.fallbacks()

    def close(self, failure: Failure) -> None:
        self._events.close(failure, monotonic())
        self._turns.clear()
        for holder in list(self._held):
            (holder.close if isinstance(holder, KeyedRequest) else holder.send)(failure)
        self._advance(monotonic())
        self._links.update({})
        self.ticker.stop()

    def _cancel_step(self, call: Call) -> None:
        self.router.give_up(call, CANCELLED, monotonic())
        self.ticker.wake()

    def _hold(self, holder: KeyedRequest | Reply, admitted: Admitted) -> None:
        size_bytes = admitted.batching.size_bytes
        if self._held_bytes and self._held_bytes + size_bytes > self._settings.max_queue_bytes:
            raise MEMORY_FULL.to_error()
        self._held[holder] = admitted.served.revision, size_bytes
        self._held_bytes += size_bytes

    def _finished(self, within: bytes, holder: KeyedRequest | Reply) -> None:
        self._held_bytes -= self._held.pop(holder, ("", 0))[1]
        self._end_turn(within, holder)

    def _take_turn(self, within: bytes, holder: KeyedRequest | Reply, start: Callable[[], None]) -> None:
        (turns := self._turns.setdefault(within, {}))[holder] = start
        if len(turns) == 1:
            start()

    def _end_turn(self, within: bytes, holder: KeyedRequest | Reply) -> None:
        if holder in (turns := self._turns.get(within, {})):
            was_first = next(iter(turns)) is holder
            del turns[holder]
            if not turns:
                del self._turns[within]
            elif was_first:
                asyncio.get_running_loop().call_soon(self._start_turn, within, next(iter(turns)))

    def _start_turn(self, within: bytes, holder: KeyedRequest | Reply) -> None:
        if start := self._turns.get(within, {}).get(holder):
            start()

    def _advance(self, now: float) -> float:
        for keyed in self._timers.pop_due(now):
            keyed.on_timer(now)
        wake = min(self._events.advance(now), self._timers.earliest())
        return min(wake, self._journal.advance(now))


def _identity(served: ServedModel, request: Request, scope: Scope) -> tuple[bytes, bytes]:
    fingerprint = answers.fingerprint_of(request, scope.callable, served.spec.version if scope.pinned else 0)
    return answers.key_of(request.request_id, request.key_origin), fingerprint
