import asyncio
import itertools
from unittest import mock

import pytest

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import parents
from shoal_cluster.backends.triton_python.backend import TritonPythonBackend
from shoal_cluster.backends.triton_python.calls import RESCHEDULE
from shoal_cluster.backends.triton_python.messages import InferenceResponse
from shoal_cluster.backends.triton_python.rescheduling import Rescheduler
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tenants import Tenant
from tests.support.models import XY
from tests.support.specs import spec_of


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
    parents.Bystander(calls := OutgoingCalls(request := Request({}, doubted_since=0)))
    assert calls.judge(request, Response({})).applied is Applied.UNKNOWN


def key_of_a_call_in_turn(number):
    turns, call = itertools.count(1), Request({}, sequence_id=7)

    def execute(requests):
        if next(turns) < number:
            requests[0].set_release_flags(RESCHEDULE)
            return [None]
        parents.begin_call("log", call)
        return [InferenceResponse([])]

    execution, request = Execution(), Request({}, request_id="k")
    execution.calls = OutgoingCalls(request)
    Rescheduler(spec_of(XY + "sequence_batching { iterative_sequence: true }"), execute).run([request], execution)
    return call.request_id


def test_the_key_of_an_iterative_models_call_does_not_depend_on_its_turn():
    assert key_of_a_call_in_turn(2) == key_of_a_call_in_turn(3) != 0


@pytest.mark.parametrize("from_a_thread", [False, True])
def test_a_run_has_strayed_once_a_call_has_got_no_key(monkeypatch, from_a_thread):
    request, own = Request({}, request_id="k"), Execution()
    own.calls, shared = OutgoingCalls(request), parents.ParentBatch("m", [request], [own, Execution()])
    monkeypatch.setattr(parents, "open_batches", {shared: None})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", True)
    (parents if from_a_thread else shared).begin_call("tools", Request({}))
    own.calls.begin("m", "tools", call := Request({}))
    assert own.calls.tether_of(call).has_strayed


class Worker:
    """Its one task, which the first request starts, makes every request's call."""

    def __init__(self):
        self.owners, self.task = [], None

    async def work(self):
        while await self.orders.get():
            self.owners += parents.begin_call("log", Request({}))
            self.orders.task_done()

    async def execute(self, requests):
        if not self.task:
            self.orders, self.task = asyncio.Queue(), asyncio.create_task(self.work())
        self.orders.put_nowait(True)
        await self.orders.join()
        if requests[0].request_id() == "last":
            self.task.cancel()
        return [InferenceResponse([])]


def test_a_task_that_has_outlived_its_batch_calls_for_the_one_that_is_open(monkeypatch):
    monkeypatch.setattr(parents, "open_batches", {})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", False)
    spec, executions = spec_of(XY), {"first": Execution(), "last": Execution()}
    backend = TritonPythonBackend(spec.config, mock.MagicMock(), Worker)
    backend.load(spec)
    worker = backend._model
    for name, execution in executions.items():
        backend.run([Request({}, id=name)], execution)
    backend.close()
    assert worker.owners == [execution.calls for execution in executions.values()]
    assert [calls.has_uncounted for calls in worker.owners] == [False, True]
