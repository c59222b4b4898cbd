"""One revision of a model in one gateway."""

import asyncio
import contextlib
import operator
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import cached_property, partial, reduce
from time import monotonic
from typing import Any

import msgspec

from shoal_cluster.config.ensemble import EnsembleStep, steps_of, upstream_steps
from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import Applied, Code, FailedPrecondition, InvalidRequest, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.rows import RowCursor
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.large_requests import LargeRequest
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.runtime.probes import is_running
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.dynamic_batcher import DynamicBatcher
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.ensemble_run import Members
from shoal_cluster.scheduling.ensemble_scheduler import EnsembleScheduler
from shoal_cluster.scheduling.messages import Done, Message, Part, Ping, Pong, Room, Started, Usage, Waiting
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Phase, RequestQueue
from shoal_cluster.scheduling.routing_table import Report, RevisionInfo
from shoal_cluster.scheduling.scheduler import PendingRequest, Scheduler
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.traffic import Outcomes, Trial
from shoal_cluster.scheduling.validation import BatchingInfo, RequestValidator
from shoal_cluster.sequences.answers import digest_of
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.tether import StrayingReply
from shoal_cluster.sequences.ways import Leads

_DECODER = msgspec.msgpack.Decoder(Done | Part | Started | Waiting | Room | Usage | Pong | Ping)
_RUNNING = Phase.RUNNING
_PROBE_EVERY_S = 2
_PARTS_PER_INSTANCE = 2
_GUESSED_INSTANCES = 2
_STREAMS_AFTER_ALL = Failure(Code.UNAVAILABLE, "the model has turned out to stream, now that it is open; try again")


class _TrialReply(Reply):
    """Watches a request during a rollout, and has the old version serve it if the candidate fails.

    A stream is judged by the time to its first response.
    """

    client: Reply
    trial: Trial
    outcomes: Outcomes
    began: float
    fall_back: Callable[[], object]
    """Returns something true if the old version has taken the request."""
    first_s: float = 0

    def write(self, result: Result) -> None:
        has_responded = bool(self.first_s)
        self.first_s = self.first_s or monotonic() - self.began
        if result.final:
            self.outcomes.record(self.trial, result, self.first_s)
        may_repeat = not has_responded and result.applied is Applied.NO
        if not (isinstance(result, Failure) and result.is_fault and may_repeat and self.fall_back()):
            self.client.send(result)

    def abandon(self) -> None:
        if not (self.done or self.first_s):
            self.outcomes.record(self.trial, None, monotonic() - self.began)
        self.cancel()


class ServedModel:
    """Connects one revision's scheduler to the clock and to the links to its instances."""

    def __init__(
        self,
        revision: str,
        info: RevisionInfo,
        counts: Counts,
        settings: Settings,
        account: RequestAccount,
        members: Members,
        find_journal: Callable[[str], JournalClient | None],
        wake: Callable[[str, int], Coroutine[Any, Any, object]] | None = None,
    ) -> None:
        self.revision = revision
        self.info = info
        self.spec = info.spec()
        self.validator = RequestValidator(self.spec)
        self.counts = counts
        self._members = members
        self._find_journal = find_journal
        self._refusal: Failure | None = None
        self.journal_error = ""
        self._policy = BatchPolicy.of(self.spec)
        self._batcher = DynamicBatcher(
            info.model,
            self._policy,
            counts,
            account,
            settings.instance_wait_secs,
            self.spec.options.max_execution_secs or settings.max_execution_secs,
        )
        self._batcher.on_silent = self._probe_process
        self._batcher.on_stray = self._strayed
        self._batcher.may_call = self.spec.may_call
        self._probes: dict[str, asyncio.Task[None]] = {}
        self.scheduler: Scheduler = self._batcher
        if self.spec.is_ensemble:
            self.scheduler = EnsembleScheduler(self.spec, members, counts, account, self._run_ended)
        self._ticker = Ticker(self.scheduler.advance)
        self.links = LinkPool(_DECODER, settings, self._opened, self._received, self._closed, pause=self._pause)
        self._large: RequestQueue[LargeRequest] = RequestQueue(BatchPolicy(), account, lambda large, now: None)
        """It only charges them to the memory budget."""
        self._outcomes = Outcomes()
        self._waking: asyncio.Task[object] | None = None
        self._wake_priority = 0
        """That of the most urgent request for which it has asked to be woken, if it still waits."""
        self.baseline: ServedModel | None = None
        """During its rollout, the revision that serves what it fails."""
        self.leads: dict[str, Leads] = {}
        """The members that each output needs, and under "" all of them. A model that can call others is its own."""
        self._wake, self._settings = wake, settings
        self.update(info)

    @property
    def ready(self) -> bool:
        if self.spec.is_ensemble:
            return all(map(self._members.is_ready, self.steps))
        if self.spec.stateful and self.journal_error:
            return False
        if self.info.dormant:
            return True
        names = (name for name in self.info.instances if name not in self.info.draining)
        if self.spec.stateful:  # Its sequence router has the links to its instances.
            return any(names)
        targets = self._batcher.targets
        return any(not (targets[name].silent if name in targets else self.links.links[name].failed) for name in names)

    @property
    def lacks_room(self) -> bool:
        """Whether streams may be waiting for it, here or at another router. An ensemble cannot tell."""
        return self.spec.is_ensemble or not all(target.room for target in self._batcher.targets.values())

    @property
    def is_candidate(self) -> bool:
        return bool(self.info.trial and self.info.trial.is_candidate)

    @property
    def reach(self) -> Reach:
        if self.spec.stateful:
            return Reach.CALLS | Reach.STEPS
        reach = reduce(operator.or_, map(self._members.reach_of, self.steps), Reach.NONE)
        if self._batcher.makes_calls:
            reach |= Reach.CALLS
        if self._batcher.calls_sequences:
            reach |= Reach.STEPS
        if self.spec.may_call and not self._batcher.has_answered:
            reach |= Reach.UNTRIED
        return reach if self.info.current else reach & ~Reach.UNTRIED

    @property
    def plan(self) -> bytes:
        """A digest of what the keys of its calls depend on: its steps, and which of them are decoupled."""
        forks = [step.position for step in self.steps if self.spec.decoupled and self._is_decoupled(step)]
        return digest_of([step.model for step in self.steps], *forks)

    def plan_for(self, batching: BatchingInfo) -> bytes:
        """The keys of a large request's calls also depend on where its parts begin."""
        return digest_of(self.plan, self.spec.max_batch_size) if batching.is_large else self.plan

    @cached_property
    def steps(self) -> list[EnsembleStep]:
        return steps_of(self.spec.config)

    @cached_property
    def steps_by_output(self) -> dict[str, list[EnsembleStep]]:
        return {output: upstream_steps(self.steps, [output]) for output in self.spec.outputs} if self.steps else {}

    def level_of(self, request: Request) -> int:
        return self._policy.level_of(request.priority)

    def limited_priority(self, priority: int, most_urgent: int) -> int:
        return self._policy.limited(priority, most_urgent)

    def report(self, report: Report) -> None:
        now = monotonic()
        if self.info.trial and not self.spec.stateful:
            report.trials[self.revision] = self._outcomes
        if refused := self._batcher.denylist.own(now):
            report.refused[self.revision] = refused
        if self.scheduler.unfinished:
            targets = self._batcher.targets.values()
            report.in_use |= {self.revision, *(t.name for t in targets if any(batch.live() for batch in t.work()))}
            report.queues[self.revision] = self.scheduler.depths
        for target in self._batcher.targets.busy:
            if seconds := max((int(now - b.began) for b in target.batches.values() if b.started), default=0):
                report.running_s[target.name] = seconds

    def update(self, info: RevisionInfo) -> None:
        if info.config != self.info.config:
            was_decoupled, self.spec = self.spec.decoupled, info.spec()
            if self.spec.decoupled != was_decoupled:  # Its first response would be taken for the whole answer.
                self.scheduler.close(_STREAMS_AFTER_ALL, monotonic())
            self.validator = RequestValidator(self.spec)
        settings = self._settings
        wait_s = settings.placement_timeout_secs + settings.load_timeout_secs if info.dormant else 0
        self._batcher.wait_for_instances(wait_s or settings.instance_wait_secs, monotonic())
        is_from_a_new_controller, self.info = info == self.info, info
        if is_from_a_new_controller or not (info.dormant and info.restarting):
            priority, self._wake_priority = self._wake_priority, 0
            if info.dormant and self.scheduler.unfinished:
                self.wake(priority)
        if info.refusal:
            self.scheduler.close(Failure(Code.UNAVAILABLE, info.refusal), monotonic())
        self.links.update({} if self.spec.stateful else info.instances)
        for name in self._batcher.targets:
            self._batcher.targets.set_draining(name, name in info.draining)
        self._batcher.suspects.follow(info, monotonic())
        self._batcher.denylist.follow(info.refused)
        self._ticker.wake()

    def wake(self, priority: int = 0) -> None:
        """Tells the controller of a request to a sleeping model sooner than the next report would, and how urgent."""
        priority = priority or self._policy.default_level or self.spec.options.default_priority_level
        if self._wake and not 0 < self._wake_priority <= priority:
            self._wake_priority, self._waking = priority, spawn(self._wake(self.revision, priority))

    def is_reshaped_by(self, info: RevisionInfo) -> bool:
        """Says whether a change concerns more than its instances, so that the models' plans must be made again."""
        old = self.info
        is_named_elsewhere = bool(info.labels) or self.spec.is_ensemble or self.spec.may_call or not info.current
        has_other_share = (old.current, old.weight, old.trial) != (info.current, info.weight, info.trial)
        return has_other_share or (is_named_elsewhere and old.config != info.config)

    def has_news(self) -> bool:
        """Says whether `report` or its links may have anything to add. It is asked of every revision, and often."""
        is_busy = self.scheduler.unfinished or self._batcher.targets.busy
        return bool(is_busy or self.info.trial or self._batcher.denylist.sizes or self.links.has_fallen_back)

    def avoid_callers(self, request: Request, batching: BatchingInfo) -> BatchingInfo:
        """Keeps a call away from the instances that wait for it. Raises FailedPrecondition if there is no other."""
        if not (waiting := frozenset(self.info.instances.keys() & request.callers)):
            return batching
        if not self.has_instance_besides(waiting):
            raise FailedPrecondition(
                f"every instance of model {self.info.model!r} is waiting for this call, so it could never run; "
                "raise the count of its instance_group"
            )
        return msgspec.structs.replace(batching, layout=None, avoid=waiting)

    def has_instance_besides(self, names: Iterable[str]) -> bool:
        return self.info.restarting or bool(self.info.instances.keys() - self.info.draining - set(names))

    def submit(self, request: Request, batching: BatchingInfo, reply: Reply, deadline: float) -> PendingRequest | None:
        """Queues a validated request. Returns None if it runs in parts, or was refused and `reply` has the reason."""
        policies = batching.policies
        if self._refusal:  # The request may have waited for the journal meanwhile.
            reply.send(self._refusal)
            return None
        if (
            batching.is_split
            and not self.info.current
            and (again := self._submit_to_baseline(request, reply, deadline))
        ):
            return again[0]  # It was withdrawn while the request waited for the journal.
        if batching.is_split and self.info.trial:
            return self._submit_on_trial(self.info.trial, request, batching, reply, deadline)
        if batching.is_large:
            self._submit_in_parts(request, batching, reply, deadline)
            return None
        if (
            policies
            and not (self.spec.is_ensemble or self.info.dormant)
            and policies.isdisjoint(self.info.wanted_policies)
        ):
            reply.send(_no_such_policy(self.info, policies))
            return None
        if pending := self.scheduler.submit(request, batching, reply, monotonic(), deadline):
            self._hold(pending)
        if pending and pending.phase is _RUNNING:
            self._ticker.wake_by(self._batcher.next_probe)
        else:
            self._ticker.wake()
        return pending

    def hand_over(self, successor_of: "Callable[[ServedModel, bool], ServedModel | None]") -> None:
        """Passes on the streams that wait for a revision which has been replaced, as its own may never end."""
        for pending in self.scheduler.unstarted():
            successor = None if pending.avoid or pending.policies else successor_of(self, pending.is_pinned)
            if successor and (batching := self._batching_at(successor, pending.request)):
                self.scheduler.pass_on(pending, successor.scheduler, batching)
                successor._expect(pending.reply)
                successor._hold(pending)
                successor._ticker.wake()

    def close(self, failure: Failure) -> None:
        self._refusal = failure
        if self._waking:
            self._waking.cancel()
        self.scheduler.close(failure, monotonic())
        self.links.update({})
        self._ticker.stop()

    def _submit_in_parts(self, request: Request, batching: BatchingInfo, reply: Reply, deadline: float) -> None:
        def submit(part: Request, own: Reply) -> None:
            charged = msgspec.structs.replace(self.validator.validate(part), size_bytes=0)  # They are the whole's.
            self.submit(part, charged, own, deadline)

        request.ensure_key()
        large = LargeRequest(
            level=self.level_of(request),
            size_bytes=batching.size_bytes,
            sender=reply.sender,
            tenant=request.tenant,
            model=self.spec.name,
            request=request,
            reply=reply,
            part_rows=self.spec.max_batch_size,
            submit=submit,
            at_once=lambda: _PARTS_PER_INSTANCE * (len(self.info.instances) or _GUESSED_INSTANCES),
            reach=lambda: self.reach,
            finished=partial(self._large.move, phase=Phase.DONE),
            cursor=RowCursor(request.inputs),
            is_serial=request.doubted_since is not None,  # A later run's calls are checked only if they are not barred.
        )
        self._large.make_room(large, monotonic())
        if refusal := self._large.refusal(large.level, large.size_bytes):
            self.counts.record_failure(refusal.code)
            reply.send(refusal)
            return
        reply.on_cancel = large.cancel
        self._large.put(large, 0, Phase.HELD)
        large.advance()

    def _submit_on_trial(
        self, trial: Trial, request: Request, batching: BatchingInfo, reply: Reply, deadline: float
    ) -> PendingRequest | None:
        fall_back = partial(self._submit_to_baseline, request, reply, deadline)
        watched = _TrialReply(reply, trial, self._outcomes, monotonic(), fall_back, sender=reply.sender, outer=reply)
        reply.on_cancel, watched.on_started = watched.abandon, reply.on_started
        self._outcomes.begin(trial)
        return self.submit(request, msgspec.structs.replace(batching, is_split=False), watched, deadline)

    def _submit_to_baseline(
        self, request: Request, reply: Reply, deadline: float
    ) -> tuple[PendingRequest | None] | None:
        """Returns what the old version's `submit` returned, or None if that version cannot take the request."""
        if self.baseline and (batching := self._batching_at(self.baseline, request)):
            self.baseline._expect(reply)
            return (self.baseline.submit(request, msgspec.structs.replace(batching, is_split=True), reply, deadline),)
        return None

    def _batching_at(self, other: "ServedModel", request: Request) -> BatchingInfo | None:
        """Returns None if a request to this revision cannot run on another."""
        may_have_run = request.is_repeatable or request.doubted_since is not None
        if (
            request.sequence_id
            or (may_have_run and self._has_other_keys_than(other, request))
            or (request.addressing and other.spec.signatures != self.spec.signatures)
        ):
            return None
        inputs = dict(request.inputs)
        if self.spec.seed_input not in other.spec.inputs:
            inputs.pop(self.spec.seed_input, None)
        try:
            batching = other.validator.validate(msgspec.structs.replace(request, inputs=inputs))
        except InvalidRequest:
            return None
        request.inputs = inputs
        return batching

    def _strayed(self, request: Request, reply: Reply) -> Reply | None:
        if not (journal := self._find_journal(self.spec.name)):
            return None
        return StrayingReply.around(reply, self.spec.name, request, journal) if request.request_id else reply

    def _expect(self, reply: Reply) -> None:
        """Prepares for a request that was meant for another revision."""
        if self.info.dormant:
            self.wake()
        if lot := reply.find_lot():
            lot.serve(self.spec.name, 0, self.revision)

    def _hold(self, pending: PendingRequest) -> None:
        pending.reply.on_cancel = partial(self._cancel, pending)
        if self.spec.decoupled and not self.spec.is_ensemble:
            pending.reply.ask_to_stop = partial(self._batcher.ask_to_stop, pending)

    def _is_decoupled(self, step: EnsembleStep) -> bool:
        with contextlib.suppress(ShoalError):  # The step itself will say that its model is not served.
            return self._members.spec_of(step).decoupled
        return False

    def _has_other_keys_than(self, other: "ServedModel", request: Request) -> bool:
        """Says whether a request could step a sequence twice if one of its attempts ran on each revision."""
        steps = [*self.steps, *other.steps]
        could_step, sizes = any(map(self._members.could_step, steps)), {s.spec.max_batch_size for s in (self, other)}
        if len(sizes) > 1 and self.spec.rows_in(request) > min(sizes):
            return could_step or self.spec.may_call or other.spec.may_call
        return self.plan != other.plan and could_step

    def _cancel(self, pending: PendingRequest) -> None:
        self.scheduler.cancel(pending, monotonic())
        self._ticker.wake()

    def _probe_process(self, name: str) -> None:
        if name not in self._probes:
            self._probes[name] = spawn(self._recall_if_paused(name, self.info.instances[name]))

    async def _recall_if_paused(self, name: str, address: Address) -> None:
        try:
            if not await is_running(address.node_id, address.pid):
                self._batcher.recall(name)
                self._ticker.wake()
            await asyncio.sleep(_PROBE_EVERY_S)
        finally:
            del self._probes[name]

    def _run_ended(self) -> float:
        self.counts.last_inference_ms = int(time.time() * 1e3)
        self._ticker.wake()
        return monotonic()

    def _opened(self, name: str, channel: Channel) -> None:
        self._batcher.connected(name, channel.send, self.links.links[name].local, monotonic(), self.info.policies[name])
        self._batcher.targets.set_draining(name, name in self.info.draining)
        self._ticker.wake()

    def _received(self, name: str, message: Message) -> None:
        self.counts.last_inference_ms = int(time.time() * 1e3)
        self._batcher.receive(name, message, monotonic())
        if self._batcher.unfinished:
            self._ticker.wake()

    def _pause(self, name: str, paused: bool) -> bool:
        self._ticker.wake()
        return self._batcher.targets.pause(name, paused)

    def _closed(self, name: str) -> None:
        self._ticker.wake()
        self._batcher.disconnected(name, monotonic())


def _no_such_policy(info: RevisionInfo, policies: frozenset[str]) -> Failure:
    return Failure(
        Code.INVALID_ARGUMENT,
        f"the request has buffers only for the host policies {sorted(policies)}, but the instances of model "
        f"{info.model!r} run under {sorted(info.wanted_policies)}; add a plain buffer, or one for those",
    )
