"""Finds the sequence queue that a step belongs to."""

from shoal_cluster.core.request import SequenceId
from shoal_cluster.sequences.messages import Step
from shoal_cluster.sequences.pool import SequenceQueue


class SequenceQueues:
    """A model's sequence queues, by correlation ID or session.

    Correlation IDs are scoped to a version, but a step that names no version goes to the version that its sequence runs
    on.
    """

    def __init__(self) -> None:
        self._queues: dict[tuple[str] | SequenceId, list[SequenceQueue]] = {}

    def all(self) -> list[SequenceQueue]:
        return [queue for queues in self._queues.values() for queue in queues]

    def of_session(self, session: str) -> SequenceQueue | None:
        return next(iter(self._queues.get((session,), ())), None)

    def find(self, step: Step, session: str, version: int) -> SequenceQueue | None:
        queues = self._queues.get((session,) if session else step.sequence_id, ())
        for queue in queues if len(queues) < 2 or step.pinned else sorted(queues, key=lambda queue: not queue.unpinned):
            if queue.version == version or (queue.unpinned and not step.pinned):
                return queue
        if step.pinned:
            return None
        # A START replaces a sequence on a retired version, but not one on a version that is still served.
        elsewhere = (queue for queue in queues if not (step.start and queue.pool and queue.pool.info.current))
        return max(elsewhere, key=lambda queue: queue.version, default=None)

    def add(self, sequence_id: SequenceId, session: str, version: int) -> SequenceQueue:
        queue = SequenceQueue(sequence_id=sequence_id, session=session, version=version)
        self._queues.setdefault((session,) if session else sequence_id, []).append(queue)
        return queue

    def remove(self, queue: SequenceQueue) -> None:
        key = (queue.session,) if queue.session else queue.sequence_id
        if queue in self._queues.get(key, ()):
            self._queues[key].remove(queue)
            if not self._queues[key]:
                del self._queues[key]
