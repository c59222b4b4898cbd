"""How one process's operations are batched, sent again and given up."""

import math

from shoal_cluster.core.errors import Code
from shoal_cluster.core.settings import Settings
from shoal_cluster.sequences.journal import Batch, Lookup, Results
from shoal_cluster.sequences.journal_client import JournalClient


class Caller:
    def __init__(self, **settings):
        self.client, self.sent, self.results = JournalClient("m", Settings(**settings)), [], []
        self.client.connected(self.sent.append)

    def call(self, *scopes, now=0):
        for scope in scopes:
            self.client.call(Lookup(scope), lambda result, now: self.results.append(result))
        return self.client.advance(now)


def test_the_operations_of_one_moment_share_a_batch_that_carries_the_limits():
    caller = Caller(retry_window_secs=0.5, retry_bytes=1000)
    caller.call(b"a", b"b")
    assert caller.sent == [Batch("m", 0, 500, 1000, [Lookup(b"a"), Lookup(b"b")])]
    caller.client.receive(Results("m", 0, [True, False], full=True), 0)
    assert (caller.results, caller.client.full, caller.call()) == ([True, False], True, math.inf)


def test_the_wait_for_an_answer_starts_again_while_a_large_batch_makes_progress():
    caller = Caller(instance_wait_secs=5)
    assert caller.call(b"a") == 5
    caller.client.progressed_at = 4
    assert caller.call(now=8.9) == 9 and not caller.results
    assert caller.call(now=9) == math.inf and caller.results[0].code is Code.UNAVAILABLE


def test_a_new_connection_gets_the_unanswered_batches_in_order_and_a_second_answer_is_ignored():
    caller, again = Caller(), []
    caller.call(b"answered")
    caller.call(b"lost")
    caller.client.receive(Results("m", 0, [True]), 0)
    caller.client.connected(None)
    caller.call(b"unsent")
    caller.client.connected(again.append)
    caller.client.receive(Results("m", 0, [False]), 0)
    assert [batch.operations[0].scope for batch in again] == [b"lost", b"unsent"] and caller.results == [True]


def test_a_batch_is_given_up_within_half_the_retry_window_and_not_sent_again():
    caller, again = Caller(retry_window_secs=10, instance_wait_secs=30), []
    caller.client.trouble = "the port is closed"
    assert (caller.call(b"a"), caller.call(now=4.99), caller.results) == (5, 5, [])
    caller.call(now=5)
    caller.client.connected(again.append)
    (failure,) = caller.results
    assert failure.code is Code.UNAVAILABLE and "cannot be reached: the port is closed" in failure.message and not again


def test_the_journals_error_reaches_every_operation_of_its_batch():
    caller = Caller()
    caller.call(b"a", b"b")
    caller.client.receive(Results("m", 0, [], error="at /journal is full"), 0)
    assert [f.message for f in caller.results] == ["the journal of sequences and retries at /journal is full"] * 2
