"""The calls that a running batch makes to other models. A call that can reach a sequence belongs to one request.

Its key derives from that request's, so a second run repeats no step. A call from a shared batch is barred. If it
reaches a sequence, at any depth, it is refused there and the batch is void.

A later run counts only if nothing in it fails. Otherwise an earlier run may have taken steps that it lacks, or may
still take them.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from time import monotonic

import msgspec

from shoal_cluster.core.errors import Applied, Code, Unavailable
from shoal_cluster.core.request import NOT_RUN, VOID, Failure, Request, Result, derive_key
from shoal_cluster.scheduling.effects import Effects
from shoal_cluster.sequences.tether import WENT_ON, Tether, failed_later_run, key_of_runs

_UNWANTED = "the request that makes this call was cancelled, or has been given to another instance"


def refused_call(model: str, failure: Failure) -> Failure:
    """Models match on these words of Triton's, which it uses for a call that it could not submit."""
    return msgspec.structs.replace(failure, message=f"Model {model} - Error when running inference: {failure.message}")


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
        self.has_uncounted = False
        """Whether its count may lack a call of its own or hold another's, so that another run would get other keys."""
        self.on_failure: Callable[[], object] = lambda: None
        self._confirm = confirm
        self._renew = renew
        self._lock = threading.Lock()
        self._counts: Counter[Hashable] = Counter()
        self._open: dict[int, Tether] = {}
        """The calls that may reach a sequence, by their identities."""
        self._later_run: Tether | None = None
        """The tether of a later run's barred calls. Its first call must find out whether the first run has strayed."""
        self._failures = 0
        """How many calls have failed, and have not been sent again in their own place."""
        self._cause: str | None = None
        """The latest failure of any call."""
        self._latest: tuple[Request, tuple[object, ...]] | None = None
        """The call that began last, with all that its repeat has in common with it."""
        self._may_repeat = False
        """Whether that one has failed, and is not known to have been applied."""
        self._first_sent = 0.0
        self._is_doubted = False
        """Whether it may have been applied, when it was first sent or since."""

    def begin(self, model: str, target: str, call: Request) -> None:
        """Gives a call its key, or bars it. Raises Unavailable if it must not be made."""
        parent = self.parent
        call.barred |= parent is None or parent.barred or self.is_void
        if parent is None:
            return
        call.incidental, call.tenant = parent.incidental, parent.tenant
        # The event loop brings the confirmation, and takes the lock when another call ends.
        if not (call.barred or self._confirm()):
            with self._lock:
                self.effects.missed = True
            self.note(Failure(Code.UNAVAILABLE, _UNWANTED))
            raise Unavailable(_UNWANTED)
        until = -math.inf if call.barred else self._renew()
        with self._lock:
            count = self._count((target, call.sequence_id), call)
            derive_key(call, model, parent, target, call.sequence_id, count)
            if self._is_doubted:
                call.doubt(self._first_sent)
            is_first = parent.doubted_since is None
            if not call.barred:
                runs = key_of_runs(model, parent)
                has_strayed = self._failures > 0 or self.has_uncounted
                self._open[id(call)] = Tether(model, runs, is_first, has_strayed, self._renew, until)
            elif not (is_first or parent.barred):
                self._later_run = Tether(model, key_of_runs(model, parent), is_first_run=False, has_strayed=False)

    def tether_of(self, call: Request) -> Tether | None:
        """A first run's call has one only if it is open, has a key, and may reach a sequence."""
        return self._open.get(id(call), self._later_run) if call.request_id else None

    def note(self, result: Result) -> None:
        """Takes any result of a call, before the model sees it."""
        if isinstance(result, Failure) or result.hides_failure:
            with self._lock:
                self._failures += 1
                self._cause = result.message if isinstance(result, Failure) else WENT_ON
            self.on_failure()

    def end(self, call: Request, result: Result) -> None:
        """Takes the final result of a call that has begun, in place of `note`."""
        self.is_void |= isinstance(result, Failure) and result.voids
        self.note(result)
        with self._lock:
            if isinstance(result, Failure) and self._latest and self._latest[0] is call:
                self._may_repeat = result.applied is not Applied.YES
                self._is_doubted |= result.applied is Applied.UNKNOWN
            if self._open.pop(id(call), None):
                was_refused = isinstance(result, Failure) and result.code in NOT_RUN
                self.effects.add(result, was_step=bool(call.sequence_id) or was_refused)

    @property
    def applied(self) -> Applied:
        return Applied.UNKNOWN if self._open else self.effects.applied

    def hidden_failure(self) -> Failure | None:
        """Returns what replaces a later run's response if any call has failed, even one to a stateless model."""
        return failed_later_run(self._cause) if self._cause is not None else None

    def judge(self, request: Request, result: Result) -> Result:
        """Returns a result of one of the batch's requests, with what it must say of the calls."""
        if self.is_void:
            return VOID
        is_later_run = request.doubted_since is not None
        if isinstance(result, Failure):
            if is_later_run and self.applied is Applied.YES:
                return failed_later_run(result.message)
            return self.effects.explain(result, self.applied)
        if is_later_run and result.final and (failure := self.hidden_failure()):
            return failure
        result.stepped = self.applied is not Applied.NO
        result.called, result.hides_failure = True, self._failures > 0
        return result

    def _count(self, kind: Hashable, call: Request) -> int:
        """A failed call keeps its count if it is sent again at once, as if it had only taken longer."""
        payload = kind, dict(call.inputs), call.outputs, call.parameters, call.start, call.end
        if self._may_repeat and self._latest and self._latest[1] == payload:
            self._failures -= 1
        else:
            self._counts[kind] += 1
            self._first_sent, self._is_doubted = monotonic(), False
        self._latest, self._may_repeat = (call, payload), False
        return self._counts[kind]
