"""The calls that a Triton Python model makes to other models."""

import threading
from types import SimpleNamespace

import pytest

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import calls, parents
from shoal_cluster.core.errors import Applied, Code, Unavailable
from shoal_cluster.core.request import VOID, Failure, Request, Response


@pytest.mark.parametrize(
    ("field", "value"), [("id", 7), ("id", "\ud800"), ("sequence_id", 2**70), ("outputs", (1,)), ("timeout_us", 2**64)]
)
def test_a_call_with_a_value_that_no_frame_can_carry_is_refused_by_name(monkeypatch, field, value):
    monkeypatch.setattr(calls, "caller", SimpleNamespace(instance="m_0"))
    error = next(calls.ResponseIterator("m", "", Request({}, **{field: value}))).error()
    assert error.code() == Code.INVALID_ARGUMENT and f"request's {field} cannot be" in error.message()


def keys_of(parent, *targets):
    """Returns the key of each call, which is given as its model and its correlation ID."""
    outgoing, keys = OutgoingCalls(parent), []
    for model, sequence_id in targets:
        outgoing.begin("parent", model, child := Request({}, sequence_id=sequence_id))
        keys.append(child.request_id)
    return keys


def test_each_call_has_its_own_key_which_does_not_depend_on_the_order_of_calls_to_others():
    parent = Request({}, request_id=1)
    keys = keys_of(parent, ("a", 7), ("a", 7), ("a", 8), ("b", 7))
    assert len({*keys, 0}) == 5 and keys_of(parent, ("b", 7), ("a", 8), ("a", 7)) == [keys[3], keys[2], keys[0]]


def test_a_shared_batch_is_void_once_a_call_has_reached_a_sequence():
    outgoing = OutgoingCalls(None)
    outgoing.begin("parent", "a", call := Request({}))
    assert call.barred and not outgoing.judge(Request({}), Response({})).stepped
    outgoing.end(call, VOID)
    assert outgoing.judge(Request({}), Response({})) is VOID


APPLIED, REFUSED = Response({}, stepped=True), Failure(Code.UNAVAILABLE, "full")


@pytest.mark.parametrize(
    ("results", "applied"),
    [
        ([REFUSED], Applied.NO),
        ([Response({})], Applied.NO),
        ([APPLIED, APPLIED], Applied.YES),
        ([APPLIED, REFUSED], Applied.UNKNOWN),
        ([APPLIED, None], Applied.UNKNOWN),
        ([Failure.unknown("it died")], Applied.UNKNOWN),
    ],
)
def test_an_error_says_what_the_calls_did_whatever_words_the_model_gives_it(results, applied):
    outgoing = OutgoingCalls(Request({}, request_id=1))
    for result in results:
        outgoing.begin("parent", "a", call := Request({}, sequence_id=1))
        if result:
            outgoing.end(call, result)
    failure = outgoing.judge(Request({}), Failure(Code.UNAVAILABLE, "oops"))
    assert failure.applied is applied and (failure.code is Code.UNAVAILABLE) is (applied is Applied.NO)


def test_a_call_may_end_while_the_next_waits_for_its_confirmation():
    def confirm():
        if first.request_id:
            (ending := threading.Thread(target=outgoing.end, args=(first, Response({})), daemon=True)).start()
            ending.join(10)
            return not ending.is_alive()
        return True

    outgoing, first, second = OutgoingCalls(Request({}, request_id=1), confirm), Request({}), Request({})
    outgoing.begin("parent", "a", first)
    outgoing.begin("parent", "a", second)
    assert outgoing.tether_of(second) and not outgoing.tether_of(first)


def test_a_run_that_is_no_longer_wanted_may_not_call():
    with pytest.raises(Unavailable, match="another instance"):
        OutgoingCalls(Request({}, request_id=1), lambda: False).begin("parent", "a", Request({}))


@pytest.mark.parametrize(
    ("open_ids", "called", "outcome"),
    [([], 7, "free"), ([1], 7, "keyed"), ([1, 7], 7, "keyed"), ([1, 2], 7, "barred"), ([7, 7], 7, "barred")],
)
def test_a_call_from_a_models_own_thread_belongs_to_the_only_request_that_can_have_made_it(
    monkeypatch, open_ids, called, outcome
):
    monkeypatch.setattr(parents, "open_batches", {})
    opened = []
    for sequence_id in open_ids:
        request, execution = Request({}, request_id=1, sequence_id=sequence_id), Execution()
        execution.calls = OutgoingCalls(request)
        opened.append(parents.OpenBatch(execution, "parent", [request], blocks=False))
    parents.begin_call("a", call := Request({}, sequence_id=called))
    for batch in opened:
        batch.finished([0])
    assert ("barred" if call.barred else "keyed" if call.request_id else "free") == outcome


def test_a_model_that_passes_on_a_tenants_refusal_passes_on_its_time_to_retry():
    calls, call = OutgoingCalls(Request({}, request_id="k")), Request({}, sequence_id=1)
    calls.begin("m", "log", call)
    calls.end(call, Failure(Code.RESOURCE_EXHAUSTED, "at its limit", retry_after_s=1))
    assert calls.judge(call, Failure(Code.RESOURCE_EXHAUSTED, "at its limit")).retry_after_s == 1


def test_a_response_that_relays_a_hidden_failure_hides_one_too():
    calls, request = OutgoingCalls(None), Request({})
    calls.note(Response({}, final=False))
    assert not calls.judge(request, Response({}, final=False)).hides_failure
    calls.note(Response({}, final=False, hides_failure=True))
    assert calls.judge(request, Response({}, final=False)).hides_failure


@pytest.mark.parametrize(("count", "has_tenants"), [(2, False), (1, True)])
def test_a_failed_call_from_a_thread_counts_for_each_open_batch_without_its_words(monkeypatch, count, has_tenants):
    monkeypatch.setattr(parents, "open_batches", {})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", has_tenants)
    executions = [Execution() for _ in range(count)]
    for execution in executions:
        parents.OpenBatch(execution, "m", [Request({})], blocks=False)
    for owner in parents.begin_call("helper", call := Request({})):
        owner.end(call, Failure(Code.INTERNAL, "a secret", voids=True))
    for execution in executions:
        assert execution.calls.judge(Request({}), Response({})).hides_failure
        assert "secret" not in execution.calls.hidden_failure().message
