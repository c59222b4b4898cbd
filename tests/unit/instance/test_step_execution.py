"""Which key a stateful model's call derives from, and when a step that has called commits nothing."""

from types import SimpleNamespace
from unittest import mock

import pytest

from shoal_cluster.backends.stepping import BatchRow
from shoal_cluster.core.errors import Applied, Code, Unavailable
from shoal_cluster.core.request import VOID, Failure, Request, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.step_execution import StepExecution
from shoal_cluster.sequences.held import Pending
from shoal_cluster.sequences.messages import Step

FILLER = BatchRow(Request({}))


def row(request_id=0, key=b"r", number=b"1", ordinal=0):
    pending = Pending(held=SimpleNamespace(ordinal=ordinal), step=Step(b"", key, number))
    return BatchRow(Request({}, sequence_id=7, request_id=request_id), pending)


def call_from(*rows, confirms=True):
    host = mock.Mock(settings=Settings(), **{"confirm.return_value": confirms})
    execution = StepExecution(host, list(rows))
    execution.open_calls().begin("m", "target", call := Request({}, sequence_id=9))
    return execution, call, host


def test_the_only_step_of_a_batch_is_the_parent_in_whichever_slot():
    _, call, host = call_from(FILLER, row("key"))
    assert call.request_id == call_from(row("key"))[1].request_id and not call.barred and host.confirm.called


@pytest.mark.parametrize(("key", "following"), [(b"r", {"number": b"2"}), (b"s", {"ordinal": 1})])
def test_a_step_without_a_key_gets_one_that_is_the_same_in_each_of_its_runs(key, following):
    first, again, other = (call_from(row(key=key, **change))[1].request_id for change in ({}, {}, following))
    assert first and first == again != other


def test_a_shared_batch_that_reaches_a_sequence_commits_nothing_and_the_model_runs_singly():
    rows = [row("a"), row("b")]
    execution, call, host = call_from(*rows)
    assert call.barred and not host.confirm.called
    execution.calls.end(call, VOID)
    execution.conclude(rows[0], Response({}), 0, spoiled=False)
    assert host.executor.discard.call_args.args == (rows[0].pending, None) and host.run_singly.called


@pytest.mark.parametrize(
    ("called", "discarded"),
    [(Response({}, stepped=True), None), (Failure(Code.UNAVAILABLE, ""), Applied.NO), (Failure.unknown(""), 2)],
)
def test_a_step_that_fails_for_want_of_its_call_commits_nothing(called, discarded):
    execution, call, host = call_from(step := row("key"))
    execution.calls.end(call, called)
    execution.conclude(step, Failure(Code.INTERNAL, "oops"), 0, spoiled=False)
    assert host.executor.conclude.called is (discarded is None) and not step.pending.replayable
    assert discarded is None or host.executor.discard.call_args.args[1].applied == discarded


def test_a_former_owner_may_not_call_a_sequence():
    with pytest.raises(Unavailable, match="another instance"):
        call_from(row("key"), confirms=False)
