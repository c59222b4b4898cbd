"""Which key a stateful model's call to another sequence derives from, and when the journal is asked first."""

from types import SimpleNamespace

import pytest

from shoal_cluster.backends.stepping import Row
from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.request import Request
from shoal_cluster.instance.step_execution import StepExecution
from shoal_cluster.sequences.executor import Pending
from shoal_cluster.sequences.messages import Step

FILLER = Row(Request({}))


def row(sequence_id, request_id=0, number=b"1"):
    pending = Pending(held=None, step=Step(b"", b"router's key", number))
    return Row(Request({}, sequence_id=sequence_id, request_id=request_id), pending)


def parents(rows, *called, confirms=True):
    """Returns the key of each call's parent, and whether each question to the journal was for a shared call."""
    asked = []
    host = SimpleNamespace(confirm=lambda steps, shared: asked.append(shared) or confirms)
    execution, requests = StepExecution(host, rows), [row.request for row in rows]
    found = [execution.parent_of(Request({}, sequence_id=sequence_id), requests) for sequence_id in called]
    return [parent and parent.request_id for parent in found], asked


def test_the_only_step_of_a_batch_is_the_parent_in_whichever_slot_and_is_not_replayed():
    step = row(7, "key")
    assert parents([FILLER, step], 9, 9) == (["key", "key"], [False]) and not step.pending.replayable


def test_a_step_without_a_key_gets_one_that_is_the_same_in_each_of_its_runs():
    first, again, following = (parents([row(7, number=number)], 9)[0][0] for number in (b"1", b"1", b"2"))
    assert first and first == again != following


def test_in_a_shared_batch_a_call_belongs_to_the_step_with_its_correlation_id_or_else_to_the_batch():
    (own, shared), asked = parents([row(7, "a"), row(8, "b")], 8, 9)
    assert (own, asked) == ("b", [False, True]) and shared not in ("a", "b", None)
    assert parents([row(7, "a"), row(8, "c")], 9)[0] != [shared]


def test_a_call_to_a_stateless_model_needs_no_word_from_the_journal():
    assert parents([row(7, "a"), row(8, "b")], 0) == ([None], [])


def test_a_former_owner_may_not_call_a_sequence():
    with pytest.raises(Unavailable, match="has left this instance"):
        parents([row(7, "key")], 9, confirms=False)
