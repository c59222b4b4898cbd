"""The one interface that both kinds of link offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

encoder = msgspec.msgpack.Encoder()


class Channel(Protocol):
    def send(self, message: object) -> None:
        """Never blocks, and any thread may call it. After the channel has closed it does nothing."""

    def close(self) -> None:
        """Closes without telling this side's receiver."""


@dataclass(frozen=True)
class Receiver:
    """Both callbacks run on the event loop. `closed` comes once, last, and never from within `send`."""

    decoder: msgspec.msgpack.Decoder[Any]
    received: Callable[[Channel, Any], None]
    closed: Callable[[Channel], None]


@dataclass(frozen=True)
class Address:
    actor: Any = field(compare=False)
    node_id: str
    socket_path: str
    pid: int
