"""What an instance does around each batch."""

from collections.abc import Sequence

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import DEFAULT_EXECUTION, Outcome, Runner
from shoal_cluster.core.request import Request
from shoal_cluster.instance.crash_record import CrashRecord
from shoal_cluster.instance.permits import Permits
from shoal_cluster.instance.thread import ModelThread


class InstanceRunner(Runner):
    """A runner that waits for the rate limiter, and notes each batch in the crash record."""

    record: CrashRecord
    permits: Permits | None
    thread: ModelThread

    def run(self, requests: Sequence[Request], execution: Execution = DEFAULT_EXECUTION) -> Outcome:
        if self.permits:
            with self.thread.off_the_clock():
                self.permits.acquire()
        self.record.begin(requests)
        outcome = Runner.run(self, requests, execution)
        self.record.end()
        if self.permits:
            self.permits.release()
        return outcome
