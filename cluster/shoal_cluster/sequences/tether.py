"""Ties a model's call to the run that makes it, so that another run of the same request cannot add to its effects.

A call may reach a sequence only while its run keeps being confirmed. And a run that goes on after a failed call has
*strayed*: another might not see that failure, and would give other calls the same keys. So a request has either a first
run that strays, or later runs that do not. One key in the journal decides which.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, KeyOrigin, Request, RequestId, derive_key
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.journal import Keep, Receipt
from shoal_cluster.sequences.journal_client import JournalClient

WENT_ON = "a model has gone on after a failed call"
_LATER_RUN = "the request has run twice, so it cannot be checked after this failure: "
_STRAYED = Failure.unknown(
    "the request has run twice, and has gone on after a failed call, so its calls cannot be checked"
)


def failed_later_run(cause: str) -> Failure:
    return Failure.unknown(_LATER_RUN + cause)


def key_of_runs(model: str, request: Request) -> RequestId:
    derive_key(runs := Request({}), model, request, "runs")
    return runs.request_id


@dataclass(slots=True, eq=False)
class Tether:
    """What a gateway knows of the run behind one call."""

    model: str
    """The model that makes the call."""
    key: RequestId
    """It is the same for all the runs of a request."""
    is_first_run: bool
    has_strayed: bool
    renew: Callable[[], float] = lambda: math.inf
    """Returns until when the run is known to be wanted, and asks for more time if that is due. It does not block."""
    until: float = math.inf

    def holds(self, now: float) -> bool:
        """Call it several times in each half of the retry window. Once it has said no, it always does."""
        if now < self.until:
            self.until = self.renew()
        return now < self.until

    def check(self, journal: JournalClient, then: Callable[[Failure | None], object]) -> None:
        """Passes on the failure that the call gets in place of running, if any."""

        def answered(result: Receipt | Failure | bool, now: float) -> None:
            if isinstance(result, Receipt):
                then(_STRAYED)
            else:
                then(None if result is True else result or answers.TOO_MANY_KEYS)

        if self.has_strayed and not self.is_first_run:
            then(_STRAYED)
            return
        side, key = "first" if self.is_first_run else "later", answers.key_of(self.key, KeyOrigin.DERIVED)
        lease_ms = int(self.has_strayed or not self.is_first_run)  # With 0, it only looks for the other side's.
        journal.call(Keep(answers.scope_of(0), key, side.encode(), side, b"", lease_ms), answered)


class TetheredRun(Reply, kw_only=True):
    """Stands for the run behind a call, as the outer reply of that call."""

    tether: Tether
    find_journal: Callable[[], JournalClient | None]
    """Returns None if the server has no journal, and so no sequence."""

    def is_current(self, now: float) -> bool:
        return self.tether.holds(now)

    def stray(self, then: Callable[[Failure | None], object]) -> None:
        self.tether.has_strayed = True
        self.check(then)

    def check(self, then: Callable[[Failure | None], object]) -> None:
        if journal := self.find_journal():
            self.tether.check(journal, then)
        else:
            then(None)
