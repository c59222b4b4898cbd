"""The contents of one store."""

import itertools
import math

from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.messages import Message, Ping, Pong
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Statistics
from shoal_cluster.sequences.home import Home
from shoal_cluster.sequences.messages import Attach, Calls, Establish, NotHere
from shoal_cluster.sequences.replication.partners import Partners
from shoal_cluster.sequences.replication.replica import Replica, Role
from shoal_cluster.sequences.replication.views import Ack, Append, Left, Registry, Send, View


class Keeper:
    """Manages a store's ledger replicas, and runs a home for each replica that is the primary."""

    def __init__(self, name: str, settings: Settings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry
        self._partners = Partners(name)
        self._attempts = itertools.count()
        self._counted: Statistics = {}
        self._backups: dict[View, tuple[Replica, Send]] = {}
        self.replicas: list[Replica] = []
        self.homes: dict[str, Home] = {}

    def update(self, routing_table: RoutingTable, now: float) -> None:
        self._partners.routing_table = routing_table
        for home in self.homes.values():
            home.update(routing_table, now)

    def receive(self, message: Message, reply: Send, now: float) -> None:
        """Handles a message from a router, or from a store that has connected to this one."""
        if isinstance(message, Calls | Attach):
            if (home := self.homes.get(message.model)) is None:
                reply(NotHere(message.model, message.connection))
            elif isinstance(message, Calls):
                home.receive(message, reply, now)
            else:
                home.attach(message, reply, now)
        elif isinstance(message, Append):
            if message.number == 1 and message.view not in self._backups:
                self._backups[message.view] = (self._add(message.view.model, message.view, now), reply)
            if entry := self._backups.get(message.view):
                entry[0].receive_append(message, reply, now)
            else:
                reply(Left(message.view))
        elif isinstance(message, Left) and (entry := self._backups.get(message.view)):
            entry[0].partner_left()
        elif isinstance(message, Establish):
            if not any(replica.model == message.model for replica in self.replicas):
                self._add(message.model, None, now)
        elif isinstance(message, Ping):
            reply(Pong())

    def caller_left(self, reply: Send) -> None:
        for replica, primary in self._backups.values():
            if primary == reply:
                replica.partner_left()

    def store_connected(self, store: str, send: Send) -> None:
        self._partners.connected[store] = send
        self._partners.heard(store)

    def store_disconnected(self, store: str) -> None:
        del self._partners.connected[store]
        for replica in self.replicas:
            if replica.proposal and replica.proposal.backup == store:
                replica.partner_left()
        # The death of a primary on another node is noticed only when this store's own link to it breaks.
        for view, (replica, _) in self._backups.items():
            if view.primary == store:
                replica.partner_left()

    def receive_from_store(self, store: str, message: Message, now: float) -> None:
        self._partners.heard(store)
        for replica in self.replicas if isinstance(message, Ack | Left) else ():
            if isinstance(message, Ack):
                replica.receive_ack(message, now)
            elif isinstance(message, Left) and message.view == replica.proposal:
                replica.partner_left()

    def advance(self, now: float) -> float:
        self._follow_roles(now)
        wake = math.inf
        for home in self.homes.values():
            wake = min(wake, home.advance(now))
        for replica in self.replicas:
            wake = min(wake, replica.advance(now))
        return wake

    def report(self) -> Report:
        """Reports what is in use. Backups count too, so that nothing is unloaded during a failover."""
        report = Report(statistics=self._counted)
        for replica in self.replicas:
            report.in_use |= {self._partners.name, *replica.ledger.in_use()}
        for home in self.homes.values():
            home.report(report)
        roles = {role: [r.model for r in self.replicas if r.role is role] for role in (Role.PRIMARY, Role.BACKUP)}
        report.about = {"name": self._partners.name, "homes": roles[Role.PRIMARY], "backups": roles[Role.BACKUP]}
        return report

    def _add(self, model: str, view: View | None, now: float) -> Replica:
        self.replicas.append(Replica(model, view, self._partners, self._registry, self._attempts, now))
        return self.replicas[-1]

    def _follow_roles(self, now: float) -> None:
        """Starts and closes homes to match the replicas' roles. A home survives a change of backup."""
        for model, home in list(self.homes.items()):
            if not home.replica.leading:
                self.homes.pop(model).close()
        for replica in self.replicas:
            # If a deposed replica on this store still has the home, it finds out within a heartbeat and closes it.
            informed = self._partners.routing_table.serial >= replica.table_serial
            if replica.role is Role.PRIMARY and replica.view and informed and replica.model not in self.homes:
                counts = self._counted.setdefault(replica.model, {})
                routing_table = self._partners.routing_table
                self.homes[replica.model] = Home(
                    replica, replica.view.epoch, routing_table, self._settings, counts, now
                )
        if any(replica.role is Role.GONE for replica in self.replicas):
            self.replicas = [replica for replica in self.replicas if replica.role is not Role.GONE]
        for view, (replica, _) in list(self._backups.items()):
            if replica.role is not Role.BACKUP:
                del self._backups[view]
