"""The store's actor."""

import asyncio
from functools import partial
from time import monotonic

import msgspec

from shoal_cluster.clockwork import Clockwork
from shoal_cluster.controller.nodes import find_actor
from shoal_cluster.links.channel import Address, Channel, Receiver
from shoal_cluster.links.endpoint import Endpoint
from shoal_cluster.links.pool import LinkPool
from shoal_cluster.logs import apply_log_settings
from shoal_cluster.process import collect_garbage_by_the_clock, prepare_process
from shoal_cluster.replication.views import Ack, Append, Left
from shoal_cluster.routes import Routes
from shoal_cluster.scheduling.messages import Message, Ping, Pong
from shoal_cluster.sequences.home import Home
from shoal_cluster.sequences.keeper import Keeper
from shoal_cluster.sequences.messages import Advanced, Attach, Calls, Establish
from shoal_cluster.settings import Settings
from shoal_cluster.store.registry import GcsRegistry
from shoal_cluster.subscription import Subscription

_FROM_CALLERS = msgspec.msgpack.Decoder(Calls | Attach | Establish | Append | Left | Ping)
_FROM_STORES = msgspec.msgpack.Decoder(Ack | Left | Pong)
_FROM_INSTANCES = msgspec.msgpack.Decoder(Advanced | Pong)


class Store(Endpoint):
    def __init__(self, name: str, settings: Settings) -> None:
        prepare_process("store", settings.tuning().logs)
        collect_garbage_by_the_clock()
        self._name = name
        self._use_socket = settings.local_link == "socket"
        self._clockwork = Clockwork(self._advance)
        self._keeper = Keeper(name, settings, GcsRegistry(settings.name, self._clockwork.poke))
        self._instances: dict[Home, LinkPool] = {}
        self._stores = LinkPool(
            _FROM_STORES,
            use_socket=self._use_socket,
            opened=lambda store, channel: self._keeper.store_connected(store, channel.send),
            received=lambda store, message: self._keeper.receive_from_store(store, message, monotonic()),
            closed=self._keeper.store_disconnected,
            then=self._clockwork.poke,
        )
        self._address = self.listen(Receiver(_FROM_CALLERS, self._receive, self._caller_left))
        self._routed = asyncio.Event()
        find_controller = partial(find_actor, settings.name, "controller")
        self._subscription = Subscription("store", find_controller, self._apply, self._keeper.report)

    def __repr__(self) -> str:
        return "store"

    async def address(self) -> Address:
        """Not before it has routes, without which it would take every model for unloaded."""
        await self._routed.wait()
        return self._address

    async def outlast(self) -> None:
        """Never returns, so its caller hears at once when this process dies."""
        await asyncio.Event().wait()

    async def stop(self) -> None:
        self.stop_listening()
        await self._subscription.close()

    def _receive(self, channel: Channel, message: Message) -> None:
        self._clockwork.poke()
        self._keeper.receive(message, channel.send, monotonic())

    def _caller_left(self, channel: Channel) -> None:
        self._clockwork.poke()
        self._keeper.caller_left(channel.send)

    def _apply(self, routes: Routes) -> None:
        self._routed.set()
        apply_log_settings(routes.tuning.logs)
        self._clockwork.poke()
        self._keeper.update(routes, monotonic())
        self._stores.update({name: address for name, address in routes.stores.items() if name != self._name})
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
            use_socket=self._use_socket,
            opened=lambda name, channel: home.crew.connected(name, channel.send, monotonic()),
            received=lambda name, message: home.crew.receive(name, message, monotonic()),
            closed=lambda name: home.crew.disconnected(name, monotonic()),
            then=self._clockwork.poke,
        )
        links.update(_addresses(home))
        return links


def _addresses(home: Home) -> dict[str, Address]:
    return {name: owner.pool.route.instances[name] for name, owner in home.crew.owners.items()}
