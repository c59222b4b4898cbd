from unittest import mock

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import parents
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tenants import Tenant


def test_a_threads_call_is_not_taken_for_that_of_whichever_tenant_is_being_served(monkeypatch):
    monkeypatch.setattr(parents, "open_batches", {})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", False)
    parents.OpenBatch(Execution(), "m", [Request({}, sequence_id=7, tenant=Tenant("b"))], blocks=False)
    call = Request({}, sequence_id=7)
    assert list(map(type, parents.begin_call("log", call))) == [parents.Bystander] and call.barred and not call.tenant


def test_a_threads_call_between_two_turns_of_an_iterative_model_reaches_no_sequence(monkeypatch):
    monkeypatch.setattr(parents, "open_batches", {})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", False)
    execution = Execution()
    with mock.patch.dict(parents.iterating, {execution: None}):
        (owner,) = parents.begin_call("log", call := Request({}, sequence_id=7))
    owner.end(call, Failure(Code.UNAVAILABLE, "full"))
    assert call.barred and execution.calls.hidden_failure()


def test_a_later_run_cannot_answer_once_a_thread_has_made_a_call_that_may_be_its_own():
    execution, request = Execution(), Request({}, doubted_since=0)
    execution.calls = OutgoingCalls(request)
    parents.Bystander(execution)
    assert execution.calls.judge(request, Response({})).applied is Applied.UNKNOWN
