"""A channel over Ray actor calls, for when an actor's port cannot be used.

The caller's `exchange` carries frames one way, waits at the actor, and returns with frames going the
other way, so a batch and its reply cost one call. Ray keeps no order between the calls to an async
actor, so both directions are numbered.
"""

import asyncio
import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from shoal_cluster.runtime.links.channel import UNHANDLED, Receiver, channel_numbers, encode

Frames: TypeAlias = tuple[int, list[bytes]]
"""The frames of one call or one return, behind their number."""

_MAX_PARKED = 4
_MAX_CALLS = 2 * _MAX_PARKED
"""With this many calls under way, frames wait and then share a call, so that a slow actor can catch up."""
_PARK_S = 10
_ABANDONED_S = 30
_log = logging.getLogger(__name__)


class _End:
    """One end of a channel, which gathers outgoing frames for a turn of the loop and puts incoming ones in order."""

    def __init__(self, receiver: Receiver) -> None:
        self.number = next(channel_numbers)
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._unsent: list[bytes] = []
        self._numbers = itertools.count()
        self._early: dict[int, list[bytes]] = {}
        self._expected = 0
        self._closed = False

    @property
    def is_open(self) -> bool:
        return not self._closed

    def send(self, message: object, *, more: bool = False) -> None:
        frame = bytes(encode(message))
        if threading.get_ident() == self._thread:
            self._enqueue(frame)
        else:
            self._loop.call_soon_threadsafe(self._enqueue, frame)

    def flush(self) -> None:
        """The messages of one turn of the loop leave in one call anyway."""

    def close(self) -> None:
        self._closed = True
        self._unsent = []

    def _enqueue(self, frame: bytes) -> None:
        if not self._closed:
            self._unsent.append(frame)
            if len(self._unsent) == 1:
                self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        raise NotImplementedError

    def _pack(self) -> Frames:
        frames, self._unsent = self._unsent, []
        return next(self._numbers), frames

    def _unpack(self, numbered: Frames) -> None:
        self._early[numbered[0]] = numbered[1]
        while (frames := self._early.pop(self._expected, None)) is not None:
            self._expected += 1
            for frame in frames:
                try:
                    if not self._closed:
                        self._receiver.received(self, self._receiver.decode(frame))
                except Exception:
                    _log.exception(UNHANDLED)
                    self._lose()

    def _lose(self) -> None:
        if not self._closed:
            self.close()
            self._receiver.closed(self)


class CallerEnd(_End):
    """The end that makes the calls. It always keeps one waiting at the actor, for the actor's frames."""

    def __init__(self, actor: Any, channel_id: str, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._actor = actor
        self._id = channel_id
        self._parked = 0
        self._call()

    def close(self) -> None:
        if not self._closed:
            super().close()
            with contextlib.suppress(Exception):
                self._actor.exchange.remote(self._id, None)

    def _flush(self) -> None:
        if self._unsent and self._parked < _MAX_CALLS:
            self._call()

    def _call(self) -> None:
        self._parked += 1
        try:
            call = self._actor.exchange.remote(self._id, self._pack()).future()
        except Exception:  # Ray could not store the frames, or has shut down.
            self._loop.call_soon(self._lose)
        else:
            call.add_done_callback(lambda done: self._loop.call_soon_threadsafe(self._returned, done))

    def _returned(self, call: "asyncio.Future[Frames | None]") -> None:
        self._parked -= 1
        if call.exception() or (numbered := call.result()) is None:
            self._lose()
            return
        self._unpack(numbered)
        if not self._closed and (self._unsent or not self._parked):
            self._call()


class ActorEnd(_End):
    """The end that holds the calls until it has frames to return with them."""

    def __init__(self, receiver: Receiver, forget: Callable[[], object]) -> None:
        super().__init__(receiver)
        self._forget = forget
        self._parked: deque[asyncio.Future[Frames | None]] = deque()
        self._called_at = self._loop.time()
        self._timer = self._loop.call_later(_PARK_S, self._keep_alive)

    def exchange(self, numbered: Frames | None) -> "asyncio.Future[Frames | None]":
        """Takes one call's frames, and returns the future of its result. None means that the channel has closed."""
        self._called_at = self._loop.time()
        answer = self._loop.create_future()
        self._parked.append(answer)
        if numbered is None:
            self._lose()
        else:
            self._unpack(numbered)
            self._flush()
        return answer

    def close(self) -> None:
        super().close()
        self._timer.cancel()
        self._forget()
        while self._parked:
            self._parked.popleft().set_result(None)

    def _flush(self) -> None:
        if self._parked and (self._unsent or len(self._parked) > _MAX_PARKED):
            self._parked.popleft().set_result(self._pack())

    def _keep_alive(self) -> None:
        """Returns the waiting calls. Ray does not say when a caller dies, but a live one calls again."""
        if self._loop.time() > self._called_at + _ABANDONED_S:
            self._lose()
            return
        while self._parked:
            self._parked.popleft().set_result(self._pack())
        self._timer = self._loop.call_later(_PARK_S, self._keep_alive)
