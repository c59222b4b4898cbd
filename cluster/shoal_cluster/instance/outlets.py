"""Carries a decoupled model's responses to their readers, no faster than those take them, and counts what is open.

A reader returns a credit for each mebibyte, and its stream is paused while two credits are owed. A thread that serves
several requests may get further ahead, so that one slow reader does not hold up the rest.
"""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.scheduling.messages import Credit, Drop, Part

K = TypeVar("K")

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


@dataclass(slots=True, eq=False)
class Outlet:
    """One open request of a decoupled model."""

    reader: Reader
    level: int
    rows: int
    unread: bool
    """Whether nobody reads its responses."""
    outlasts_reader: bool
    """Whether it takes up room even then, as a step of a sequence does."""
    request: Request | None = None
    cancelled: bool = False
    """Whether its reader has said so, rather than lost its link."""
    asked_to_stop: bool = False
    """Whether it is cancelled, although its reader goes on reading."""
    ended: bool = False
    owed: int = 0
    uncredited_bytes: int = 0
    thread: int = 0
    """The one that sent its latest response."""

    @property
    def has_room(self) -> bool:
        return self.owed < _MAX_OWED or self.unread


class OutletHost(Protocol):
    """What the outlets need of their engine."""

    on_room: Callable[[], object]
    holds_up_others: Callable[[], bool]

    def wake(self) -> None: ...

    def stream_ended(self) -> None: ...

    def before_part(self, channel: Channel) -> None: ...

    def is_on_model_thread(self) -> bool: ...

    def off_the_clock(self) -> contextlib.AbstractContextManager[None]: ...


def size_of(result: Result) -> int:
    size = sum(len(tensor.data) for tensor in result.outputs.values()) if isinstance(result, Response) else 0
    return max(size, _PART_BYTES)


class Outlets:
    """The open streams of one instance. Any thread may call it."""

    def __init__(self, host: OutletHost) -> None:
        self._host = host
        self._changed = threading.Condition()
        self._open: dict[Reader, Outlet] = {}
        self._threads: Counter[int] = Counter()
        self._unflushed: set[Channel] | None = None
        self.rows = 0
        """The rows of the streams that take up room."""
        self._rows_by_channel: Counter[Channel | None] = Counter()
        self._flowing_rows: Counter[int] = Counter()
        """Those of them that are not paused, by level."""
        self.unread = 0
        """How many streams go on although their readers have left."""

    def flowing_rows(self, level: int) -> int:
        """Returns the rows of the streams that are not paused, and are at least as urgent as a level."""
        with self._changed:
            return sum(rows for other, rows in self._flowing_rows.items() if other <= level)

    def rows_of_others_than(self, channel: Channel) -> int:
        return self.rows - self._rows_by_channel[channel]

    def requests(self) -> list[Request]:
        with self._changed:
            return [outlet.request for outlet in self._open.values() if outlet.request]

    def open(
        self,
        reader: Reader,
        request: Request,
        level: int,
        rows: int,
        *,
        is_dropped: bool = False,
        is_step: bool = False,
    ) -> Outlet:
        outlet = Outlet(reader, level, rows, is_dropped or reader.channel is None, is_step, request)
        with self._changed:
            if reader.channel:
                self._open[reader] = outlet
            self._count(outlet, 1)
        return outlet

    def send(self, outlet: Outlet, result: Result) -> None:
        """Blocks while the reader is too far behind."""
        channel, batch, position = outlet.reader
        if result.final:
            self.end(outlet)
        if not channel:
            return
        if not (result.final or self._wait_for_reader(outlet)):
            with self._changing(outlet):
                outlet.unread = True
            channel.send(Part(batch, _STALLED, position, False))
        outlet.uncredited_bytes += size_of(result)
        if wants_credit := outlet.uncredited_bytes >= _CREDIT_BYTES:
            with self._changing(outlet, wakes=False):
                outlet.uncredited_bytes = 0
                outlet.owed += 1
        if outlet.unread:
            return
        self._host.before_part(channel)
        unflushed = self._unflushed if self._host.is_on_model_thread() and not wants_credit else None
        channel.send(Part(batch, result, position, wants_credit), more=unflushed is not None)
        if unflushed is not None:
            unflushed.add(channel)

    def end(self, outlet: Outlet) -> None:
        with self._changing(outlet, wakes=False):
            outlet.ended, outlet.request = True, None
            self._open.pop(outlet.reader, None)
            self._move_to_thread(outlet, 0)
        self._host.stream_ended()

    def receive(self, channel: Channel, message: Drop | Credit) -> None:
        if outlet := self._open.get(Reader(channel, message.batch, message.index)):
            with self._changing(outlet):
                if isinstance(message, Credit):
                    outlet.owed -= 1
                elif message.reads_on:
                    outlet.asked_to_stop = True
                else:
                    outlet.unread = outlet.cancelled = True

    def forget(self, channel: Channel) -> None:
        for outlet in [outlet for reader, outlet in list(self._open.items()) if reader.channel is channel]:
            with self._changing(outlet):
                outlet.unread = True

    def in_one_write(self, call: Callable[[], object]) -> None:
        """Makes a call on the model's thread, and has the responses that it sends leave together."""
        unflushed: set[Channel] = set()
        self._unflushed = unflushed
        try:
            call()
        finally:
            self._unflushed = None
            for channel in unflushed:
                channel.flush()

    @contextlib.contextmanager
    def _changing(self, outlet: Outlet, *, wakes: bool = True) -> Iterator[None]:
        with self._changed:
            self._count(outlet, -1)
            yield
            self._count(outlet, 1)
            self._changed.notify_all()
        if wakes:
            self._host.wake()
        self._host.on_room()

    def _count(self, outlet: Outlet, sign: int) -> None:
        if outlet.ended:
            return
        if outlet.unread and outlet.reader.channel:
            self.unread += sign
        if outlet.unread and not outlet.outlasts_reader:
            return
        self.rows += sign * outlet.rows
        _add(self._rows_by_channel, outlet.reader.channel, sign * outlet.rows)
        if outlet.has_room:
            _add(self._flowing_rows, outlet.level, sign * outlet.rows)

    def _move_to_thread(self, outlet: Outlet, thread: int) -> None:
        if outlet.thread:
            _add(self._threads, outlet.thread, -1)
        if thread:
            _add(self._threads, thread, 1)
        outlet.thread = thread

    def _wait_for_reader(self, outlet: Outlet) -> bool:
        """Returns False if it has given up for the sake of other requests, which the reader may be waiting for."""
        if (thread := threading.get_ident()) != outlet.thread:
            with self._changed:
                self._move_to_thread(outlet, 0 if outlet.ended else thread)
        if outlet.has_room:
            return True
        is_models = self._host.is_on_model_thread()
        is_shared = asyncio._get_running_loop() is not None or self._threads[thread] > 1
        limit = _MAX_OWED_ON_SHARED_THREAD if is_shared or is_models else _MAX_OWED

        def may_send() -> bool:
            return outlet.owed < limit or outlet.unread or outlet.ended

        while not may_send():
            with self._host.off_the_clock() if is_models else contextlib.nullcontext(), self._changed:
                if self._changed.wait_for(may_send, MAX_WAIT_S):
                    break
            if is_shared or (is_models and self._host.holds_up_others()):
                return False
        return True


def _add(counts: Counter[K], key: K, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
