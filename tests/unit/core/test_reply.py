"""What a reply passes on to its sender, and when it withdraws its request."""

import pytest

from shoal_cluster.core.errors import Code, TooLarge
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Response

PARTIAL, FINAL, FAILURE = Response({}, final=False), Response({}), Failure(Code.UNAVAILABLE, "busy")
TOO_LARGE = Failure(Code.RESOURCE_EXHAUSTED, "too large")


class Sender:
    """Records what happens to a reply. Its `write` raises `error` for the results of the types in `refuses`."""

    def __init__(self, refuses=(), error=None):
        self.refuses, self.error = refuses, error or TooLarge("too large")
        self.written, self.finals, self.withdrawals = [], [], 0
        self.reply = CallbackReply(callback=self.write, on_cancel=self.withdraw, on_final=self.finals.append)

    def write(self, result):
        if isinstance(result, self.refuses):
            raise self.error
        self.written.append(result)

    def withdraw(self):
        self.withdrawals += 1
        self.reply.send(Failure(Code.CANCELLED, "withdrawn"))

    def send(self, *results):
        for result in results:
            self.reply.send(result)


@pytest.mark.parametrize("last", [FINAL, FAILURE])
def test_nothing_is_written_after_the_first_final_result(last):
    sender = Sender()
    sender.send(PARTIAL, PARTIAL)
    assert not sender.reply.done
    sender.send(last, PARTIAL, FINAL, FAILURE)
    assert (sender.written, sender.finals, sender.reply.done) == ([PARTIAL, PARTIAL, last], [last], True)


def test_cancelling_withdraws_the_request_once_and_nothing_is_written_afterwards():
    sender = Sender()
    sender.send(PARTIAL)
    sender.reply.cancel()
    sender.reply.cancel()
    sender.send(PARTIAL, FINAL, FAILURE)
    assert (sender.written, sender.withdrawals, sender.reply.done) == ([PARTIAL], 1, True)


def test_cancelling_after_the_final_result_withdraws_nothing():
    sender = Sender()
    sender.send(FINAL)
    sender.reply.cancel()
    assert (sender.written, sender.withdrawals) == ([FINAL], 0)


def test_an_error_in_write_withdraws_the_request_and_becomes_its_failure():
    sender = Sender(refuses=Response)
    sender.send(PARTIAL, FAILURE)
    assert (sender.written, sender.finals, sender.withdrawals) == ([TOO_LARGE], [TOO_LARGE], 1)


def test_a_final_response_that_cannot_be_written_becomes_a_failure_and_on_final_still_runs_once():
    sender = Sender(refuses=Response)
    sender.send(FINAL, FAILURE)
    assert (sender.written, len(sender.finals), sender.withdrawals) == ([TOO_LARGE], 1, 0)


def test_an_unexpected_error_in_write_is_hidden_from_the_sender():
    sender = Sender(refuses=Response, error=KeyError("secret"))
    sender.send(FINAL)
    (failure,) = sender.written
    assert failure.code is Code.INTERNAL and "secret" not in failure.message


def test_a_reply_that_cannot_write_its_failure_either_ends_without_raising():
    sender = Sender(refuses=(Response, Failure))
    sender.send(PARTIAL)
    assert (sender.written, sender.finals, sender.withdrawals, sender.reply.done) == ([], [TOO_LARGE], 1, True)


def test_on_final_runs_before_the_final_result_is_written():
    events = []
    CallbackReply(callback=lambda _: events.append("write"), on_final=lambda _: events.append("final")).send(FINAL)
    assert events == ["final", "write"]


def test_a_request_is_answered_even_if_its_hooks_raise():
    written = []

    def write(result):
        written.append(result)
        assert isinstance(result, Failure)

    CallbackReply(write, on_cancel=lambda: 1 / 0, on_final=lambda _: 1 / 0).send(Response({}, final=False))
    assert [type(result) for result in written] == [Response, Failure]
