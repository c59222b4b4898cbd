"""One model's sequences and keyed requests in one gateway."""

import asyncio
import itertools
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, cast

import msgspec

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.routing.admission import Admitted
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.messages import Layout, Part, Ping, Usage
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import MEMORY_FULL, Entry, Phase, RequestQueue
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.scheduler import PendingRequest
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.journal import Found, Keep, Lookup, Operation
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.keyed import KeyedRequest, KeyedRun, doubt_from
from shoal_cluster.sequences.messages import Answers, Running, Step
from shoal_cluster.sequences.pool import StepCall
from shoal_cluster.sequences.progress import Progress
from shoal_cluster.sequences.sequence_links import SequenceLinks
from shoal_cluster.sequences.sequence_router import CANCELLED, SequenceRouter
from shoal_cluster.sequences.transcripts import Transcripts
from shoal_cluster.sequences.way_check import WayCheck
from shoal_cluster.sequences.ways import Way

_DECODER = msgspec.msgpack.Decoder(Answers | Running | Part | Usage | Ping)


class _Asking(Entry, kw_only=True):
    """A stateless request that waits for the journal before it joins its revision's queue."""

    revision: str
    close: Callable[[Failure], None]

    @property
    def is_evictable(self) -> bool:
        return True

    def evict(self, now: float) -> None:
        self.close(MEMORY_FULL)


class JournaledModel:
    """Connects one model's sequences and keyed requests to the clock, the journal and the model's instances."""

    def __init__(
        self,
        router: SequenceRouter,
        events: SequenceLinks,
        journal: JournalClient,
        account: RequestAccount,
        transcripts: Transcripts,
        reach: Callable[[], Reach],
    ) -> None:
        """`reach` is that of all the model's revisions, because a request may be passed from one to another."""
        self._reach = reach
        self.router = router
        self._events = events
        self.journal = journal
        self._transcripts = transcripts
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
        self._held: dict[KeyedRequest | WayCheck, _Asking] = {}
        """The requests that are not finished. They count as waiting here only until they run."""
        self._asking: RequestQueue[_Asking] = RequestQueue(BatchPolicy(), account, _Asking.evict)
        self._starting: dict[bytes, WayCheck] = {}
        self._numbers = itertools.count()

    def update(self, table: RoutingTable) -> None:
        self._events.update(table, monotonic())
        self._links.update({n: a for pool in self.router.pools.values() for n, a in pool.info.instances.items()})
        self.ticker.wake()

    def step(self, admitted: Admitted, otherwise: Callable[[], None] | None = None, version: int = 0) -> None:
        """Sends one step of a sequence. `otherwise` serves the request on `version` if it belongs to none."""
        served, request, batching, reply, deadline, scope, _ = admitted
        now = monotonic()
        request.deadline = None if deadline == math.inf else deadline - now
        step = Step(b"", b"", b"", request.start, request.end, request.priority, cast(Layout, batching.layout))
        step.number, step.blocks, step.is_visitor = request.number, bool(request.callers), request.is_visitor
        step.tenant = request.tenant
        call = self.router.new_call(step, request.sequence_id, scope.session, self.router.pools[served.revision], reply)
        call.repeatable = request.is_repeatable or request.number is not None
        if request.request_id or request.number is not None:
            step.key, step.fingerprint = _identity(served, request, scope)
        if request.doubted_since is not None:
            step.again, call.checked, call.is_dated = True, request.doubted_since, True
        step.request = stored.encode_request(_as_model_sees(served, request) if request.tenant else request)
        call.pin = scope.pin(served.spec.version)
        call.version = version or served.spec.version
        call.deadline = deadline
        call.takes_one_response = not served.spec.decoupled and (scope.stream is None or scope.in_ensemble)
        call.otherwise = partial(_hand_over, request, otherwise) if otherwise else None
        reply.on_cancel = partial(self._cancel_step, call)
        self.router.submit(call, request.timeout_us / 1e6, now)
        self.ticker.wake()

    def run_once(self, admitted: Admitted) -> None:
        """Runs a stateless request unless the journal has an answer under its key or its number."""
        served, request, batching, reply, deadline, scope, plan = admitted
        leads_to_sequences, pin = plan.leads_to_sequences, scope.pin(served.spec.version)
        within = _scope_of(request, scope)
        lease = Keep(within, *_identity(served, request, scope), f"{self.router.name}.{next(self._numbers)}", b"", 0)
        window_s, arrived = self._settings.retry_window_secs, min(scope.waiting_since, monotonic())

        def submit(own: Reply) -> PendingRequest | None:
            self._asking.move(self._held[keyed], Phase.RUNNING)
            return served.submit(request, batching, own, deadline)

        run = KeyedRun(
            request,
            submit=submit,
            has_effects=lambda: Reach.CALLS in served.reach | self._reach(),
            may_call=leads_to_sequences,
            progress=Progress(request, lease, window_s, pin, arrived) if admitted.is_counted else None,
            plan=served.plan_for(batching) if leads_to_sequences else b"",
            model=served.spec.name,
            trusted_s=window_s / 2,
            clock=monotonic,
            window_s=window_s,
            lacks_room=lambda: served.lacks_room,
            counts=served.counts,
            transcripts=self._transcripts,
        )
        keyed = KeyedRequest(self.journal, self._timers, lease, run, reply, self._finished)
        self._hold(keyed, admitted)
        reply.on_cancel = keyed.cancel
        keyed.start(monotonic())

    def doubt_if_known(self, request: Request, scope: Scope, done: Callable[[Failure | None], None]) -> None:
        """Reads the key of a step that must wait for its turn, because it may have expired by then."""

        def found(result: Found | Failure, now: float) -> None:
            if isinstance(result, Found):
                doubt_from(result, request, now)
            done(result if isinstance(result, Failure) else None)

        self.journal.call(Lookup(_scope_of(request, scope), answers.key_of(request.request_id), touch=False), found)

    def check_way(self, admitted: Admitted, then: Callable[[Admitted], None]) -> None:
        """Takes a request to a stateless revision, and calls `then` unless its sequence began another way."""
        served, request, _, reply, _, scope, _ = admitted
        has_only_a_number = request.start and request.number is not None and not request.request_id
        identity = _identity(served, request, scope)[1] if has_only_a_number else b""
        check = WayCheck(
            self.journal,
            served.spec.name,
            _scope_of(request, scope),
            request,
            Way(scope.pin(served.spec.version), served.spec.version, served.leads, identity),
            lambda: served.leads,
            admitted.is_counted,
            self._settings.retry_window_secs,
            reply,
            run=lambda own: then(admitted._replace(reply=own)),
            finished=self._finished,
        )
        self._hold(check, admitted)
        self._check_in_order(check)

    def _check_in_order(self, check: WayCheck) -> None:
        """A step that was sent right behind its START must find what that has noted."""
        if ahead := self._starting.get(check.scope):
            ahead.followers.append(partial(self._check_in_order, check))
        elif check in self._held:
            if check.request.start:
                self._starting[check.scope] = check
            check.start()

    @property
    def is_crowded(self) -> bool:
        return self.journal.crowded

    async def ask(self, operation: Operation) -> Any:
        """Returns an operation's result. Raises Unavailable if the journal cannot be used."""
        results: asyncio.Queue[Any] = asyncio.Queue()
        self.journal.call(operation, lambda result, now: results.put_nowait(result))
        if isinstance(result := await results.get(), Failure):
            raise result.to_error()
        return result

    def report(self, report: Report) -> dict[str, str]:
        """Adds what is in use to a report, and returns the links that have fallen back to Ray calls."""
        self._events.report(report, monotonic())
        report.in_use.update(asking.revision for asking in self._held.values() if asking.phase is Phase.HELD)
        return self._links.fallbacks()

    def close(self, failure: Failure) -> None:
        self._events.close(failure, monotonic())
        for held in list(self._held):
            held.close(failure)
        self._advance(monotonic())
        self._links.update({})
        self.ticker.stop()

    def _cancel_step(self, call: StepCall) -> None:
        self.router.give_up(call, CANCELLED, monotonic())
        self.ticker.wake()

    def _hold(self, held: KeyedRequest | WayCheck, admitted: Admitted) -> None:
        """Raises Unavailable if there is no room for it."""
        served, reply = admitted.served, admitted.reply
        asking = _Asking(revision=served.revision, close=held.close)
        asking.level, asking.sender = served.level_of(admitted.request), reply.sender
        asking.size_bytes, asking.tenant = admitted.batching.size_bytes, admitted.request.tenant
        self._asking.make_room(asking, monotonic())
        if reply.done or self._asking.refusal(asking.level, asking.size_bytes):
            served.counts.record_failure(MEMORY_FULL.code)
            raise MEMORY_FULL.to_error()
        self._held[held] = asking
        self._asking.put(asking, 0, Phase.HELD)

    def _finished(self, held: KeyedRequest | WayCheck) -> None:
        if asking := self._held.pop(held, None):
            self._asking.move(asking, Phase.DONE)
        if isinstance(held, WayCheck) and self._starting.get(held.scope) is held:
            del self._starting[held.scope]

    def _advance(self, now: float) -> float:
        for keyed in self._timers.pop_due(now):
            keyed.on_timer(now)
        wake = min(self._events.advance(now), self._timers.earliest())
        return min(wake, self.journal.advance(now))


def _hand_over(request: Request, serve: Callable[[], None], found: Found | None, now: float) -> None:
    if found and request.has_client_key:  # The key may expire meanwhile.
        doubt_from(found, request, now)
    serve()


def _scope_of(request: Request, scope: Scope) -> bytes:
    return answers.scope_of(request.sequence_id, scope.session, request.tenant)


def _as_model_sees(served: ServedModel, request: Request) -> Request:
    known_as = answers.id_for_model(request.sequence_id, request.tenant, served.spec.sequence_id_bits)
    return msgspec.structs.replace(request, sequence_id=known_as)


def _identity(served: ServedModel, request: Request, scope: Scope) -> tuple[bytes, bytes]:
    whole, pin = [scope.whole] if scope.whole else [], scope.pin(served.spec.version)
    fingerprint = answers.fingerprint_of(request, scope.callable, pin, *whole)
    if request.request_id:
        return answers.key_of(request.request_id, request.key_origin), fingerprint
    # One ID can have a sequence on each version, and each has its own numbers.
    return answers.STEP_KEY + stored.encode((request.number, pin) if pin else request.number), fingerprint
