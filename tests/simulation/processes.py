"""Simulated stores, routers and instances. Like the real actors, they are thin shells around the real rules."""

from functools import partial

import msgspec

from shoal_cluster.core.request import Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.messages import Ping, Pong, Timing
from shoal_cluster.sequences.client import HomeClient
from shoal_cluster.sequences.holder import Holder, Stepped
from shoal_cluster.sequences.keeper import Keeper
from shoal_cluster.sequences.messages import encode
from tests.simulation.network import Process

SETTINGS = Settings(retry_window_secs=1000)
PING_TIMEOUT_S = 30


class Registry:
    """One process's access to the shared views. A process that is cut off may or may not still reach them."""

    def __init__(self, world, process):
        self.world, self.process = world, process

    def look_up(self, model, found):
        self.propose(None, found)

    def propose(self, view, found):
        clock = self.world.clock
        blocked = max(self.process.cut_off_until - clock.now, 0) if clock.random.random() < 0.5 else 0
        clock.after(blocked + clock.latency(), self._settle, view, found)

    def _settle(self, view, found):
        views, clock = self.world.views, self.world.clock
        if view:
            views.setdefault(view.epoch, view)
        latest = views[max(views)] if views else None
        clock.after(clock.latency(), self.process.do, lambda: found(latest, clock.now))


class Store(Process):
    """A simulated store, which runs a real `Keeper`."""

    def __init__(self, world, name):
        super().__init__(world.clock, name)
        self.world = world
        self.keeper = Keeper(name, SETTINGS, Registry(world, self))
        self.routing_table = self._linked = None

    def apply(self, routing_table):
        self.routing_table = routing_table
        self.keeper.update(routing_table, self.clock.now)

    def receive(self, message, reply):
        self.keeper.receive(message, reply, self.clock.now)

    def hung_up(self, reply):
        self.keeper.caller_left(reply)

    def advance(self):
        wake = self.keeper.advance(self.clock.now)
        if self._linked != (topology := (self.routing_table.serial, list(self.keeper.homes.values()))):
            self._linked = topology
            self.link_to(dict(self._wanted_links()))
            wake = self.keeper.advance(self.clock.now)
        return wake

    def _wanted_links(self):
        keeper, processes, timed = self.keeper, self.world.processes, self._timed
        for name in self.routing_table.stores:
            if name != self.name:
                callbacks = (keeper.store_connected, timed(keeper.receive_from_store), keeper.store_disconnected)
                yield name, (processes[name], *(partial(callback, name) for callback in callbacks))
        for home in keeper.homes.values():
            for name in home.batcher.owners:
                callbacks = (home.batcher.connected, home.batcher.receive, home.batcher.disconnected)
                yield (home, name), (processes[name], *(partial(timed(callback), name) for callback in callbacks))

    def _timed(self, method):
        return lambda *arguments: method(*arguments, self.clock.now)


class Router(Process):
    """A simulated router, which runs a real `HomeClient`."""

    def __init__(self, world, name):
        super().__init__(world.clock, name)
        self.world, self.stores = world, {}
        self.client = HomeClient("m", name, Registry(world, self), self.stores, PING_TIMEOUT_S)

    def apply(self, routing_table):
        self.client.routing_table = routing_table
        self.link_to(
            {
                name: (
                    self.world.processes[name],
                    partial(self.stores.__setitem__, name),
                    self._hear,
                    partial(self._lose, name),
                )
                for name in routing_table.stores
            }
        )

    def advance(self):
        return self.client.advance(self.clock.now)

    def _hear(self, message):
        self.client.receive(message, self.clock.now)

    def _lose(self, name):
        del self.stores[name]
        self.client.store_disconnected(name)


class Instance(Process):
    """A simulated instance whose model returns a sequence's whole history, so that a lost or doubled step shows."""

    def __init__(self, world, name):
        super().__init__(world.clock, name)
        self.recoverable = world.recoverable
        self.holder = Holder(self)
        self.memory = {}

    def apply(self, routing_table):
        pass

    def receive(self, message, reply):
        if isinstance(message, Ping):
            reply(Pong())
        elif answer := self.holder.handle(message):
            reply(answer)

    def hung_up(self, reply):
        pass

    def begin(self, sequence_id, saved):
        self.memory[sequence_id] = msgspec.msgpack.decode(saved) if saved else ""
        return sequence_id

    def step(self, batch):
        assert len({sequence_id for _, sequence_id in batch}) == len(batch)
        results = []
        for work, sequence_id in batch:
            history = self.memory[sequence_id] = self.memory[sequence_id] + work.request.decode()
            saved = encode(history) if self.recoverable else None
            results.append(Stepped(encode(Response({}, {"history": history})), True, saved))
        return results, Timing(len(batch))

    def end(self, sequence_id, reason):
        del self.memory[sequence_id]
