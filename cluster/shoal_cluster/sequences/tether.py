"""Ties a model's call to the run that makes it, so that another run of the same request cannot add to its effects.

A call may reach a sequence only while its run keeps being confirmed. Once a first run has gone past a refused call, the
journal keeps the refusal, and every later run gets it too. A later run claims each of its calls in the same place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Request, RequestId, Result
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.journal import Keep, Receipt
from shoal_cluster.sequences.journal_client import JournalClient

_CONTESTED = Failure.unknown("another run of this request has made its calls")


class Refusal(msgspec.Struct, array_like=True):
    """What a call got each time that it was sent. The journal stores it."""

    code: int
    message: str
    times: int


_decode = msgspec.msgpack.Decoder(Refusal).decode
_EVICTED = Refusal(Code.UNAVAILABLE, "an earlier run of this request was refused this call, and has gone on", 2**31)


@dataclass(slots=True, eq=False)
class Tether:
    """What a gateway knows of the run behind one call."""

    model: str
    """The model that makes the call. The journal keeps its refusals and claims."""
    run: str
    """It differs for each run of a request."""
    renew: Callable[[], float]
    """Returns until when the run is known to be wanted, and asks for more time if that is due. It does not block."""
    until: float
    passed: dict[RequestId, Refusal]
    """The refused calls that this one goes past, by their keys."""
    earlier: Refusal | None = None
    """An earlier run's refusal, if it has got that."""

    def holds(self, now: float) -> bool:
        """Call it several times in each half of the retry window. Once it has said no, it always does."""
        if now < self.until:
            self.until = self.renew()
        return now < self.until

    def settle(self, journal: JournalClient, call: Request, then: Callable[[Failure | None], object]) -> None:
        """Stores the refusals that a call goes past, and passes on the failure that it gets in place of running."""
        failures: list[Failure | None] = []

        def answered(is_own: bool, result: Receipt | Failure | bool, now: float) -> None:
            if not isinstance(result, Receipt):
                failures.append(None if result is True else result or answers.TOO_MANY_KEYS)
            elif result.applied and is_own:
                self.earlier = _decode(result.answer) if result.answer else _EVICTED
                failures.append(Failure(Code(self.earlier.code), self.earlier.message))
            else:
                failures.append(None if result.applied or call.doubted_since is not None else _CONTESTED)
            if len(failures) == len(keeps):
                then(next(filter(None, failures), None))

        keeps = {key: stored.encode(refusal) for key, refusal in self.passed.items()}
        keeps[call.request_id] = b""
        for key, answer in keeps.items():
            is_held = bool(answer) or call.doubted_since is not None  # A first run only looks for another's claim.
            journal.call(self._keep(key, answer, int(is_held)), partial(answered, key == call.request_id))

    def ended(self, journal: JournalClient, result: Result) -> None:
        """A call that was refused has gone past nothing."""
        if isinstance(result, Failure) and result.applied is Applied.NO:
            for key in self.passed:
                journal.call(self._keep(key, b"", 0))

    def _keep(self, key: RequestId, answer: bytes, lease_ms: int) -> Keep:
        own_key = answers.key_of(f"{key}/refused", KeyOrigin.DERIVED)
        return Keep(answers.scope_of(0), own_key, self.run.encode(), self.run, answer, lease_ms)
