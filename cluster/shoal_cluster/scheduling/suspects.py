"""The rules for requests that were running when their instance died, any of which may be what killed it.

| The request | What happens |
|---|---|
| It met its first death, which was a kill from outside. | It runs again at once, like any other. |
| It met a crash, or a second death. | It waits for all the model's instances, and then runs alone, on probation. |
| It is a stream that has met one crash. | It waits in the same way, and then resumes together with the others. |
| It was the only likely cause. | `Blamable.blame` counts that, and may fail it. |
| It has met five deaths. | It fails, but is not to blame. |

A new response clears a stream.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.scheduling.blame import NOTICE_S
from shoal_cluster.scheduling.messages import Cleared
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.scheduler import PendingRequest, SentBatch
from shoal_cluster.scheduling.targets import Target

REFUSED_FOR_S = 300

_MAX_INTERRUPTIONS = 5
_SEASONED_S = 10
_QUIET_S = 0.25
MAX_REFUSED = 256
_SIZE_BYTES = 8


def interrupted(model: str, times: int) -> Failure:
    return Failure(
        Code.INTERNAL,
        f"an instance of model {model!r} was lost each of the {times} times that it ran this request; "
        "the server's log has the cause",
    )


class Denylist:
    """The payloads that have killed an instance of one revision, which are refused for a while."""

    def __init__(self, model: str) -> None:
        self.refusal = Failure(
            Code.INVALID_ARGUMENT,
            f"an identical request has crashed or hung an instance of model {model!r}, so it is refused for "
            f"{REFUSED_FOR_S} s; the server's log has the cause",
        )
        self.sizes: set[int] = set()
        """The sizes of the listed requests. No request of another size is hashed."""
        self._own: dict[bytes, float] = {}
        self._elsewhere: frozenset[bytes] = frozenset()

    def add(self, request: Request, size_bytes: int, now: float) -> None:
        self._own[_digest(request, size_bytes)] = now + REFUSED_FOR_S
        self._own = dict(list(self._own.items())[-MAX_REFUSED:])
        self.sizes.add(size_bytes)

    def own(self, now: float) -> list[bytes]:
        """Returns the digests that this router has added, for the other routers."""
        self._own = {digest: until for digest, until in self._own.items() if until > now}
        return list(self._own)

    def follow(self, digests: frozenset[bytes]) -> None:
        """Takes the digests that all the routers have reported."""
        self._elsewhere = digests
        self.sizes = {int.from_bytes(digest[:_SIZE_BYTES]) for digest in (*self._own, *digests)}

    def has(self, request: Request, size_bytes: int, now: float) -> bool:
        if size_bytes not in self.sizes:
            return False
        digest = _digest(request, size_bytes)
        return self._own[digest] > now if digest in self._own else digest in self._elsewhere


def _digest(request: Request, size_bytes: int) -> bytes:
    payload = msgspec.msgpack.encode((request.inputs, request.by_policy, request.parameters), order="deterministic")
    return size_bytes.to_bytes(_SIZE_BYTES) + hashlib.sha256(payload).digest()


@dataclass(slots=True)
class _Loss:
    """The loss of a link while a request ran. The instance may have died, or may yet come back."""

    instance: str
    at: float
    ran_s: float
    alone: bool
    """Whether nothing else was running."""
    stood_out: bool
    """Whether it was on probation, and only streams that had given responses were running besides."""


class Ruling(NamedTuple):
    """What becomes of a suspect."""

    pending: PendingRequest
    failure: Failure | None = None
    """Without one, it runs again like any other request."""
    is_to_blame: bool = False


class Suspects:
    """The suspects of one revision in one router."""

    def __init__(self, model: str, time_limit_s: float) -> None:
        self._model = model
        self._time_limit_s = time_limit_s
        self.waiting: dict[PendingRequest, _Loss | None] = {}
        """Each suspect, with the loss that has not been judged yet."""
        self.on_probation: SentBatch | None = None
        """The batch of the one suspect that is running."""
        self.probation_ends = -math.inf
        """When the next may run, even if that one is a stream that has stayed quiet."""
        self._host: Target | None = None
        self._listed: frozenset[str] = frozenset()
        self._restarting = self._crashed = self._is_investigating = False
        self._changed_at = -math.inf
        self._free_since = math.inf

    def instance_lost(self, target: Target, now: float) -> None:
        """Takes the requests of an instance's batches that may have killed it."""
        work = target.work()
        # If none is known to have started, the news that the first one had may be lost.
        running = [batch for batch in work if batch.started] or work[:1]
        tried = self.on_probation if self.on_probation in work else None
        stands_out = bool(tried and tried.started and all(batch is tried or batch.has_answered() for batch in running))
        if tried:
            self.end_probation(tried)
        for batch in reversed(work):
            is_joined = batch.joined or target.has_foreign_streams
            alone = running == [batch] and len(batch.requests) == 1 and batch.started and not is_joined
            for pending in reversed(batch.live()):
                if batch in running or pending.crashes:
                    if batch is tried or not stands_out:
                        pending.crashes += 1
                    self.waiting[pending] = _Loss(
                        target.name, now, now - batch.began, alone, stands_out and batch is tried
                    )
                    self._changed_at = now
                    self._free_since = math.inf

    def begin_probation(self, pending: PendingRequest, host: Target) -> SentBatch:
        del self.waiting[pending]
        self.on_probation = SentBatch([pending], pending.rows, pending.level, rerun=True)
        self.probation_ends = math.inf
        self._host, host.has_suspect = host, True
        return self.on_probation

    def put_back(self, batch: SentBatch, now: float) -> None:
        """Takes a suspect that its instance has returned, as when another router's is on probation there."""
        self.waiting = dict.fromkeys(batch.live()) | self.waiting
        self.end_probation(batch)
        self.probation_ends = now + _QUIET_S / 4

    def still_running(self, batch: SentBatch, now: float) -> None:
        """An idle stream must not hold up the other suspects. The wait grows, as it may only be slow to crash."""
        if batch is self.on_probation:
            self.probation_ends = now + _QUIET_S * 4 ** max(batch.requests[0].crashes - 1, 0)

    def end_probation(self, batch: SentBatch) -> None:
        if batch is self.on_probation and self._host:
            self._host.has_suspect = False
            self._host.send(Cleared())
            self.on_probation = self._host = None
            self.probation_ends = -math.inf

    def follow(self, info: RevisionInfo, now: float) -> None:
        listed = frozenset(info.instances)
        if (listed, info.restarting) != (self._listed, self._restarting):
            self._changed_at = now
        self._listed = listed
        self._restarting = info.restarting
        self._crashed = info.crashed
        self._is_investigating = info.is_investigating

    def reconnected(self, instance: str) -> None:
        """Only the link had broken, which is no request's fault."""
        for pending, loss in self.waiting.items():
            if loss and loss.instance == instance:
                self.waiting[pending] = None

    def judge(self, now: float) -> list[Ruling]:
        """Returns the suspects that need wait no longer for a run of their own."""
        rulings = []
        for pending, loss in list(self.waiting.items()):
            if pending.phase is Phase.DONE:
                del self.waiting[pending]
                continue
            ruling = None
            if loss and (now >= loss.at + NOTICE_S or not (loss.instance in self._listed or self._is_investigating)):
                self.waiting[pending] = None
                ruling = self._judge_loss(pending, loss)
            if not (ruling and ruling.failure) and not self.waiting[pending] and pending.crashes >= _MAX_INTERRUPTIONS:
                ruling = Ruling(pending, interrupted(self._model, pending.crashes))
            if ruling:
                del self.waiting[pending]
                rulings.append(ruling)
        return rulings

    def _judge_loss(self, pending: PendingRequest, loss: _Loss) -> Ruling | None:
        is_explained = loss.instance not in self._listed and not self._is_investigating
        was_killed = is_explained and self._restarting and not self._crashed
        if was_killed and pending.streamed and loss.ran_s >= _SEASONED_S:
            return Ruling(pending)  # It may be a stream that has had nothing new to say.
        is_unlucky = was_killed and bool(pending.streamed)  # A kill may come at any time in a long replay.
        if loss.stood_out or (loss.alone and not is_unlucky):
            ran_s = loss.ran_s if loss.alone and not pending.streamed else 0  # A stream's limit is for each step.
            if failure := pending.blame(self._model, ran_s, self._time_limit_s):
                return Ruling(pending, failure, is_to_blame=True)
        return Ruling(pending) if was_killed and pending.crashes == 1 else None

    def next_ruling(self) -> float:
        return min((loss.at + NOTICE_S for loss in self.waiting.values() if loss), default=math.inf)

    def take_first_offenders(self) -> list[PendingRequest]:
        taken = [pending for pending, loss in self.waiting.items() if not loss and pending.crashes <= 1]
        for pending in taken:
            del self.waiting[pending]
        return [pending for pending in taken if pending.phase is not Phase.DONE]

    @property
    def next_to_run(self) -> PendingRequest | None:
        """The suspect whose turn it is, if `held_until` has last found their time to have come."""
        is_due = self._free_since != math.inf and not self.on_probation
        return next(iter(self.waiting), None) if is_due else None

    def held_until(self, connected: int, now: float) -> float:
        """Returns the time from which suspects may run. Once that has come, it stays the same."""
        if self._restarting:
            self._free_since = math.inf
        elif connected < len(self._listed) and now < self._changed_at + NOTICE_S:
            self._free_since = math.inf
            return self._changed_at + NOTICE_S
        else:
            self._free_since = min(self._free_since, now)
        return self._free_since
