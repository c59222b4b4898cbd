"""The calls that a running batch makes to other models. A call that can reach a sequence belongs to one request.

Its key derives from that request's, so a second run repeats no step. A call from a shared batch is barred. If it
reaches a sequence, at any depth, it is refused there and the batch is void.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec

from shoal_cluster.core.errors import Applied, InvalidRequest, Unavailable
from shoal_cluster.core.request import NOT_RUN, VOID, Failure, Request, Result, derive_key, mint_request_id
from shoal_cluster.scheduling.effects import Effects
from shoal_cluster.sequences.tether import Tether

_UNWANTED = "the request that makes this call was cancelled, or has been given to another instance"
_DIVERGED = "an earlier run of this request made other calls; make the same calls for the same request"
_MAX_REFUSED = 64


def refused_call(model: str, failure: Failure) -> Failure:
    """Models match on these words of Triton's, which it uses for a call that it could not submit."""
    return msgspec.structs.replace(failure, message=f"Model {model} - Error when running inference: {failure.message}")


class _Refused(NamedTuple):
    """A call that was not applied, and that no applied call has gone past."""

    kind: Hashable
    number: int
    call: Request
    failure: Failure

    @property
    def was_step(self) -> bool:
        return bool(self.call.sequence_id) or self.failure.needs_start


class OutgoingCalls:
    """One batch's calls. Any thread may use it."""

    def __init__(
        self,
        parent: Request | None,
        confirm: Callable[[], bool] = lambda: True,
        renew: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`parent` is None for a shared batch. `confirm` blocks, and says whether this run of it is still wanted.

        `renew` is that of its calls' tethers.
        """
        self.parent = parent
        self.effects = Effects()
        self.is_void = False
        self._confirm = confirm
        self._renew = renew
        self._run = str(mint_request_id())
        self._lock = threading.Lock()
        self._counts: Counter[Hashable] = Counter()
        self._open: dict[int, tuple[Hashable, int, Tether]] = {}
        """The kind, the count and the tether of each call that may reach a sequence, by its identity."""
        self._refused: deque[_Refused] = deque(maxlen=_MAX_REFUSED)

    def begin(self, model: str, target: str, call: Request, turn: int | None = None) -> None:
        """Gives a call its key, or bars it. Raises ShoalError if it must not be made.

        `turn` counts the executions of an iterative request.
        """
        parent = self.parent
        call.barred |= parent is None or parent.barred or self.is_void
        if parent is None:
            return
        call.incidental = parent.incidental
        # The event loop brings the confirmation, and takes the lock when another call ends.
        is_wanted = call.barred or self._confirm()
        with self._lock:
            if not is_wanted or (self.effects.diverged and not call.barred):
                self.effects.missed = True
                raise InvalidRequest(_DIVERGED) if is_wanted else Unavailable(_UNWANTED)
            count = self._count(kind := (turn, target, call.sequence_id), call)
            if turn is not None:
                parent = msgspec.structs.replace(parent, request_id=f"{parent.request_id}/{turn}")
            derive_key(call, model, parent, target, call.sequence_id, count)
            if not call.barred:
                passed = {r.call.request_id: r.failure for r in self._refused if r.kind == kind and r.was_step}
                self._open[id(call)] = kind, count, Tether(self._run, self._renew, -math.inf, passed)
        if tether := self.tether_of(call):
            tether.until = self._renew()

    def tether_of(self, call: Request) -> Tether | None:
        """Only an open call that has a key, and may reach a sequence, has one."""
        return entry[2] if call.request_id and (entry := self._open.get(id(call))) else None

    def end(self, call: Request, result: Result) -> None:
        """Takes the final result of a call that has begun."""
        self.is_void |= isinstance(result, Failure) and result.voids
        if not call.barred:
            with self._lock:
                kind, count, tether = self._open.pop(id(call))
                if isinstance(result, Failure) and result.applied is Applied.NO:
                    self._refused.append(_Refused(kind, count, call, result))
                elif tether.passed:  # The journal has those now, so sending one again makes a new call.
                    rest = [refused for refused in self._refused if refused.call.request_id not in tether.passed]
                    self._refused = deque(rest, _MAX_REFUSED)
                was_refused = isinstance(result, Failure) and result.code in NOT_RUN
                self.effects.add(result, was_step=bool(call.sequence_id) or was_refused)

    @property
    def applied(self) -> Applied:
        return Applied.UNKNOWN if self._open else self.effects.applied

    def judge(self, result: Result) -> Result:
        """Returns a result of the batch with what it must say of its calls."""
        if self.is_void:
            return VOID
        if isinstance(result, Failure):
            return self.effects.explain(result, self.applied)
        result.stepped = self.applied is not Applied.NO
        result.called = True
        return result

    def _count(self, kind: Hashable, call: Request) -> int:
        """A call that was not applied keeps its count when it is sent again. In another run it may not be refused."""
        for index, refused in enumerate(self._refused):
            if refused.kind == kind and _payload(refused.call) == _payload(call):
                del self._refused[index]
                return refused.number
        self._counts[kind] += 1
        return self._counts[kind]


def _payload(call: Request) -> tuple[object, ...]:
    return call.inputs, call.outputs, call.parameters, call.start, call.end
