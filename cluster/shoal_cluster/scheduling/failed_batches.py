"""Decides what runs again after a batch has failed, so that the request or the instance at fault is found.

A batch that raises is halved until the request that raises is alone. That costs two runs for each halving. A model
that keeps raising gets one request at a time instead, so each runs once.
"""

from typing import NamedTuple

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.scheduling.messages import Done
from shoal_cluster.scheduling.scheduler import PendingRequest, SentBatch
from shoal_cluster.scheduling.targets import Target, Targets

FAILING_AFTER = 4
"""An instance counts as failing after this many failed batches in a row. One bad request causes at most two."""


class Rerun(NamedTuple):
    """Requests of a failed batch that run again together, on the best of some instances."""

    requests: list[PendingRequest]
    candidates: list[Target]
    failed_on: str = ""
    may_have_stepped: bool = False


class FailedBatches:
    """Counts the failures of one revision's instances in one router."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self.one_by_one = False
        """Whether every instance keeps raising, so that a batch would only have to be taken apart again."""

    def note_success(self, target: Target, batch: SentBatch, done: Done) -> None:
        target.failures, target.peer_served, self.one_by_one = 0, False, False
        if (failed := self._targets.get(batch.failed_on)) and failed.failures:
            failed.peer_served |= any(isinstance(result, Response) for result in done.results)

    def reruns(self, failed: Target, batch: SentBatch, done: Done) -> list[Rerun]:
        """Counts a failure, and returns what may be innocent in its batch."""
        failed.failures += 1
        live = batch.live()
        usable = self._targets.shortlist(live[0]) if live else []
        sound = [target for target in usable if target.failures < FAILING_AFTER]
        peers = [target for target in sound if target is not failed]
        self.one_by_one = done.raised and bool(usable) and not sound
        if not (again := [pending for pending in live if not pending.streamed]):
            return []
        if was_shared(batch, done):
            return [Rerun(part, peers or [failed]) for part in _parts_of(again, failing=not sound)]
        failures = [result for result in done.results if isinstance(result, Failure)]
        # One that has stepped a sequence keeps its error, because a second run's would be UNKNOWN.
        may_repeat = any(failure.is_fault and failure.applied is not Applied.YES for failure in failures)
        if peers and may_repeat and not batch.failed_on:
            return [Rerun(again, peers, failed.name, failures[0].applied is not Applied.NO)]
        return []


def was_shared(batch: SentBatch, done: Done) -> bool:
    """Says whether a batch raised with more than one request in it."""
    return done.raised and (len(batch.requests) > 1 or batch.joined)


def has_failed(done: Done) -> bool:
    """Says whether a batch raised, or gave nothing but errors for which the instance may be to blame."""
    return done.raised or all(isinstance(result, Failure) and result.is_fault for result in done.results)


def _parts_of(requests: list[PendingRequest], *, failing: bool) -> list[list[PendingRequest]]:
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
