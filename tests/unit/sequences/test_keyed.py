"""Stateless requests that have a key."""

from types import SimpleNamespace

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.journal import KEY_BYTES, Keep
from shoal_cluster.sequences.keyed import KeyedRequest
from tests.unit.sequences.harness import Cluster, Process, Sent, response_of


class Router(Process):
    """It gives each request that should run a `run`, through which the test answers for the model."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.timers, self.counts, self.numbers = Timers(), Counts(), iter(range(99))
        cluster.routers[name] = self

    def advance(self, now):
        for request in self.timers.pop_due(now):
            request.on_timer(now)
        return min(self.timers.earliest(), self.journal.advance(now))

    def request(self, key=b"k", payload=b"f"):
        def submit(run, alone):
            sent.run, sent.alone = run, alone
            return sent.pending

        sent, lease = Sent(), Keep(b"", key, payload, f"{self.name}.{next(self.numbers)}", b"", 0)
        sent.run, sent.pending = None, SimpleNamespace(phase=Phase.RUNNING, had_effects=False)
        limit = self.cluster.settings.retry_bytes
        keyed = KeyedRequest(self.journal, self.timers, lease, submit, sent.reply, self.counts, limit, id, True)
        sent.reply.on_cancel = keyed.cancel
        keyed.start()
        self.cluster.settle()
        return sent


def cluster_of(**settings):
    cluster = Cluster(instances="", **settings)
    return cluster, Router(cluster, "x"), Router(cluster, "y")


@pytest.mark.parametrize("result", [response_of("first"), Failure(Code.INTERNAL, "first")], ids=["reply", "error"])
def test_a_repeat_waits_however_long_the_first_request_runs_and_gets_its_result(result):
    cluster, x, y = cluster_of()
    first, waiting = x.request(), y.request()
    cluster.at(20)
    first.run.send(result)
    cluster.at(20.25)
    later = y.request()
    assert [sent.results for sent in (first, waiting, later)] == [[result]] * 3
    assert (waiting.run, later.run, y.counts.replays) == (None, None, 2)


def test_another_payload_is_refused_while_the_first_runs_and_afterwards():
    _, x, y = cluster_of()
    first, during = x.request(), y.request(payload=b"other")
    first.run.send(response_of("first"))
    assert [sent.code for sent in (during, x.request(payload=b"other"))] == [Code.INVALID_ARGUMENT] * 2


def test_a_lease_passes_on_when_its_holder_goes_quiet_and_the_first_result_wins():
    cluster, x, y = cluster_of()
    first, second = x.request(), y.request()
    x.paused = True
    cluster.at(2.9)
    assert second.run is None
    cluster.at(3.3)
    second.run.send(response_of("won"))
    cluster.settle()
    first.run.send(response_of("late"))
    cluster.set("x", paused=False)
    assert (first.text, second.text) == ("won", "won")


@pytest.mark.parametrize("how", ["returned", "raised"])
def test_an_unknown_outcome_that_a_model_passes_on_from_its_call_is_not_stored(how):
    cluster, x, y = cluster_of()
    error = Failure.unknown("the deadline passed").to_error()
    passed_on = Failure.of(error) if how == "returned" else Failure.from_text(Code.INTERNAL, f"it raised {error}")
    x.request().run.send(passed_on)
    cluster.settle()
    assert y.request().run


@pytest.mark.parametrize("how", ["refused", "cancelled"])
def test_a_request_that_never_ran_does_not_use_up_its_key(how):
    cluster, x, y = cluster_of()
    first = x.request()
    first.pending.phase = Phase.QUEUED
    first.run.send(Failure(Code.UNAVAILABLE, "full")) if how == "refused" else first.reply.cancel()
    cluster.settle()
    assert first.run.done and y.request(payload=b"other").run


@pytest.mark.parametrize(("size", "outcome"), [(10, "aaaaaaaaaa"), (10_000, "already applied")])
def test_the_reply_to_a_request_that_was_cancelled_while_it_ran_is_stored_within_the_limit(size, outcome):
    cluster, x, _ = cluster_of(retry_bytes=10_000)
    first = x.request()
    first.reply.cancel()
    first.run.send(response_of("a" * size))
    cluster.settle()
    assert outcome in x.request().text and first.text is None


def test_a_new_key_is_refused_when_keys_alone_fill_the_table():
    _, x, _ = cluster_of(retry_bytes=KEY_BYTES)
    x.request(b"first")
    refused = x.request(b"second")
    assert refused.code is Code.UNAVAILABLE and "--retry-bytes" in refused.text


def test_the_final_response_does_not_leave_before_the_journal_has_them_all():
    cluster, x, y = cluster_of(instance_wait_secs=5)
    first, responses = x.request(), [response_of("a"), response_of("b")]
    responses[0].final, cluster.journal_answers = False, False
    for response in responses:
        first.run.send(response)
    cluster.at(5)
    streamed, last = first.results
    assert (streamed, last.code) == (responses[0], Code.UNKNOWN)
    cluster.journal_answers = True
    assert y.request().results == responses


def test_a_stream_that_cannot_be_stored_fails_and_is_stopped():
    cluster, x, _ = cluster_of(retry_bytes=10_000)
    first, response = x.request(), response_of("a" * 6000)
    response.final = False
    for _ in range(2):
        first.run.send(response)
    cluster.settle()
    assert len(first.results) == 2 and "must fit --retry-bytes" in first.results[1].message and first.run.done


@pytest.mark.parametrize("shared", [False, True])
def test_after_a_call_to_a_sequence_a_repeat_runs_alone_or_is_unknown_if_the_batch_was_shared(shared):
    cluster, x, y = cluster_of()
    first, permitted = x.request(), []
    first.pending.before_call(shared, permitted.append)
    cluster.settle()
    x.paused = True
    repeat = y.request()
    cluster.at(3.3)
    assert permitted == [True] and not first.alone
    if shared:
        assert (repeat.run, repeat.code) == (None, Code.UNKNOWN)
    else:
        assert repeat.alone and repeat.pending.had_effects


def test_a_request_whose_lease_has_passed_on_may_not_call_a_sequence():
    cluster, x, y = cluster_of()
    first, permitted = x.request(), []
    x.paused = True
    cluster.at(3)
    assert y.request().run
    first.pending.before_call(False, permitted.append)
    cluster.set("x", paused=False)
    assert permitted == [False]
