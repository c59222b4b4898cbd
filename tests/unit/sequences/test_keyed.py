"""Stateless requests that have a key."""

from functools import partial
from types import SimpleNamespace

import pytest

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.answers import DERIVED_KEY, STEP_KEY
from shoal_cluster.sequences.journal import KEY_BYTES, Keep
from shoal_cluster.sequences.keyed import KeyedRequest, KeyedRun
from shoal_cluster.sequences.progress import Progress
from shoal_cluster.sequences.transcripts import Transcripts
from tests.unit.sequences.harness import Cluster, Process, Sent, response_of


class Router(Process):
    """It gives each request that should run a `run`, through which the test answers for the model."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.timers, self.counts, self.numbers = Timers(), Counts(), iter(range(99))
        self.transcripts = Transcripts(MemoryBudget(2**30), cluster.settings.retry_bytes)
        cluster.routers[name] = self

    def advance(self, now):
        for request in self.timers.pop_due(now):
            request.on_timer(now)
        return min(self.timers.earliest(), self.journal.advance(now))

    def request(self, key=b"k", payload=b"f", has_effects=False, **fields):
        def submit(run):
            sent.run = run
            return sent.pending

        sent, lease = Sent(), Keep(b"", key, payload, f"{self.name}.{next(self.numbers)}", b"", 0)
        sent.run, sent.pending = None, SimpleNamespace(phase=Phase.RUNNING, had_effects=False)
        sent.request, settings = Request({}, **fields), self.cluster.settings
        progress = Progress(sent.request, lease, settings.retry_window_secs, 0, 0) if sent.request.sequence_id else None
        limits = self.transcripts, 30, lambda: self.cluster.now
        run = KeyedRun(sent.request, submit, lambda: has_effects, True, progress, self.counts, *limits)
        keyed = KeyedRequest(self.journal, self.timers, lease, run, sent.reply, id)
        sent.reply.on_cancel = keyed.cancel
        keyed.start(self.cluster.now)
        self.cluster.settle()
        return sent

    def step(self, number, text, key=STEP_KEY, **flags):
        """Sends a step to a pipeline, which answers with `text` if it runs."""
        sent = self.request(key, text.encode(), sequence_id=1, number=number, start=text[0] == "[", **flags)
        if sent.run:
            sent.run.send(response_of(f"{text} at {self.cluster.now}"))
            self.cluster.settle()
        return sent


def cluster_of(**settings):
    cluster = Cluster(instances="", **settings)
    return cluster, Router(cluster, "x"), Router(cluster, "y")


@pytest.mark.parametrize(
    "result", [response_of("first"), Failure(Code.INTERNAL, "first", Applied.YES)], ids=["reply", "error"]
)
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


def test_a_run_that_finds_its_lease_taken_stops_and_waits_for_the_others_answer():
    cluster, x, y = cluster_of()
    first, second = x.request(), y.request()
    x.paused = True
    cluster.at(3.3)
    cluster.set("x", paused=False)
    cluster.at(4)
    assert first.run.done and not first.results
    second.run.send(response_of("won"))
    cluster.at(5)
    assert (first.text, second.text) == ("won", "won")


@pytest.mark.parametrize(
    ("has_effects", "applied", "is_stored"),
    [(False, Applied.NO, True), (True, Applied.NO, False), (True, Applied.UNKNOWN, False), (True, Applied.YES, True)],
)
def test_a_callers_error_is_stored_only_if_its_steps_were_applied(has_effects, applied, is_stored):
    cluster, x, y = cluster_of()
    x.request(has_effects=has_effects).run.send(Failure(Code.INTERNAL, "it raised", applied))
    cluster.at(0.1)
    assert (y.request().run is None) is is_stored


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


def stream(sent, size, on_acknowledge=None):
    response = response_of("a" * size)
    response.final, response.on_acknowledge = False, on_acknowledge
    sent.run.send(response)


def test_the_largest_of_a_routers_streams_is_not_kept_but_goes_on_for_its_reader():
    cluster, x, y = cluster_of(retry_bytes=10_000)
    large, small = x.request(b"large"), x.request(b"small")
    for sent, size in ((large, 6000), (small, 3500), (large, 1)):
        stream(sent, size)
    for sent in (large, small):
        sent.run.send(response_of("last"))
    cluster.settle()
    assert (len(large.results), large.results[-1]) == (3, response_of("last"))
    assert y.request(b"large").results[0].code is Code.ALREADY_EXISTS and y.request(b"small").results == small.results


def test_a_stream_waits_for_its_reader_and_without_one_runs_for_as_long_as_it_can_be_kept():
    _, x, _ = cluster_of(retry_bytes=10_000)
    first, credits = x.request(), []
    for number in range(2):
        stream(first, 1000, partial(credits.append, number))
    assert not credits
    first.results[0].acknowledge()
    assert credits == [0]
    first.reply.cancel()
    stream(first, 1000, partial(credits.append, 2))
    assert credits == [0, 1, 2] and not first.run.done
    stream(first, 6000)
    assert first.run.done


@pytest.mark.parametrize("how", ["its router stops", "its outcome is unknown"])
def test_a_repeat_knows_when_the_first_run_began_however_long_that_took(how):
    cluster, x, y = cluster_of()
    cluster.at(5)
    first = x.request()
    cluster.at(105)
    if "stops" in how:
        x.paused = True
    else:
        first.run.send(Failure.unknown("it died"))
    cluster.at(150)
    y.request().run.send(
        Failure(Code.UNAVAILABLE, "full")
    )  # A repeat that comes to nothing must not erase the first run.
    cluster.at(150.5)
    assert first.request.doubted_since is None
    assert y.request().request.doubted_since == pytest.approx(5, abs=0.1)


def test_a_pipelines_member_runs_again_if_its_reply_was_evicted():
    cluster, x, y = cluster_of(retry_bytes=10_000)
    x.request(DERIVED_KEY).run.send(response_of("a" * 10_000))
    cluster.settle()
    again = y.request(DERIVED_KEY)
    again.run.send(response_of("again"))
    cluster.settle()
    assert again.text == "again"


def test_a_step_is_counted_although_a_former_run_of_it_has_noted_its_failure_meanwhile():
    cluster, x, y = cluster_of()
    x.step(1, "[a")
    first = x.request(STEP_KEY, b"b", has_effects=True, sequence_id=1, number=2)
    second = y.request(STEP_KEY, b"b", sequence_id=1, number=2)
    x.paused = True
    cluster.at(3.5)
    first.run.send(Failure.unknown("it timed out"))
    cluster.set("x", paused=False)
    second.run.send(response_of("b"))
    cluster.settle()
    assert y.step(3, "c").run


def test_a_pipeline_runs_only_the_next_number_through_whichever_router():
    cluster, x, y = cluster_of()
    assert x.step(2, "b").code is Code.OUT_OF_RANGE
    first = [x.step(1, "[a"), y.step(2, "b")]
    cluster.at(1)
    assert x.step(4, "d").text == "sequence_step is 4, but the next step of the sequence is 3"
    assert [y.step(1, "[a").text, x.step(2, "b").text] == [sent.text for sent in first]
    assert [x.step(2, "other").code, x.step(3, "c").text, y.step(4, "d").text] == [3, "c at 1", "d at 1"]
    cluster.at(70)
    assert x.step(2, "b").code is Code.OUT_OF_RANGE and x.step(5, "e").text == "e at 70"


def test_a_new_sequence_under_the_same_id_has_numbers_and_calls_of_its_own():
    cluster, x, _ = cluster_of()
    first = [x.step(0, "[a"), x.step(1, "b", end=True)]
    cluster.at(1)
    second = [x.step(0, "[a"), x.step(1, "b", end=True)]
    assert [sent.text for sent in second] == ["[a at 1", "b at 1"]
    assert len({sent.request.request_id for sent in first + second}) == 4


def test_a_key_of_an_earlier_sequence_does_not_answer_a_later_ones_step():
    cluster, x, _ = cluster_of()
    x.step(None, "[a", b"c1")
    cluster.at(30)
    x.step(None, "b", b"c2", end=True)
    cluster.at(65)
    assert x.step(None, "[a", b"c1").text == "[a at 65"
    assert "in an earlier sequence" in x.step(None, "b", b"c2", end=True).text
