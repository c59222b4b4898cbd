"""The one rule by which a request, a stream or a step is blamed for the death of its instance."""

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.queue import Entry

NOTICE_S = 2
"""How long the controller gets to report a death, before a router goes on without it."""

_MAX_LONE_CRASHES = 2


class Blamable(Entry, kw_only=True):
    """An entry that is sent again when its instance dies."""

    crashes: int = 0
    """How many instances were lost while they ran it, since it last gave a new response."""
    lone_crashes: int = 0
    """How many of them died while it was the only likely cause."""

    def acquit(self) -> None:
        self.crashes = self.lone_crashes = 0

    def blame(self, model: str, ran_s: float, limit_s: float) -> Failure | None:
        """Counts a death of which it was the only likely cause. Returns its failure if it must not run again."""
        self.lone_crashes += 1
        if ran_s >= limit_s:
            return Failure(
                Code.INTERNAL,
                f"this request passed the time limit of model {model!r}, {limit_s:g} s, while it ran alone; if it "
                "needs longer, raise shoal.max_execution_secs or --max-execution-secs",
            )
        if self.lone_crashes >= _MAX_LONE_CRASHES:
            return Failure(
                Code.INTERNAL,
                f"this request crashed an instance of model {model!r} twice while it ran alone; the server's log has "
                "the cause",
            )
        return None
