"""Carries a decoupled model's responses to their readers, and the readers' credits and cancellations back."""

import asyncio
import threading
from collections import Counter
from typing import NamedTuple

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.scheduling.messages import Credit, Drop, Part

_CREDIT_BYTES = 2**20
_PART_BYTES = 1024  # A response counts for at least this much, so that the number of responses is bounded too.
_MAX_OWED = 2
_MAX_OWED_ON_SHARED_THREAD = 32
MAX_WAIT_S = 10.0
_STALLED = Failure(
    Code.UNAVAILABLE, "the responses were left unread, which held up other requests; read them as they come"
)


class Reader(NamedTuple):
    """The router that reads a request's responses, and the numbers by which it knows the request."""

    channel: Channel | None
    batch: int = 0
    position: int = 0


def size_of(result: Result) -> int:
    size = sum(len(tensor.data) for tensor in result.outputs.values()) if isinstance(result, Response) else 0
    return max(size, _PART_BYTES)


class Streams:
    """The responses of one batch, which are sent no faster than their readers take them.

    A reader returns a credit for each mebibyte, and sending waits while two credits are owed. A thread that serves
    several requests may get further ahead, and waits only for a while, because the reader that it waits for may in
    turn be waiting for one of the other requests.
    """

    def __init__(self, readers: list[Reader], registry: "set[Streams]") -> None:
        """It is in `registry` until each request has had its final result."""
        self._readers = readers
        self._registry = registry
        self._changed = threading.Condition()
        self._open = len(readers)
        self._takes_turns = False
        self._uncredited_bytes: Counter[int] = Counter()
        self._owed: Counter[int] = Counter()
        self._threads: dict[int, int] = {}
        self.unread = {index for index, reader in enumerate(readers) if reader.channel is None}
        """The requests whose responses nobody reads."""
        self.cancelled: set[int] = set()
        """Those of them whose reader has said so, rather than lost its link."""
        self.asked_to_stop: set[int] = set()
        """The requests that are cancelled, but whose readers go on reading."""
        registry.add(self)

    def send(self, index: int, result: Result) -> None:
        """Blocks while the reader is too far behind."""
        channel, batch, position = self._readers[index]
        with self._changed:
            if result.final:
                self.end(index)
            elif not self._wait_for_reader(index) and channel:
                self.unread.add(index)
                channel.send(Part(batch, _STALLED, position, False))
            self._uncredited_bytes[index] += size_of(result)
            if wants_credit := self._uncredited_bytes[index] >= _CREDIT_BYTES:
                self._uncredited_bytes[index] = 0
                self._owed[index] += 1
        if channel and index not in self.unread:
            channel.send(Part(batch, result, position, wants_credit))

    def has_room(self, index: int) -> bool:
        """Whoever asks takes turns among requests, and so must never wait long for one."""
        self._takes_turns = True
        return self._owed[index] < _MAX_OWED or index in self.unread

    def end(self, index: int) -> None:
        with self._changed:
            self._threads.pop(index, None)
            self._open -= 1
            if not self._open:
                self._registry.discard(self)

    def receive(self, channel: Channel, message: Drop | Credit | None) -> None:
        """Applies a router's message to the request that it concerns. None means that the channel has closed."""
        for index, reader in enumerate(self._readers):
            if reader.channel is channel and (not message or (message.batch, message.index) == reader[1:]):
                with self._changed:
                    if isinstance(message, Credit):
                        self._owed[index] -= 1
                    elif message and message.reads_on:
                        self.asked_to_stop.add(index)
                    else:
                        self.unread.add(index)
                        self.cancelled.update([index] if message else [])
                    self._changed.notify_all()

    def _wait_for_reader(self, index: int) -> bool:
        thread = self._threads[index] = threading.get_ident()
        if self._owed[index] < _MAX_OWED:
            return True
        shared = asyncio._get_running_loop() is not None or list(self._threads.values()).count(thread) > 1
        limit, wait_s = (_MAX_OWED_ON_SHARED_THREAD, MAX_WAIT_S) if shared or self._takes_turns else (_MAX_OWED, None)
        return self._changed.wait_for(lambda: self._owed[index] < limit or index in self.unread, wait_s)
