"""Ties a model's call to the run that makes it, so that another run of the same request cannot add to its effects.

A call may reach a sequence only while its run keeps being confirmed. And once a run has gone past a refused call to a
sequence, the journal keeps the refusal, and every later run gets it too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Request, RequestId, Result
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.journal import Keep, Receipt
from shoal_cluster.sequences.journal_client import JournalClient

_PASSED = Failure(Code.UNAVAILABLE, "an earlier run of this request was refused this call, and has gone on without it")
_CONTESTED = Failure.unknown("another run of this request may have made the call that this one was refused")


@dataclass(slots=True, eq=False)
class Tether:
    """What a gateway knows of the run behind one call."""

    run: str
    """It differs for each run of a request."""
    renew: Callable[[], float]
    """Returns until when the run is known to be wanted, and asks for more time if that is due. It does not block."""
    until: float
    passed: dict[RequestId, Failure]
    """The refused calls to the same sequence that this one goes past, by their keys."""

    def holds(self, now: float) -> bool:
        """Call it several times in each half of the retry window. Once it has said no, it always does."""
        if now < self.until:
            self.until = max(self.until, self.renew())
        return now < self.until

    def settle(self, journal: JournalClient, call: Request, then: Callable[[Failure | None], object]) -> None:
        """Stores the refusals that a call goes past, and passes on the failure that it gets in place of running."""
        failures: list[Failure | None] = []

        def answered(is_own: bool, result: Receipt | Failure | bool, now: float) -> None:
            failures.append(_failure_for(result, is_own=is_own))
            if len(failures) == len(keeps):
                then(next(filter(None, failures), None))

        keeps = {key: stored.encode_plain_failure(failure) for key, failure in self.passed.items()}
        keeps[call.request_id] = b""  # This claim keeps an earlier run, which may be alive, from going past the call.
        for key, answer in keeps.items():
            journal.call(self._keep(call, key, answer, 1), partial(answered, key == call.request_id))

    def ended(self, journal: JournalClient, call: Request, result: Result) -> None:
        """A call that was not applied has gone past nothing."""
        if result.applied is Applied.NO:
            for key in (*self.passed, call.request_id):
                journal.call(self._keep(call, key, b"", 0))

    def _keep(self, call: Request, key: RequestId, answer: bytes, lease_ms: int) -> Keep:
        scope, own_key = answers.scope_of(call.sequence_id), answers.key_of(f"{key}/refused", KeyOrigin.DERIVED)
        return Keep(scope, own_key, self.run.encode(), self.run, answer, lease_ms)


def _failure_for(result: Receipt | Failure | bool, *, is_own: bool) -> Failure | None:
    if not isinstance(result, Receipt):
        return None if result is True else result or answers.TOO_MANY_KEYS
    if not is_own:
        return None if result.applied else _CONTESTED
    if not result.applied:
        return None
    refusal = stored.decode_results(result.answer)[-1] if result.answer else _PASSED
    assert isinstance(refusal, Failure)
    return refusal
