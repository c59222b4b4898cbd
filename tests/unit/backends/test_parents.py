from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import parents
from shoal_cluster.core.request import Request
from shoal_cluster.core.tenants import Tenant


def test_a_threads_call_is_not_taken_for_that_of_whichever_tenant_is_being_served(monkeypatch):
    monkeypatch.setattr(parents, "open_batches", {})
    monkeypatch.setattr(parents.ParentBatch, "has_seen_tenants", False)
    parents.OpenBatch(Execution(), "m", [Request({}, sequence_id=7, tenant=Tenant("b"))], blocks=False)
    call = Request({}, sequence_id=7)
    assert parents.begin_call("log", call) == [] and call.barred and not call.tenant
