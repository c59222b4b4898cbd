"""What an instance does around each batch."""

from collections.abc import Sequence
from time import monotonic

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import Outcome, Runner
from shoal_cluster.core.request import Request
from shoal_cluster.instance.crash_record import CrashRecord
from shoal_cluster.instance.permits import Permits
from shoal_cluster.instance.thread import ModelThread

_TURN_S = 0.001
_READERS_BEHIND_S = 0.005


class InstanceRunner(Runner):
    """A runner that waits for the rate limiter, notes each batch in the crash record, and steps streams."""

    record: CrashRecord
    permits: Permits | None
    thread: ModelThread

    _is_iterating = False

    def run(self, requests: Sequence[Request], execution: Execution | None = None) -> Outcome:
        self._begin(requests)
        outcome = Runner.run(self, requests, execution)
        self._end()
        if self.backend.iterations and not self._is_iterating:
            self._is_iterating = True
            self.thread.submit(self._iterate)
        return outcome

    def _iterate(self) -> None:
        """Steps the open streams, and then queues itself behind the batches that have arrived meanwhile."""
        iterations, until = self.backend.iterations, monotonic() + _TURN_S
        assert iterations is not None
        while batch := iterations.next_batch():
            self._begin([stream.request for stream in batch])
            iterations.run(batch, self.thread.restart_clock)
            self._end()
            if monotonic() > until:
                self.thread.submit(self._iterate)
                return
        if iterations:
            self.thread.submit_later(_READERS_BEHIND_S, self._iterate)
        else:
            self._is_iterating = False

    def _begin(self, requests: Sequence[Request]) -> None:
        if self.permits:
            with self.thread.off_the_clock():
                self.permits.acquire()
        self.record.begin(requests)

    def _end(self) -> None:
        self.record.end()
        if self.permits:
            self.permits.release()
