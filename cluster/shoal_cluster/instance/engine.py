"""Runs an instance's model: each batch that it is given, and then the steps of the streams that stay open.

Nothing waits here. A service gives it a stream only when `room` allows, and the rest wait in their routers' queues.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic

from shoal_cluster.backends.base import Backend
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import BatchResults, Runner
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.instance.crash_record import InstancePage
from shoal_cluster.instance.outlets import Outlets
from shoal_cluster.instance.permits import Permits
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.scheduling.messages import Usage

_TURN_S = 0.001
_REPORT_S = 0.25
_UNREAD_CHECK_S = 1


class Engine(Runner):
    """A runner that waits for the rate limiter, notes each batch in the crash record, and steps streams."""

    def __init__(
        self,
        backend: Backend,
        spec: ModelSpec,
        thread: ModelThread,
        record: InstancePage,
        permits: Permits | None = None,
        node: str = "",
        fetch: Callable[[str, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(backend, spec, node, fetch)
        self._thread = thread
        self._record = record
        self._permits = permits
        self._thread_id = 0
        self.outlets = Outlets(self)
        self.on_room: Callable[[], object] = lambda: None
        """Hears, on any thread, that `room` may have changed."""
        self.holds_up_others: Callable[[], bool] = lambda: False
        """Says whether work waits for the model's thread."""
        self._is_stepping = self._is_watching_unread = self._is_noting = False
        self._usage = Usage()
        self._reported = monotonic()

    def room(self, level: int, wanted: int = 1) -> int:
        """Returns how many more rows of streams it can take at a priority level.

        In an iterative model's batch, streams that are paused or less urgent give way. An idle model takes any request.
        """
        outlets, iterations = self.outlets, self.backend.iterations
        free = self.spec.options.max_open_streams - outlets.rows
        if iterations is not None and iterations.max_rows != math.inf:
            free = min(free, int(iterations.max_rows) - outlets.flowing_rows(level))
        return max(free, 0 if outlets.rows else wanted)

    def run(self, requests: Sequence[Request], execution: Execution | None = None) -> BatchResults:
        self._thread_id = threading.get_ident()
        self._begin(requests)
        outcome = Runner.run(self, requests, execution)
        self._end()
        if self.backend.iterations:
            self._step_soon()
        elif self.backend.iterations is None and self.outlets.rows:
            self._note_streams()
        return outcome

    def stream_ended(self) -> None:
        if self.backend.iterations is None and not self._is_noting:
            self._is_noting = True
            self._thread.submit(self._note_streams)

    def wake(self) -> None:
        """Has the open streams look again at whether they are cancelled or paused."""
        self.backend.readers_changed()
        if self.backend.iterations:
            self._step_soon()
        if self.outlets.unread and not self._is_watching_unread:
            self._is_watching_unread = True  # A step without a reader is cancelled after a while.
            self._thread.submit_later(_UNREAD_CHECK_S, self._watch_unread)

    def before_part(self, channel: Channel) -> None:
        """Tells one router how busy the streams have kept this instance, for the autoscaler."""
        if (elapsed_s := (now := monotonic()) - self._reported) >= _REPORT_S:
            usage, self._usage, self._reported = self._usage, Usage(), now
            # A model that computes on its own threads is as busy as it is full.
            share = self.outlets.rows / self.spec.options.max_open_streams
            usage.busy_ns = max(usage.busy_ns, int(min(share, 1) * min(elapsed_s, _UNREAD_CHECK_S) * 1e9))
            if self.backend.iterations is not None:
                usage.costs = self.backend.iterations.pace.take_costs()
            channel.send(usage, more=True)

    def is_on_model_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def off_the_clock(self) -> contextlib.AbstractContextManager[None]:
        return self._thread.off_the_clock()

    def _note_streams(self) -> None:
        """Streams that run on the model's own threads may crash it between batches."""
        self._is_noting = False
        self._record.begin(self.outlets.requests())

    def _watch_unread(self) -> None:
        self._is_watching_unread = False
        self.wake()

    def _step_soon(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._thread.submit(self._step)

    def _step(self) -> None:
        """Steps the open streams, and then queues itself behind the batches that have arrived meanwhile."""
        iterations, until = self.backend.iterations, monotonic() + _TURN_S
        assert iterations is not None
        self._is_stepping = False
        while batch := iterations.next_batch():
            self._begin([stream.request for stream in batch])
            began = monotonic()
            calls = iterations.run(batch, self._call_model)
            self._end()
            now, usage = monotonic(), self._usage
            usage.busy_ns += int((now - began) * 1e9)
            usage.waited_ns += int((now - began) * 1e9 * (1 - 1 / max(calls, 1)))
            usage.rounds += 1
            if now > until:
                self._step_soon()
                return

    def _call_model(self, call: Callable[[], object]) -> None:
        self._thread.restart_clock()
        self.outlets.in_one_write(call)

    def _begin(self, requests: Sequence[Request]) -> None:
        if self._permits:
            with self._thread.off_the_clock():
                self._permits.acquire()
        self._record.begin(requests)

    def _end(self) -> None:
        self._record.end()
        if self._permits:
            self._permits.release()
