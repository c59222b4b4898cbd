"""The calls that a running batch makes to other models. A call that can reach a sequence belongs to one request.

Its key derives from that request's, so a second run repeats no step. A call from a shared batch is barred. If it
reaches a sequence, at any depth, it is refused there and the batch is void.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable

import msgspec

from shoal_cluster.core.errors import Applied, Unavailable
from shoal_cluster.core.request import NOT_RUN, VOID, Failure, Request, Result, derive_key
from shoal_cluster.scheduling.effects import Effects

_UNWANTED = "the request that makes this call was cancelled, or has been given to another instance"
_MAX_REFUSED = 64


def refused_call(model: str, failure: Failure) -> Failure:
    """Models match on these words of Triton's, which it uses for a call that it could not submit."""
    return msgspec.structs.replace(failure, message=f"Model {model} - Error when running inference: {failure.message}")


class OutgoingCalls:
    """One batch's calls. Any thread may use it."""

    def __init__(self, parent: Request | None, confirm: Callable[[], bool] = lambda: True) -> None:
        """`parent` is None for a shared batch. `confirm` blocks, and says whether this run of it is still wanted."""
        self.parent = parent
        self.effects = Effects()
        self.is_void = False
        self._confirm = confirm
        self._lock = threading.Lock()
        self._counts: Counter[Hashable] = Counter()
        self._open: dict[int, tuple[Hashable, int]] = {}
        """The kind and the count of each call that may reach a sequence, by its identity."""
        self._refused: deque[tuple[Hashable, int, Request]] = deque(maxlen=_MAX_REFUSED)

    def begin(self, model: str, target: str, call: Request, turn: int | None = None) -> None:
        """Gives a call its key, or bars it. Raises Unavailable if it must not be made.

        `turn` counts the executions of an iterative request.
        """
        parent = self.parent
        call.barred |= parent is None or parent.barred or self.is_void
        if parent is None:
            return
        call.incidental = parent.incidental
        with self._lock:
            count = self._count(kind := (turn, target, call.sequence_id), call)
            if turn is not None:
                parent = msgspec.structs.replace(parent, request_id=f"{parent.request_id}/{turn}")
            derive_key(call, model, parent, target, call.sequence_id, count)
            if not call.barred:
                if not self._confirm():
                    self.effects.missed = True
                    raise Unavailable(_UNWANTED)
                self._open[id(call)] = kind, count

    def end(self, call: Request, result: Result) -> None:
        """Takes the final result of a call that has begun."""
        self.is_void |= isinstance(result, Failure) and result.voids
        if not call.barred:
            with self._lock:
                kind, count = self._open.pop(id(call))
                if isinstance(result, Failure) and result.applied is Applied.NO:
                    self._refused.append((kind, count, call))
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
            return msgspec.structs.replace(result.marked(self.applied), needs_start=self.effects.needs_start)
        result.stepped = self.applied is not Applied.NO
        result.called = True
        return result

    def _count(self, kind: Hashable, call: Request) -> int:
        """A call that was not applied keeps its count when it is sent again. In another run it may not be refused."""
        for index, (other_kind, count, other) in enumerate(self._refused):
            if other_kind == kind and _payload(other) == _payload(call):
                del self._refused[index]
                return count
        self._counts[kind] += 1
        return self._counts[kind]


def _payload(call: Request) -> tuple[object, ...]:
    return call.inputs, call.outputs, call.parameters, call.start, call.end
