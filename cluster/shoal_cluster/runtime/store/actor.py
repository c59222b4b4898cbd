"""The store's actor."""

import asyncio
from functools import partial
from time import monotonic

import msgspec

from shoal_cluster.core.address import Address
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import CONTROLLER, find_actor
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.runtime.process import prepare_process, start_periodic_gc
from shoal_cluster.runtime.store.registry import GcsRegistry
from shoal_cluster.runtime.subscription import Subscription
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.messages import Message, Ping, Pong
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences.home import Home
from shoal_cluster.sequences.keeper import Keeper
from shoal_cluster.sequences.messages import Advanced, Attach, Calls, Establish
from shoal_cluster.sequences.replication.views import Ack, Append, Left

_FROM_CALLERS = msgspec.msgpack.Decoder(Calls | Attach | Establish | Append | Left | Ping)
_FROM_STORES = msgspec.msgpack.Decoder(Ack | Left | Pong)
_FROM_INSTANCES = msgspec.msgpack.Decoder(Advanced | Pong)


class Store(Endpoint):
    """The actor that connects a `Keeper` to routers, instances, other stores and the controller."""

    def __init__(self, name: str, settings: Settings) -> None:
        prepare_process("store", settings.live_settings().logs)
        start_periodic_gc()
        self._name = name
        self._settings = settings
        self._ticker = Ticker(self._advance)
        self._keeper = Keeper(name, settings, GcsRegistry(settings.name, self._ticker.wake))
        self._instances: dict[Home, LinkPool] = {}
        self._stores = LinkPool(
            _FROM_STORES,
            self._settings,
            opened=lambda store, channel: self._keeper.store_connected(store, channel.send),
            received=lambda store, message: self._keeper.receive_from_store(store, message, monotonic()),
            closed=self._keeper.store_disconnected,
            wake=self._ticker.wake,
        )
        self._address = self.listen(Receiver(_FROM_CALLERS, self._receive, self._caller_left), settings)
        self._has_routing_table = asyncio.Event()
        find_controller = partial(find_actor, settings.name, CONTROLLER)
        self._subscription = Subscription("store", find_controller, self._apply, self._keeper.report)

    def __repr__(self) -> str:
        return "store"

    async def address(self) -> Address:
        """Returns the address once a routing table has arrived. Without one, every model would seem unloaded."""
        await self._has_routing_table.wait()
        return self._address

    async def wait_forever(self) -> None:
        """Never returns, so its caller hears at once when this process dies."""
        await asyncio.Event().wait()

    async def stop(self) -> None:
        self.stop_listening()
        await self._subscription.close()

    def _receive(self, channel: Channel, message: Message) -> None:
        self._ticker.wake()
        self._keeper.receive(message, channel.send, monotonic())

    def _caller_left(self, channel: Channel) -> None:
        self._ticker.wake()
        self._keeper.caller_left(channel.send)

    def _apply(self, routing_table: RoutingTable) -> None:
        self._has_routing_table.set()
        apply_log_settings(routing_table.live_settings.logs)
        self._ticker.wake()
        self._keeper.update(routing_table, monotonic())
        self._stores.update({name: address for name, address in routing_table.stores.items() if name != self._name})
        for home, links in self._instances.items():
            links.update(_addresses(home))

    def _advance(self, now: float) -> float:
        wake = self._keeper.advance(now)
        homes = self._keeper.homes
        for home in [home for home in self._instances if homes.get(home.model) is not home]:
            self._instances.pop(home).update({})
        for home in homes.values():
            if home not in self._instances:
                self._instances[home] = self._connect(home)
        return wake

    def _connect(self, home: Home) -> LinkPool:
        links = LinkPool(
            _FROM_INSTANCES,
            self._settings,
            opened=lambda name, channel: home.batcher.connected(name, channel.send, monotonic()),
            received=lambda name, message: home.batcher.receive(name, message, monotonic()),
            closed=lambda name: home.batcher.disconnected(name, monotonic()),
            wake=self._ticker.wake,
        )
        links.update(_addresses(home))
        return links


def _addresses(home: Home) -> dict[str, Address]:
    return {name: owner.pool.info.instances[name] for name, owner in home.batcher.owners.items()}
