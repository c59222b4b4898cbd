"""The rules for requests that were running when their instance died, any of which may be what killed it."""

import hashlib
import math
from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import PendingRequest

MAX_LONE_CRASHES = 2
NOTICE_S = 2
"""How long the controller gets to report a death, before a router goes on without it."""
REFUSED_FOR_S = 300

_MAX_INTERRUPTIONS = 5
_MAX_REFUSED = 256
_SIZE_BYTES = 8


def crashed(model: str) -> Failure:
    return Failure(
        Code.INTERNAL,
        f"this request crashed an instance of model {model!r} twice while it ran alone; the server's log has the cause",
    )


def overran(model: str, limit_s: float) -> Failure:
    return Failure(
        Code.INTERNAL,
        f"this request passed the time limit of model {model!r}, {limit_s:g} s, while it ran alone; if it needs "
        "longer, raise shoal.max_execution_secs or --max-execution-secs",
    )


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
        self._own = dict(list(self._own.items())[-_MAX_REFUSED:])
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
    alone: bool
    ran_s: float


class Suspects:
    """Holds suspects until the model has all its instances again, so that they cannot kill one after the other."""

    def __init__(self, model: str, time_limit_s: float) -> None:
        self._model = model
        self._time_limit_s = time_limit_s
        self.waiting: dict[PendingRequest, _Loss | None] = {}
        """Each suspect, with the loss that has not been judged yet."""
        self._listed: frozenset[str] = frozenset()
        self._restarting = False
        self._changed_at = -math.inf
        self._free_since = math.inf

    def add(self, pending: PendingRequest, instance: str, now: float, *, alone: bool, ran_s: float) -> None:
        pending.crashes += 1
        self.waiting[pending] = _Loss(instance, now, alone, ran_s)
        self._changed_at, self._free_since = now, math.inf

    def follow(self, listed: frozenset[str], restarting: bool, now: float) -> None:
        """Takes the instances of the routing table, and whether the controller is starting another."""
        if (listed, restarting) != (self._listed, self._restarting):
            self._listed, self._restarting, self._changed_at = listed, restarting, now

    def reconnected(self, instance: str) -> None:
        """Only the link had broken, which is no request's fault."""
        for pending, loss in self.waiting.items():
            if loss and loss.instance == instance:
                self.waiting[pending] = None

    def judge(self, now: float) -> list[tuple[PendingRequest, Failure, bool]]:
        """Returns the suspects that must fail, each with whether its payload is to blame."""
        verdicts = []
        for pending, loss in list(self.waiting.items()):
            if pending.phase is Phase.DONE:
                del self.waiting[pending]
            elif loss and (loss.instance not in self._listed or now >= loss.at + NOTICE_S):
                self.waiting[pending] = None
                pending.lone_crashes += loss.alone
                if loss.alone and loss.ran_s >= self._time_limit_s:
                    verdicts.append((pending, overran(self._model, self._time_limit_s), True))
                elif pending.lone_crashes >= MAX_LONE_CRASHES:
                    verdicts.append((pending, crashed(self._model), True))
            elif not loss and pending.crashes >= _MAX_INTERRUPTIONS:
                verdicts.append((pending, interrupted(self._model, pending.crashes), False))
        for pending, _, _ in verdicts:
            del self.waiting[pending]
        return verdicts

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
