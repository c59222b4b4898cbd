"""Links to a set of actors that changes with the routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from shoal_cluster.links.channel import Address, Channel
from shoal_cluster.links.link import Link


@dataclass
class LinkPool:
    """Each callback takes the actor's name first."""

    decoder: msgspec.msgpack.Decoder[Any]
    use_socket: bool
    opened: Callable[[str, Channel], None]
    received: Callable[[str, Any], None]
    closed: Callable[[str], None]
    then: Callable[[], None]
    """Called with every event, to have its consequences worked out."""
    links: dict[str, Link] = field(default_factory=dict)

    def update(self, addresses: Mapping[str, Address]) -> None:
        for name, link in list(self.links.items()):
            if addresses.get(name) != link.address:
                self.links.pop(name).close()
        for name, address in addresses.items():
            if name not in self.links:
                self.links[name] = Link(
                    address,
                    self.decoder,
                    use_socket=self.use_socket,
                    opened=partial(self._tell, self.opened, name),
                    received=partial(self._tell, self.received, name),
                    closed=partial(self._tell, self.closed, name),
                )

    def _tell(self, callback: Callable[..., None], *arguments: object) -> None:
        self.then()
        callback(*arguments)
