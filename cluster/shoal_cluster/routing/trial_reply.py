"""Watches a request during a rollout, and has the old version serve it if the candidate fails."""

from collections.abc import Callable
from time import monotonic

from shoal_cluster.core.errors import Applied
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Result
from shoal_cluster.scheduling.traffic import Outcomes, Trial


class TrialReply(Reply):
    """Stands between a scheduler and a client's reply. A stream is judged by the time to its first response."""

    client: Reply
    trial: Trial
    outcomes: Outcomes
    began: float
    fall_back: Callable[[], object]
    """Returns something true if the old version has taken the request."""
    first_s: float = 0

    def write(self, result: Result) -> None:
        has_responded = bool(self.first_s)
        self.first_s = self.first_s or monotonic() - self.began
        if result.final:
            self.outcomes.record(self.trial, result, self.first_s)
        may_repeat = not has_responded and result.applied is Applied.NO
        if not (isinstance(result, Failure) and result.is_fault and may_repeat and self.fall_back()):
            self.client.send(result)

    def abandon(self) -> None:
        if not (self.done or self.first_s):
            self.outcomes.record(self.trial, None, monotonic() - self.began)
        self.cancel()
