"""What a router does when an instance of a stateful model answers, falls silent, disconnects, comes or goes."""

import itertools
import math
from functools import partial

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.scheduling.delivered import CUT_SHORT, Delivered
from shoal_cluster.scheduling.instance_link import TRANSIT_S
from shoal_cluster.scheduling.messages import Message, Part, Ping, Pong, Timing, Usage
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.journal import Row
from shoal_cluster.sequences.journal_client import Send
from shoal_cluster.sequences.messages import Answer, Answers, Hello, Outcome, Running, Slots
from shoal_cluster.sequences.pool import OwnerLink, Pool, SequenceQueue, StepCall
from shoal_cluster.sequences.sequence_router import GIVEN_UP, SequenceRouter
from shoal_cluster.sequences.stored import decode_results

_CLAIM_HELD = (Outcome.APPLIED, Outcome.STARTED)
_SILENT = Failure(Code.UNAVAILABLE, "the request timed out while its instance did not answer")


class SequenceLinks:
    """Keeps a `SequenceRouter`'s instances in step with the routing table and with their channels."""

    def __init__(self, router: SequenceRouter, counts: dict[int, Counts], *, is_driver: bool) -> None:
        self._router = router
        self._counts = counts
        self._is_driver = is_driver
        self._connections = itertools.count(1)

    def update(self, table: RoutingTable, now: float) -> None:
        router = self._router
        journal_moved, router.table = table.journal != router.table.journal, table
        own = {key: info for key, info in table.revisions.items() if info.model == router.model}
        if not any(info.current for info in own.values()):
            self.close(Failure(Code.UNAVAILABLE, f"model {router.model!r} was unloaded"), now)
        for revision, info in own.items():
            if info.stateful:
                pool = router.pools.get(revision) or Pool(info, self._counts.setdefault(info.version, Counts()))
                router.pools[revision], pool.info = pool, info
                for name in sorted(info.instances.keys() - router.targets.keys()):
                    router.targets[name] = pool.targets[name] = OwnerLink(
                        name=name, heard_at=now, pool=pool, down_since=now
                    )
        for revision, pool in list(router.pools.items()):
            for name in sorted(pool.targets.keys() - (own[revision].instances.keys() if revision in own else ())):
                self._remove(pool.targets[name], now)
            if revision not in own:
                del router.pools[revision]
                if pool.backlog.rows:
                    for queue in list(pool.backlog.in_order()):
                        pool.backlog.remove(queue)
                        queue.backlog = None
                        router.look_up_again(queue, now)
        if journal_moved:
            for target in router.targets.values():
                self._greet(target)
        router.reconsider(now)

    def connected(self, name: str, send: Send) -> None:
        if target := self._router.targets.get(name):
            target.send, target.connection = send, next(self._connections)
            target.slots, target.placements, target.silent, target.running = Slots(), 0, False, None
            self._greet(target)

    def disconnected(self, name: str, now: float) -> None:
        """Sends the instance's steps again, each alone, because any of them may be what killed it.

        Streams that have met only one crash resume together, as one that is alone stays so until it ends.
        """
        if (target := self._router.targets.get(name)) is None or not target.is_connected:
            return
        target.disconnect()
        target.down_since = min(target.down_since, now)
        calls = list(target.calls.values())
        limit_s = target.pool.time_limit_s or self._router.settings.max_execution_secs
        for call in calls:
            ran_alone = call.step.alone and call.step.ticket in (target.running or ())
            call.crashes += ran_alone or not call.step.alone
            call.step.alone |= call.crashes > 1 or not target.pool.decoupled
            if ran_alone and not call.failure:
                call.failure = call.blame(self._router.model, now - target.running_since, limit_s)
                target.pool.remember_if_blamed(call, now)
        self._recall(calls, now)
        if target.pool.info.movable:
            for queue in list(target.queues):
                self._router.move(queue, now)

    def receive(self, name: str, message: Message, now: float) -> None:
        if (target := self._router.targets.get(name)) is None or not target.is_connected:
            return
        was_away = target.heard(now)
        if isinstance(message, Answers):
            was_away |= not target.is_up
            target.down_since, target.slots, target.clock_ahead_s = math.inf, message.slots, message.clock - now
            for timing, group in message.groups:
                target.answered_at = now
                self._take(target, group, timing, now)
            for scope in message.claimed:
                if (queue := self._router.queues.get(scope)) and queue.backlog:
                    self._router.recheck(queue, now)
        elif isinstance(message, Part):
            self._relay(target, message, now)
        elif isinstance(message, Usage):
            target.pool.counts.record_usage(message)
            target.note_wait(message.waited_ns / 1e9 / max(message.rounds, 1), now)
        elif isinstance(message, Running):
            if message.tickets != target.running:
                target.running, target.running_since = message.tickets, now - TRANSIT_S
        elif isinstance(message, Ping):
            # A client may seem idle only because its step waits here for the journal, so the answer waits too.
            self._router.after_journal(partial(self._pong, target, target.send))
        if was_away:
            target.outgoing()
            self._router.reconsider(now)

    def advance(self, now: float) -> float:
        for target in self._router.targets.values():
            if target.calls and target.is_connected and target.probe(now):
                self._while_silent(target, now)
        wake = self._router.advance(now)
        return min([wake, *(t.next_probe(now) for t in self._router.targets.values() if t.calls)])

    def close(self, failure: Failure, now: float) -> None:
        """Fails every step. Those that an instance has may still be applied."""
        for queue in list(self._router.queues.values()):
            for call in [call for call in queue.calls if call.reply]:
                if call.target:
                    self._detach(call).step.again = True
                self._router.fail(call, failure, now)
            self._router.consider(queue, now)

    def report(self, report: Report, now: float) -> None:
        for busy in self._router.targets.values():
            sent = [call.sent for call in busy.calls.values() if not call.started]
            if sent and (seconds := int(now - max(min(sent), busy.answered_at))):
                report.running_s[busy.name] = seconds
        revisions = {pool: revision for revision, pool in self._router.pools.items()}
        report.trials |= {revision: pool.outcomes for pool, revision in revisions.items() if pool.info.trial}
        for call in (call for queue in self._router.queues.values() for call in queue.calls):
            target = call.target
            pool = target.pool if target else call.queue.backlog or call.pool
            if pool in revisions and pool:
                report.in_use |= {revisions[pool], target.name} if target else {revisions[pool]}
                if call.reply and not (target and target.is_running(call)):
                    depths = report.queues.setdefault(revisions[pool], {})
                    depths[call.level] = depths.get(call.level, 0) + 1

    def _pong(self, target: OwnerLink, send: Send, now: float) -> None:
        target.pool.flush(now)  # The answer must not overtake a step of a sequence that is about to expire.
        send(Pong())

    def _greet(self, target: OwnerLink) -> None:
        table = self._router.table
        target.send(Hello(self._router.name, target.connection, self._is_driver, table.serial, table.journal))

    def _remove(self, target: OwnerLink, now: float) -> None:
        self.disconnected(target.name, now)
        del self._router.targets[target.name], target.pool.targets[target.name]
        for queue in list(target.queues):
            queue.owner = None
            self._router.move(queue, now)

    def _while_silent(self, target: OwnerLink, now: float) -> None:
        router = self._router
        for call in [call for call in target.calls.values() if call.failure and call.reply]:
            self._detach(call).step.again = True
            router.fail(call, call.failure or _SILENT, now)
            router.look_up_again(call.queue, now)
        leaving = [call for call in target.calls.values() if router.should_leave(target, call, now)]
        for call in leaving:
            call.moves += 1
        self._recall(leaving, now)

    def _recall(self, calls: list[StepCall], now: float) -> None:
        """Takes back steps that an instance may have applied, and has their sequences looked up."""
        for call in calls:
            self._detach(call).step.again = True
            _expect_a_rerun(call)
            if call.failure and call.failure.code is Code.INTERNAL:
                call.step.request = b""  # Only the sequence's owner can say for sure that it was not applied.
            elif call.failure:
                self._router.fail(call, call.failure, now)
        for call in calls:
            self._router.look_up_again(call.queue, now)

    def _detach(self, call: StepCall) -> StepCall:
        assert call.target
        del call.target.calls[call.step.ticket]
        call.target, call.started = None, False
        return call

    def _take(self, target: OwnerLink, group: list[Answer], timing: Timing | None, now: float) -> None:
        router, counts = self._router, target.pool.counts
        latencies_s, away_s, calls = [], 0.0, []
        if timing and target.running is not None and not any(call.step.alone for call in target.calls.values()):
            target.running = None
        if timing:
            target.note_wait(timing.waited_ns / 1e9, now)
        for answer in group:
            if (call := target.calls.get(answer.ticket)) is None:
                continue
            calls.append(call)
            self._note_position(call, answer)
            if answer.outcome is Outcome.APPLIED:
                (result,) = decode_results(answer.data)
                if call.responses and call.responses.admit(result) is CUT_SHORT:
                    self._cut_short(call, CUT_SHORT.marked(Applied.YES), now)
                    continue
                reply = router.finish(self._detach(call))
                if trial := target.pool.info.trial:
                    target.pool.outcomes.begin(trial)
                    target.pool.outcomes.record(trial, result, 0 if call.responses else now - call.arrived)
                if isinstance(result, Response):
                    result.stepped = True
                    latencies_s.append(now - call.arrived)
                    away_s += now - call.sent
                else:
                    counts.record_failure(Code.INTERNAL, now - call.arrived)
                if call.step.end:
                    router.adopt(call.queue, Row(call.queue.row.pin, call.queue.row.token), call.pin)
                if reply:
                    reply.send(result)
            elif answer.outcome is Outcome.STARTED:
                call.started = True
                if call.reply and call.reply.on_started:
                    call.reply.on_started()
            else:
                self._not_applied(self._detach(call), answer, now)
        if latencies_s:
            counts.record_successes(latencies_s, len(latencies_s), away_s / len(latencies_s), timing or Timing())
        for call in calls:
            router.consider(call.queue, now)

    def _note_position(self, call: StepCall, answer: Answer) -> None:
        """A position shows that the instance has made its claim."""
        queue, placement = call.queue, call.step.placement
        if placement and answer.position:
            claim, call.step.placement = placement.claim, None
            if not claim.fresh and queue.row.started and call.target:
                call.target.pool.counts.moves += 1
                call.target.pool.counts.failovers += not _has_given_up(queue)
            row = Row(claim.pin, claim.token, claim.holder, answer.position, reason="")
            self._router.adopt(queue, row, call.pin)
        elif call.step.token == queue.row.token and answer.position > queue.row.position:
            queue.row.position = answer.position
        queue.row.started |= answer.outcome in _CLAIM_HELD

    def _not_applied(self, call: StepCall, answer: Answer, now: float) -> None:
        router, outcome = self._router, answer.outcome
        if outcome is Outcome.REPEATED:
            router.deliver(call, decode_results(answer.data))
        elif outcome is Outcome.REFUSED:
            failure = answer.failure or call.failure
            call.step.again |= bool(failure and failure.code is Code.UNKNOWN and failure.applied is Applied.UNKNOWN)
            if isinstance(failure, Failure):
                router.fail(call, failure, now, certain=failure.code not in (*GIVEN_UP, Code.UNKNOWN))
            else:
                router.finish(call)  # It was a move.
        else:
            if outcome in (Outcome.NOT_OWNER, Outcome.FENCED):
                call.queue.disowned = call.step.token
            call.step.again |= outcome is Outcome.FENCED or (outcome is Outcome.VOID and answer.failure is not None)
            call.step.alone |= outcome is Outcome.VOID
            if outcome in (Outcome.FENCED, Outcome.VOID):
                _expect_a_rerun(call)
            if call.failure and call.step.request:
                router.fail(call, call.failure, now)
        if outcome is not Outcome.REPEATED:
            call.queue.row_for = None

    def _relay(self, target: OwnerLink, part: Part, now: float) -> None:
        call, result = target.calls.get(part.batch), part.result
        if call is None or call.reply is None:
            target.refuse_part(part)
        elif isinstance(result, Failure):  # The step goes on without its reader.
            call.reply.send(Failure.unknown(result.message))
        else:
            call.responses = call.responses or Delivered()
            result.stepped = True
            if (admitted := target.receive_part(part, call.responses)) is CUT_SHORT:
                target.refuse_part(part)
                self._cut_short(call, CUT_SHORT, now)
            elif admitted:
                if call.crashes:  # A new response clears it of suspicion.
                    call.acquit()
                    call.step.alone = False
                call.reply.send(result)

    def _cut_short(self, call: StepCall, failure: Failure, now: float) -> None:
        """Fails a step whose second run differs from its first. That ends the sequence, unless a repeat can read it."""
        if not call.repeatable:
            call.step.key = b""
        self._router.fail(self._detach(call), failure, now, certain=True)
        self._router.look_up_again(call.queue, now)


def _has_given_up(queue: SequenceQueue) -> bool:
    """Says whether a sequence's last owner lets it go while it is in good health, as in a drain."""
    owner = queue.owner
    return owner is not None and (owner.is_draining or (owner.is_up and not owner.silent))


def _expect_a_rerun(call: StepCall) -> None:
    if call.responses and (call.overtaken or call.reply is None or call.reply.done):
        call.failure, call.step.request = CUT_SHORT, b""
    elif call.responses:
        call.responses.rewind()
