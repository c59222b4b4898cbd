"""Carries a running batch's cancellations to the model, and a decoupled model's responses to its readers."""

import asyncio
import threading
from collections import Counter

from shoal_cluster.backends.execution import Execution
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.scheduling.messages import Credit, Drop, Part
from shoal_cluster.scheduling.stage import Staged

_CREDIT_BYTES = 2**20
_PART_BYTES = 1024  # A response counts for at least this much, so that the number of responses is bounded too.
_MAX_OWED = 2
_MAX_OWED_ON_SHARED_THREAD = 32
MAX_WAIT_S = 10.0
_STALLED = Failure(
    Code.UNAVAILABLE, "the responses were left unread, which held up other requests; read them as they come"
)


class StagedExecution(Execution):
    """A running batch, whose decoupled responses are sent no faster than their readers take them.

    A reader returns a credit for each mebibyte, and sending waits while two credits are owed. A thread that serves
    several requests may get further ahead, and waits only for a while, because the reader that it waits for may in
    turn be waiting for one of the other requests.
    """

    def __init__(self, members: list[tuple[Staged[Channel], int]], streams: "set[StagedExecution] | None") -> None:
        self._members = members
        if streams is not None:
            self._streams = streams
            self._changed = threading.Condition()
            self._open = len(members)
            self._uncredited_bytes: Counter[int] = Counter()
            self._owed: Counter[int] = Counter()
            self._threads: dict[int, int] = {}
            streams.add(self)

    def is_cancelled(self, index: int) -> bool:
        staged, position = self._members[index]
        return position in staged.dropped

    def emit(self, index: int, result: Result) -> None:
        (staged, position), final = self._members[index], result.final
        size = sum(len(tensor.data) for tensor in result.outputs.values()) if isinstance(result, Response) else 0
        with self._changed:
            if final:
                self._threads.pop(index, None)
            elif not self._wait_for_reader(index):
                staged.dropped.add(position)
                staged.sender.send(Part(staged.run.batch, _STALLED, position, False))
            self._uncredited_bytes[index] += max(size, _PART_BYTES)
            if wants_credit := self._uncredited_bytes[index] >= _CREDIT_BYTES:
                self._uncredited_bytes[index] = 0
                self._owed[index] += 1
            self._open -= final
            if not self._open:
                self._streams.discard(self)
        if not self.is_cancelled(index):
            staged.sender.send(Part(staged.run.batch, result, position, wants_credit))

    def receive(self, channel: Channel, message: Drop | Credit | None) -> None:
        """Applies a router's message to the request that it concerns. None means that the channel has closed."""
        for index, (staged, position) in enumerate(self._members):
            if staged.sender is channel and (
                not message or (message.batch, message.index) == (staged.run.batch, position)
            ):
                with self._changed:
                    if isinstance(message, Credit):
                        self._owed[index] -= 1
                    else:
                        staged.dropped.add(position)
                    self._changed.notify_all()

    def _wait_for_reader(self, index: int) -> bool:
        thread = self._threads[index] = threading.get_ident()
        if self._owed[index] < _MAX_OWED:
            return True
        shared = asyncio._get_running_loop() is not None or list(self._threads.values()).count(thread) > 1
        limit, wait_s = (_MAX_OWED_ON_SHARED_THREAD, MAX_WAIT_S) if shared else (_MAX_OWED, None)
        return self._changed.wait_for(lambda: self._owed[index] < limit or self.is_cancelled(index), wait_s)
