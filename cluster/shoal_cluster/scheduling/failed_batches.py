"""Decides what runs again after a batch has failed, so that the request or the instance at fault is found.

A batch that raises is halved until the request that raises is alone. That costs two runs for each halving. A model
that keeps raising gets one request at a time instead, so each runs once.
"""

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.messages import Done
from shoal_cluster.scheduling.scheduler import PendingRequest

FAILING_AFTER = 4
"""An instance counts as failing after this many failed batches in a row. One bad request causes at most two."""


def has_failed(done: Done) -> bool:
    """Says whether a batch raised, or gave nothing but errors for which the instance may be to blame."""
    return done.raised or all(isinstance(result, Failure) and result.is_fault for result in done.results)


def parts_of(requests: list[PendingRequest], *, failing: bool) -> list[list[PendingRequest]]:
    if failing or len(requests) == 1:
        return [[pending] for pending in requests]
    return [requests[: len(requests) // 2], requests[len(requests) // 2 :]]


def failed_with_others(model: str) -> Failure:
    """The model's own message is withheld, because it may quote another client's input."""
    return Failure(
        Code.INTERNAL,
        f"Failed to process the request(s) for model {model!r}, message: the batch failed, perhaps because of another "
        "request; the server's log has the cause",
    )
