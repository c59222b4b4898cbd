"""Watches a request during a rollout, and has the old version serve it if the candidate fails."""

from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Result
from shoal_cluster.scheduling.scheduler import PendingRequest
from shoal_cluster.scheduling.traffic import Outcomes, Trial

Resubmitted: TypeAlias = tuple[PendingRequest | None] | None
"""What the old version's `submit` returned, or None if that version cannot take the request."""


class TrialReply(Reply):
    """Stands between a scheduler and a client's reply. A stream is judged by the time to its first response."""

    client: Reply
    trial: Trial
    outcomes: Outcomes
    began: float
    fall_back: Callable[[], Resubmitted]
    pending: PendingRequest | None = None
    first_s: float = 0

    def write(self, result: Result) -> None:
        pending, has_responded = self.pending, bool(self.first_s)
        self.first_s = self.first_s or monotonic() - self.began
        if result.final:
            self.outcomes.record(self.trial, result, self.first_s)
            self.pending = None
        may_repeat = not has_responded and not (pending and pending.had_effects)
        if isinstance(result, Failure) and result.is_fault and may_repeat and (again := self.fall_back()):
            if again[0] and pending:
                again[0].before_call = pending.before_call
        else:
            self.client.send(result)

    def abandon(self) -> None:
        if not (self.done or self.first_s):
            self.outcomes.record(self.trial, None, monotonic() - self.began)
        self.cancel()
