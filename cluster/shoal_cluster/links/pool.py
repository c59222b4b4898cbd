"""Links to a set of actors that changes with the routes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from shoal_cluster.links.channel import Address, Channel
from shoal_cluster.links.link import Link


class LinkPool:
    def __init__(
        self,
        decoder: msgspec.msgpack.Decoder[Any],
        *,
        use_socket: bool,
        opened: Callable[[str, Channel], None],
        received: Callable[[str, Any], None],
        closed: Callable[[str], None],
    ) -> None:
        self.links: dict[str, Link] = {}
        self._connect: Callable[[str, Address], Link] = lambda name, address: Link(
            address,
            decoder,
            use_socket=use_socket,
            opened=partial(opened, name),
            received=partial(received, name),
            closed=partial(closed, name),
        )

    def update(self, addresses: Mapping[str, Address]) -> None:
        for name, link in list(self.links.items()):
            if addresses.get(name) != link.address:
                self.links.pop(name).close()
        for name, address in addresses.items():
            if name not in self.links:
                self.links[name] = self._connect(name, address)
