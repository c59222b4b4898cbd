"""A router's line to a home, and a primary's to its backup, with a fake clock."""

import itertools

from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import Code
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.client import HomeClient
from shoal_cluster.sequences.keeper import Keeper
from shoal_cluster.sequences.replication.ledger import Receipt, Table
from shoal_cluster.sequences.replication.partners import Partners
from shoal_cluster.sequences.replication.replica import Replica, Role
from shoal_cluster.sequences.replication.views import Ack, Append, View

STEP = m.Step("r", False, 1, False, False, 0, 0, (), b"x")


class Registry:
    def __init__(self, view=None):
        self.view, self.now = view, 0

    def look_up(self, model, found):
        found(self.view, self.now)

    def propose(self, view, found):
        self.view = view
        found(view, self.now)


class Line:
    def __init__(self):
        self.sent, self.answers = [], []
        self.registry = Registry(View("m", 1, "s", "t", 1, 0))
        self.client = HomeClient("m", "router", self.registry, {"s": self.sent.append}, patience_s=30)

    def call(self, now):
        pending = self.client.call(STEP, self.answers.append, now)
        self.at(now)
        return pending

    def at(self, now):
        """The home confirms attachments and probes, and answers nothing else."""
        self.registry.now, calls = now, []
        for _ in range(3):
            self.client.advance(now)
            while self.sent:
                message = self.sent.pop(0)
                calls += getattr(message, "calls", [])
                if not getattr(message, "calls", None):
                    self.client.receive(m.Answers("m", message.connection, []), now)
        return [type(call.operation) for call in calls]


def test_steps_wait_as_long_as_the_home_is_well_however_steadily_more_come():
    line = Line()
    for tick in range(400):
        line.call(tick / 4)
    assert line.answers == []


def test_a_withdrawal_made_while_detached_reaches_the_next_home_in_its_place():
    line = Line()
    first = line.call(0)
    line.call(0)
    line.client.store_disconnected("s")
    line.client.withdraw(first, 1)
    assert line.at(1) == [m.Withdraw, m.Step]


def test_a_router_that_was_paused_past_its_patience_sends_no_old_step_again():
    line = Line()
    line.call(0)
    line.client.receive(m.Answers("m", 1, []), 100)
    line.client.store_disconnected("s")
    assert m.Step not in line.at(100)
    assert [answer.code for answer in line.answers] == [Code.UNKNOWN]


def test_a_snapshot_that_takes_longer_than_the_patience_still_gets_through():
    partners, registry, wire = Partners("a"), Registry(), []
    partners.routing_table = RoutingTable(1, stores={name: Address(None, name, "", 0) for name in "ab"})
    partners.connected["b"] = wire.append
    replica = Replica("m", None, partners, registry, itertools.count(), 0)
    replica.ledger.apply((Table.RECEIPTS, b"%d" % n, Receipt(b"", bytes(2**22))) for n in range(10))
    for second in range(13):
        registry.now = second
        replica.advance(second)
        assert len(wire) <= 2 or replica.role is Role.PRIMARY or wire[-1].whole
        append = wire.pop(0)
        replica.receive_ack(Ack(append.view, append.number), second)
    assert (replica.role, replica.view.attempt) == (Role.PRIMARY, 0)


def test_calls_say_when_they_were_sent_by_the_homes_clock():
    line = Line()
    line.call(0)
    line.client.receive(m.Answers("m", 1, [], clock=1000), 1)
    line.client.call(STEP, line.answers.append, 3)
    line.client.advance(3)
    assert line.sent[0].sent == 1002


def test_a_backup_takes_over_as_soon_as_its_own_link_to_the_primary_breaks():
    view, wire = View("m", 1, "a", "b", 1, 0), []
    keeper = Keeper("b", Settings(), Registry(view))
    keeper.update(RoutingTable(1, stores={name: Address(None, name, "", 0) for name in "abc"}), 0)
    keeper.store_connected("a", print)
    keeper.store_connected("c", wire.append)
    keeper.receive(Append(view, 1, [], True, 1), print, 0)
    keeper.store_disconnected("a")
    keeper.advance(0.01)
    assert [(append.view.epoch, append.view.primary, append.view.backup) for append in wire] == [(2, "b", "c")]
