"""The interface that sockets and Ray calls both offer, and the encoding of the messages on them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from shoal_cluster.core.request import ENCODING_ERRORS
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.scheduling.messages import repair_frame, repair_message

UNHANDLED = "a message from another process could not be handled; its link is opened again"

channel_numbers = itertools.count(1)
_encoder = msgspec.msgpack.Encoder()


class Channel(Protocol):
    """One open connection, over which messages travel in order in both directions."""

    number: int
    """It is higher for a channel that this process opened or accepted later."""

    @property
    def is_open(self) -> bool: ...

    def send(self, message: object, *, more: bool = False) -> None:
        """Sends without blocking, from any thread. After the channel has closed it does nothing.

        Once it has returned, the owners of the message's tensors may change their data. With `more`, the message may
        wait for the next one without it, or for `flush`.
        """

    def flush(self) -> None: ...

    def close(self) -> None:
        """Closes the channel without calling this side's `Receiver.closed`."""


class Poller(Protocol):
    """Calls a function whenever a socket can be read, as an event loop does."""

    def add_reader(self, fd: int, callback: Callable[[], object]) -> None: ...

    def remove_reader(self, fd: int) -> object: ...


@dataclass(frozen=True)
class Receiver:
    """What one side does with a channel's messages.

    If `received` raises, the channel closes, so that both sides start afresh. `closed` is called once, on the event
    loop, after every message, and never from within `send`.
    """

    decoder: msgspec.msgpack.Decoder[Any]
    received: Callable[[Channel, Any], None]
    closed: Callable[[Channel], None]
    progressed: Callable[[], None] = lambda: None
    """Called a few times a second while a large frame is on its way in either direction."""
    poller: Poller | None = None
    """Reads the sockets, and so decides on which thread `received` runs. By default the event loop does."""

    def decode(self, body: Buffer) -> Any:
        """Decodes a message. A request or result in it that cannot be decoded becomes a failure."""
        try:
            return self.decoder.decode(body)
        except msgspec.ValidationError:
            return self.decoder.decode(repair_frame(body))


def encode(message: object, offset: int = 0) -> bytearray:
    """Encodes a message behind `offset` free bytes. A request or result that cannot be encoded becomes a failure."""
    body = bytearray(offset)
    try:
        _encoder.encode_into(message, body, offset)
    except ENCODING_ERRORS:
        _encoder.encode_into(repair_message(message), body, offset)
    return body
