"""Ties a model's call to the run that makes it, so that another run of the same request cannot add to its effects.

A call may reach a sequence only while its run keeps being confirmed. And a run that calls or responds after a failed
call has *strayed*: another might not see that failure, and would give other calls the same keys. So a request has
either a first run that strays, or later runs that do not. One key in the journal decides which.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Applied
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, KeyOrigin, Request, RequestId, Result, derive_key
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
                then(None if result.fingerprint == side else _STRAYED)
            else:
                then(None if result is True else result or answers.TOO_MANY_KEYS)

        if self.has_strayed and not self.is_first_run:
            then(_STRAYED)
            return
        side, key = b"first" if self.is_first_run else b"later", answers.key_of(self.key, KeyOrigin.DERIVED)
        # Without a lease or a holder, it only looks for the other side's key.
        holder, lease_ms = (side.decode(), 1) if self.has_strayed or not self.is_first_run else ("nobody", 0)
        journal.call(Keep(answers.scope_of(0), key, side, holder, b"", lease_ms), answered)


class TetheredRun(Reply, kw_only=True):
    """Stands for the run behind a call, as the outer reply of that call."""

    tether: Tether

    def is_current(self, now: float) -> bool:
        return self.tether.holds(now)


class StrayingReply(Reply, kw_only=True):
    """Holds back the responses of a run that has strayed, until no later run can make up for its failed call."""

    client: Reply
    held: list[Result] | None = msgspec.field(default_factory=list)
    refusal: Failure | None = None

    @classmethod
    def around(cls, client: Reply, model: str, request: Request, journal: JournalClient) -> "StrayingReply":
        reply = cls(client=client, outer=client, sender=client.sender)
        is_first_run = request.doubted_since is None
        Tether(model, key_of_runs(model, request), is_first_run, has_strayed=True).check(journal, reply._checked)
        return reply

    def write(self, result: Result) -> None:
        if self.held is not None:
            self.held.append(result)
        elif self.refusal:
            withdraw = None if self.done else self.client.on_cancel
            self.client.send(self.refusal.marked(Applied.UNKNOWN))
            if withdraw:
                withdraw()
        else:
            self.client.send(result)

    def _checked(self, refusal: Failure | None) -> None:
        held, self.held, self.refusal = self.held or [], None, refusal
        for result in held:
            self.write(result)
