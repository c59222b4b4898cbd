"""The calls that a Triton Python model makes to other models."""

from types import SimpleNamespace

import pytest

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import calls
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import KeyOrigin, Request


@pytest.mark.parametrize(
    ("field", "value"), [("id", 7), ("id", "\ud800"), ("sequence_id", 2**70), ("outputs", (1,)), ("timeout_us", 2**64)]
)
def test_a_call_with_a_value_that_no_frame_can_carry_is_refused_by_name(monkeypatch, field, value):
    monkeypatch.setattr(calls, "caller", SimpleNamespace(instance="m_0"))
    error = next(calls.ResponseIterator("m", "", Request({}, **{field: value}))).error()
    assert error.code() == Code.INVALID_ARGUMENT and f"request's {field} cannot be" in error.message()


def keys_of(parent, *targets):
    """Returns the key of each call, which is given as its model and its correlation ID."""
    batch, keys = calls.ParentBatch("parent", [parent], Execution()), []
    for model, sequence_id in targets:
        batch.give_key(model, child := Request({}, sequence_id=sequence_id))
        keys.append(child.request_id)
    return keys


def test_each_call_has_its_own_key_which_does_not_depend_on_the_order_of_calls_to_others():
    parent = Request({}, request_id=1)
    keys = keys_of(parent, ("a", 7), ("a", 7), ("a", 8), ("b", 7))
    assert len({*keys, 0}) == 5 and keys_of(parent, ("b", 7), ("a", 8), ("a", 7)) == [keys[3], keys[2], keys[0]]


def test_under_a_minted_key_only_a_call_to_a_sequence_gets_one():
    parent = Request({}, request_id=1, key_origin=KeyOrigin.MINTED)
    assert list(map(bool, keys_of(parent, ("a", 0), ("a", 7)))) == [False, True]
