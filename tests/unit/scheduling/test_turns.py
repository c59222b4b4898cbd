"""The order of a correlation ID's steps at a router, and the gaps that a stream keeps."""

import pytest

from shoal_cluster.core.errors import Applied, Code, InvalidRequest
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.scheduling import gaps, turns
from shoal_cluster.scheduling.queue import Entry
from shoal_cluster.scheduling.vigil import Vigil
from tests.support.specs import account_of

REFUSED = Failure(Code.UNAVAILABLE, "full")


class Line:
    """A step is named by its key, or by a capital letter if it has none. A repeat has a prime."""

    def __init__(self, max_bytes=2**20, waits=True):
        self.turns, self.waits = turns.Turns("m", account_of(max_bytes), lambda: None, Vigil(30, 0)), waits
        self.running, self.results, self.replies, self.ran = {}, {}, {}, []

    def send(self, *names, stream="s", sequence_id=1, **fields):
        for name in names:

            def start(reply, name=name):
                self.running[name], reply.on_cancel = reply, lambda: self.running.pop(name)

            request = Request({}, sequence_id=sequence_id, request_id=name[0] * name.islower(), **fields)
            reply = CallbackReply(lambda result, name=name: self.results.update({name: result}), sender=stream or "u")
            self.replies[name] = reply
            self.turns.submit(request, reply, "", stream, start, Entry(), 0, keeps_order=not self.waits)

    def answer(self, name, result=None):
        self.ran += [name] * (result is None)
        self.running.pop(name).send(result or Response({}))
        self.turns.advance(0)

    def drain(self):
        while self.running:
            self.answer(next(iter(self.running)))
        return self.ran


EACH_KIND = pytest.mark.parametrize("waits", [True, False], ids=["stateless", "stateful"])


def test_the_steps_of_an_id_go_one_at_a_time_and_other_ids_do_not_wait():
    line = Line()
    line.send("a", "b", "c")
    line.send("o", sequence_id=2)
    assert list(line.running) == ["a", "o"] and line.turns.depths == {0: 2}
    assert line.drain() == ["a", "o", "b", "c"]


@EACH_KIND
@pytest.mark.parametrize("failure", [REFUSED, Failure.unknown("it died"), None], ids=["no", "unknown", "cancelled"])
def test_the_steps_behind_one_that_was_not_applied_are_refused_until_each_is_sent_again(waits, failure):
    line = Line(waits=waits)
    line.send("a", "b", "c")
    line.answer("a")
    line.answer("b", failure) if failure else line.replies["b"].cancel()
    line.send("d", "c'")
    assert not line.running
    assert {(line.results[n].code, line.results[n].applied) for n in ("c", "d", "c'")} == {(9, Applied.NO)}
    assert "may or may not" not in line.results["c"].message
    line.send("b'", "d'", "c''", "d''", "e")
    assert line.drain() == ["a", "b'", "c''", "d''", "e"]


@EACH_KIND
def test_after_a_step_without_a_key_a_stream_needs_a_start(waits):
    line = Line(waits=waits)
    line.send("A", "B")
    line.answer("A", Failure(Code.INTERNAL, "it raised"))
    line.send("C")
    assert line.results["A"].message == "it raised; the step was not applied"
    assert all("START flag" in line.results[name].message for name in "BC")
    line.send("D", start=True)
    line.send("E")
    assert line.drain() == ["D", "E"]


@EACH_KIND
def test_steps_behind_a_start_that_was_not_applied_do_not_run_on_the_earlier_sequence(waits):
    line = Line(waits=waits)
    line.send("s", start=True)
    line.send("B")
    line.answer("s", REFUSED)
    assert not line.running and line.results["B"].applied is Applied.NO


@EACH_KIND
def test_a_step_that_fails_after_it_has_let_others_in_takes_them_with_it(waits):
    line = Line(waits=waits)
    line.send("a", "b", "c", "d")
    for name in "abc":
        line.running[name].on_started()
        line.turns.advance(0)
    line.answer("b", Failure.unknown("it died"))
    assert list(line.running) == ["a"]
    assert {line.results[name].applied for name in "bcd"} == {Applied.UNKNOWN}
    line.send("e", "b'", "c'", "d'", "e'")
    assert line.drain() == ["a", "b'", "c'", "d'", "e'"]
    assert not line.turns._open


def test_a_models_own_error_is_applied_and_leaves_no_gap():
    line = Line()
    line.send("A", "B")
    line.answer("A", Failure(Code.INTERNAL, "it raised", Applied.YES))
    assert line.drain() == ["B"]


def test_other_senders_and_later_sequences_are_not_refused():
    line = Line()
    line.send("a")
    line.send("o", stream="other")
    line.send("s", start=True)
    line.answer("a", REFUSED)
    line.send("t")
    assert line.drain() == ["o", "s", "t"]


def test_a_connection_that_is_no_stream_keeps_no_gap():
    line = Line()
    line.send("A", "B", stream=None)
    line.answer("A", REFUSED)
    line.send("C", stream=None)
    assert line.drain() == ["C"] and line.results["B"].code is Code.INVALID_ARGUMENT


def test_a_repeat_that_comes_another_way_fills_the_gap():
    line = Line()
    line.send("a")
    line.answer("a", REFUSED)
    line.send("a'", stream=None)
    line.drain()
    line.send("b")
    assert line.drain() == ["a'", "b"]


def test_gaps_keep_the_order_of_their_steps_whichever_fails_first():
    line = Line()
    line.send("a", "b")
    line.replies["b"].cancel()
    line.answer("a", REFUSED)
    line.send("b'")
    assert not line.running


@EACH_KIND
def test_a_keyed_call_that_is_given_up_still_runs_while_the_steps_behind_it_are_wanted(waits):
    line = Line(waits=waits)
    line.send("a", "b", "c", stream=None)
    line.replies["a"].cancel()
    assert line.drain() == ["a", "b", "c"] and list(line.results) == ["b", "c"]
    line.send("d", "e", "f", stream=None)
    for name in "def":
        line.replies[name].cancel()
    assert not line.running


@EACH_KIND
@pytest.mark.parametrize(("stream", "code"), [(None, Code.UNAVAILABLE), ("s", Code.FAILED_PRECONDITION)])
def test_a_call_behind_one_whose_deadline_has_passed_may_be_sent_again(waits, stream, code):
    line = Line(waits=waits)
    line.send("a", "b", stream=stream)
    line.answer("a", Failure(Code.DEADLINE_EXCEEDED, "it is late"))
    assert line.results["b"].code is code and not line.running


def test_a_step_that_its_protocol_refused_is_a_gap_too():
    line = Line()
    line.turns.missed(Request({}, sequence_id=1, request_id="a"), "", "s", Failure.of(InvalidRequest("bad shape")))
    line.send("b")
    assert "bad shape" in line.results["b"].message


def test_a_waiting_step_times_out_and_counts_toward_the_bytes():
    line = Line(max_bytes=3000)
    line.send("a")
    line.send("b", timeout_us=1000)
    line.send("o", stream="other")
    assert "--max-queue-bytes" in line.results["o"].message and line.turns.advance(0.0009) == 0.001
    line.turns.advance(0.001)
    assert line.results["b"].code is Code.UNAVAILABLE and line.drain() == ["a"]


def test_a_streams_gaps_are_bounded_and_go_with_it(monkeypatch):
    monkeypatch.setattr(gaps, "MAX_GAPS", 2)
    line = Line()
    for number, name in enumerate("abc"):
        line.send(name, sequence_id=number)
        line.answer(name, REFUSED)
    line.send("d", sequence_id=2)
    assert "open another" in line.results["d"].message
    line.turns.gaps.forget("s")
    line.send("e", sequence_id=0)
    assert line.drain() == ["e"]
