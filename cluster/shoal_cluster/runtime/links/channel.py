"""The interface that sockets and Ray calls both offer, and the encoding of the messages on them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from shoal_cluster.core.request import ENCODING_ERRORS
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.scheduling.messages import repair_frame, repair_message

_encoder = msgspec.msgpack.Encoder()
_log = logging.getLogger(__name__)


class Channel(Protocol):
    """One open connection, over which messages travel in order in both directions."""

    def send(self, message: object) -> None:
        """Sends without blocking, from any thread. After the channel has closed it does nothing."""

    def close(self) -> None:
        """Closes the channel without calling this side's `Receiver.closed`."""


@dataclass(frozen=True)
class Receiver:
    """What one side does with a channel's messages.

    Both callbacks run on the event loop. `closed` is called once, after every message, and never from within `send`.
    """

    decoder: msgspec.msgpack.Decoder[Any]
    received: Callable[[Channel, Any], None]
    closed: Callable[[Channel], None]

    def take(self, channel: Channel, frame: Buffer) -> bool:
        """Decodes and handles a frame. If it returns False the channel must close, so that both sides start afresh."""
        try:
            try:
                message = self.decoder.decode(frame)
            except msgspec.ValidationError:
                message = self.decoder.decode(repair_frame(frame))
            self.received(channel, message)
        except Exception:
            _log.exception("a message from another process could not be handled; its link is opened again")
            return False
        return True


def encode(message: object, offset: int = 0) -> bytearray:
    """Encodes a message behind `offset` free bytes. A request or result that cannot be encoded becomes a failure."""
    frame = bytearray(offset)
    try:
        _encoder.encode_into(message, frame, offset)
    except ENCODING_ERRORS:
        _encoder.encode_into(repair_message(message), frame, offset)
    return frame
