"""A router's connection to a home, and a primary's to its backup, with a fake clock."""

import itertools
from functools import partial

from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Response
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
    """A registry of views that answers at once and accepts every proposal."""

    def __init__(self, view=None):
        self.view, self.now = view, 0

    def look_up(self, model, found):
        found(self.view, self.now)

    def propose(self, view, found):
        self.view = view
        found(view, self.now)


class Connection:
    """A `HomeClient` whose home confirms attachments and heartbeats, but answers no call."""

    def __init__(self):
        self.sent, self.answers = [], []
        self.registry = Registry(View("m", 1, "s", "t", 1, 0))
        self.client = HomeClient("m", "router", self.registry, {"s": self.sent.append}, patience_s=30)

    def call(self, now):
        pending = self.client.call(STEP, self.answers.append, now)
        self.at(now)
        return pending

    def at(self, now):
        """Advances the client to `now`, and returns the types of the operations that it sent."""
        self.registry.now, calls = now, []
        for _ in range(3):
            self.client.advance(now)
            while self.sent:
                message = self.sent.pop(0)
                calls += getattr(message, "calls", [])
                if not getattr(message, "calls", None):
                    self.client.receive(m.Answers("m", message.connection, []), now)
        return [type(call.operation) for call in calls]


def test_steps_wait_as_long_as_the_home_answers_heartbeats_even_under_steady_load():
    connection = Connection()
    for tick in range(400):
        connection.call(tick / 4)
    assert connection.answers == []


def test_a_withdrawal_made_while_detached_reaches_the_next_home_in_its_place():
    connection = Connection()
    first = connection.call(0)
    connection.call(0)
    connection.client.store_disconnected("s")
    connection.client.withdraw(first, 1)
    assert connection.at(1) == [m.Withdraw, m.Step]


def test_a_router_that_was_paused_past_its_patience_sends_no_old_step_again():
    connection = Connection()
    connection.call(0)
    connection.client.receive(m.Answers("m", 1, []), 100)
    connection.client.store_disconnected("s")
    assert m.Step not in connection.at(100)
    assert [answer.code for answer in connection.answers] == [Code.UNKNOWN]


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
    connection = Connection()
    connection.call(0)
    connection.client.receive(m.Answers("m", 1, [], clock=1000), 1)
    connection.client.call(STEP, connection.answers.append, 3)
    connection.client.advance(3)
    assert connection.sent[0].sent == 1002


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


def test_closing_fails_every_unanswered_call_and_only_a_sent_step_without_a_key_may_have_been_applied():
    connection, finished = Connection(), []
    calls = [
        connection.call(0),
        connection.client.call(STEP, connection.answers.append, 0, key=b"k"),
        connection.client.call(m.Claim(), connection.answers.append, 0, key=b"c"),
        connection.client.call(m.Describe(), connection.answers.append, 0, session="s"),
    ]
    assert connection.at(0) == [m.Step, m.Claim, m.Describe]
    connection.client.store_disconnected("s")
    calls.append(connection.client.call(STEP, connection.answers.append, 0))
    for call in calls:
        call.finished = partial(finished.append, call)
    connection.client.close()
    outcomes = [(answer.code, answer.maybe_applied) for answer in connection.answers]
    assert outcomes == [(Code.UNKNOWN, True)] + [(Code.UNAVAILABLE, False)] * 4
    assert (finished, connection.client.pending) == (calls, {})


def test_closing_does_not_answer_a_call_that_was_already_answered_or_withdrawn():
    connection = Connection()
    answered, withdrawn = connection.call(0), connection.call(0)
    connection.client.receive(m.Answers("m", 1, [(answered.call.number, m.encode(Response({})))]), 0)
    connection.client.withdraw(withdrawn, 0)
    connection.client.close()
    assert (connection.answers, connection.client.pending) == ([Response({})], {})
