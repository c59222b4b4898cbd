"""The calls that a running batch makes to other models. A call that can reach a sequence belongs to one request.

Its key derives from that request's, so a second run repeats no step. A call from a shared batch is barred. If it
reaches a sequence, at any depth, it is refused there and the batch is void.

A model may go on without a step that was refused. Another run must then be refused it too. So only a first run may do
that, as no other can be ahead of it, and its next call has the refusal stored.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec

from shoal_cluster.core.errors import Applied, Code, InvalidRequest, Unavailable
from shoal_cluster.core.request import NOT_RUN, VOID, Failure, Request, RequestId, Result, derive_key, mint_request_id
from shoal_cluster.scheduling.effects import Effects
from shoal_cluster.sequences.tether import Refusal, Tether

_MAX_REFUSED = 1024
_UNWANTED = "the request that makes this call was cancelled, or has been given to another instance"
_DIVERGED = "an earlier run of this request made other calls; make the same calls for the same request"
_NOT_FIRST = "an earlier run may yet make a call that this one was refused, so this one cannot go on without it"
_TOO_MANY = f"{_MAX_REFUSED} of this request's calls have been refused, and none applied since"
_MISSED = Refusal(Code.UNAVAILABLE, "an earlier run of this call was refused a step, and the request has gone on", 1)


def refused_call(model: str, failure: Failure) -> Failure:
    """Models match on these words of Triton's, which it uses for a call that it could not submit."""
    return msgspec.structs.replace(failure, message=f"Model {model} - Error when running inference: {failure.message}")


class _Call(NamedTuple):
    """A call that may reach a sequence."""

    kind: Hashable
    number: int
    times: int
    """How often it has been sent under that number."""
    payload: tuple[object, ...]
    tether: Tether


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
        self._open: dict[int, _Call] = {}
        """By the identity of each request."""
        self._refused: dict[RequestId, tuple[_Call, Refusal]] = {}
        """The refused calls that may have been steps, and that no call has gone past yet, by their keys."""

    def begin(self, model: str, target: str, call: Request, turn: int | None = None) -> None:
        """Gives a call its key, or bars it. Raises ShoalError if it must not be made.

        `turn` counts the executions of an iterative request.
        """
        parent = self.parent
        call.barred |= parent is None or parent.barred or self.is_void
        if parent is None:
            return
        call.incidental = parent.incidental
        if turn is not None:
            parent = msgspec.structs.replace(parent, request_id=f"{parent.request_id}/{turn}")
        # The event loop brings the confirmation, and takes the lock when another call ends.
        is_wanted = call.barred or self._confirm()
        until = -math.inf if call.barred else self._renew()
        kind, payload = (turn, target, call.sequence_id), _payload_of(call)
        with self._lock:
            number, times = self._number_for(kind, payload)
            derive_key(call, model, parent, target, call.sequence_id, number)
            if call.barred:
                return
            if error := self._objection(parent) if is_wanted else Unavailable(_UNWANTED):
                self.effects.missed = True
                raise error
            passed = {key: refusal for key, (_, refusal) in self._refused.items()}
            tether = Tether(model, self._run, self._renew, until, passed)
            self._open[id(call)] = _Call(kind, number, times, payload, tether)

    def tether_of(self, call: Request) -> Tether | None:
        """Only an open call that has a key, and may reach a sequence, has one."""
        return own.tether if call.request_id and (own := self._open.get(id(call))) else None

    def end(self, call: Request, result: Result) -> None:
        """Takes the final result of a call that has begun."""
        self.is_void |= isinstance(result, Failure) and result.voids
        if call.barred:
            return
        with self._lock:
            own = self._open.pop(id(call))
            was_step = bool(call.sequence_id) or (isinstance(result, Failure) and result.code in NOT_RUN)
            self.effects.add(result, was_step=was_step)
            if isinstance(result, Failure) and result.applied is Applied.NO:
                if earlier := own.tether.earlier:
                    if own.times < earlier.times:
                        self._refused[call.request_id] = own, earlier
                elif call.request_id and (was_step or result.missed):
                    self._refused[call.request_id] = own, Refusal(result.code, result.message, own.times)
                return
            for key in own.tether.passed:  # The journal has those now, so sending one again makes a new call.
                self._refused.pop(key, None)
            if call.request_id and result.missed:
                self._refused[call.request_id] = own._replace(payload=()), _MISSED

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
        result.called, result.missed = True, bool(self._refused)
        return result

    def _number_for(self, kind: Hashable, payload: tuple[object, ...]) -> tuple[int, int]:
        """A call that was not applied keeps its number when it is sent again. In another run it may not be refused."""
        for key, (call, _) in self._refused.items():
            if (call.kind, call.payload) == (kind, payload):
                del self._refused[key]
                return call.number, call.times + 1
        self._counts[kind] += 1
        return self._counts[kind], 1

    def _objection(self, parent: Request) -> InvalidRequest | Unavailable | None:
        if self.effects.diverged:
            return InvalidRequest(_DIVERGED)
        if len(self._refused) >= _MAX_REFUSED:
            return Unavailable(_TOO_MANY)
        is_new = (not call.tether.earlier for call, _ in self._refused.values())
        return Unavailable(_NOT_FIRST) if parent.doubted_since is not None and any(is_new) else None


def _payload_of(call: Request) -> tuple[object, ...]:
    return dict(call.inputs), call.outputs, call.parameters, call.start, call.end  # A gateway may add a seed.
