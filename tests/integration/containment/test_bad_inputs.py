import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import hostile
from tests.support.clients import Traffic, error_of, infer
from tests.support.models import XY, scaler, write_model
from tests.support.serving import shoal
from tests.support.stateful import sequences
from tests.support.waiting import eventually

FULL_BATCHES = "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 500000 }"
BREAKABLE = """
    import os
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            broken = os.path.exists(f"%s/{os.getpid()}")
            values = [request.inputs()[0].as_numpy() for request in requests]
            return [
                pb.InferenceResponse(error=pb.TritonError("no")) if broken or x.min() < 0
                else pb.InferenceResponse([pb.Tensor("y", x)])
                for x in values
            ]
"""


def pids(server, model):
    return {instance["pid"] for instance in server.instances(model)}


def together(server, model, values, **parameters):
    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(lambda x: server.ask(model, x, **parameters), values))


@pytest.fixture(scope="module")
def batching(server):
    hostile.write_fragile(server.repository, "batching", 1, FULL_BATCHES)
    server.load("batching")
    yield "batching"
    server.unload("batching")


@pytest.mark.parametrize(
    ("bad", "status", "text"),
    [(hostile.RAISE, 500, "a secret"), (hostile.INVALID, 400, "text too long"), (hostile.REFUSE, 400, "no negatives")],
)
def test_a_bad_input_fails_only_its_sender_and_never_gets_the_instance_replaced(server, batching, bad, status, text):
    before = pids(server, batching)
    *good, failed = together(server, batching, [1, 2, 3, bad])
    assert [reply.json()["outputs"][0]["data"] for reply in good] == [[2], [4], [6]]
    assert failed.status_code == status and text in failed.text
    assert {reply.status_code for reply in together(server, batching, [bad] * 24)} == {status}
    # An instance reviews its health a second after a failure.
    deadline = time.monotonic() + 2
    eventually(lambda: server.ask(batching, bad) is not None and time.monotonic() > deadline)
    assert [(i["pid"], i["restarts"]) for i in server.instances(batching, None)] == [(*before, 0)]


def test_a_stateful_model_fails_only_the_step_that_it_refuses_or_raises_on(server):
    slots = "oldest { max_candidate_sequences: 8 preferred_batch_size: 2 max_queue_delay_microseconds: 3000000 }"
    hostile.write_fragile(server.repository, "steps", 1, sequences("", slots, 60))
    server.load("steps")
    with ThreadPoolExecutor(2) as pool:
        step = lambda number, x: server.ask("steps", x, sequence_id=number, sequence_start=True)  # noqa: E731
        assert [reply.status_code for reply in pool.map(step, (1, 2), (1, hostile.REFUSE))] == [200, 400]
        innocent, guilty = pool.map(step, (1, 2), (1, hostile.RAISE))
        assert innocent.ok and guilty.status_code == 500 and "secret" in guilty.text
    server.unload("steps")


@pytest.mark.parametrize(
    ("poison", "told", "cause"),
    [
        (hostile.SEGFAULT, "twice while it ran alone", "it crashed with SIGSEGV"),
        (hostile.HANG, "passed the time limit", "the time limit of 3 s (shoal.max_execution_secs)"),
    ],
)
def test_a_poison_request_fails_alone_and_the_model_stays_ready(server, poison, told, cause):
    eventually(lambda: len(pids(server, "fragile")) == 2)
    name, x = f"poison{poison}", np.float32([[poison]])

    def healthy(number):
        assert server.y("fragile", number) == 2 * number and server.is_ready()

    with Traffic(healthy, clients=2) as traffic, server.grpc_client() as client:
        status, message = error_of(infer, client, "fragile", {"x": x}, request_id=name)
        assert status == "INTERNAL" and told in message
        assert "identical request" in server.ask("fragile", poison).text
        eventually(lambda: len(pids(server, "fragile")) == 2)
        traffic.flows()
    assert not traffic.errors
    eventually(lambda: any(cause in line and name in line for line in server.log.splitlines()))
    faults = [instance["last_fault"] for instance in server.instances("fragile") if instance["restarts"]]
    assert any(f["request_ids"] == [name] and abs(f["time"] - time.time()) < 120 for f in faults)
    assert cause in shoal("status", "--url", server.http).stdout


def test_the_status_shows_a_long_batch_whose_request_then_survives_a_kill(server):
    with server.grpc_client() as client, ThreadPoolExecutor() as pool:
        innocent = pool.submit(infer, client, "bulky", {"x": np.float32([[4, 4]])}, request_id="innocent")
        (busy,) = eventually(lambda: [i for i in server.instances("bulky") if i["running_s"]])
        os.kill(busy["pid"], signal.SIGKILL)
        assert innocent.result(60).as_numpy("y").tolist() == [[1]]
    (fault,) = (instance["last_fault"] for instance in server.instances("bulky"))
    assert "SIGKILL" in fault["cause"] and fault["request_ids"] == ["innocent"]


@pytest.mark.parametrize("count", [1, 2])
def test_an_instance_that_returns_errors_is_replaced_only_if_it_is_at_fault(server, tmp_path, count):
    model = f"breakable{count}"
    write_model(server.repository, model, XY + f"instance_group {{ count: {count} }}", BREAKABLE % tmp_path)
    server.load(model)
    broken, *_ = before = pids(server, model)
    if count == 1:
        assert server.y(model) == 1  # With no peer to compare it to, it is compared to its own past.
    deadline = time.monotonic() + 2
    eventually(lambda: {r.status_code for r in together(server, model, [-1] * 12)} and time.monotonic() > deadline)
    assert {instance["pid"] for instance in server.instances(model, None)} == before

    (tmp_path / str(broken)).touch()
    replies = []
    eventually(lambda: replies.extend(together(server, model, [1] * 4)) or broken not in pids(server, model))
    assert server.y(model) == 1
    assert count == 1 or sum(not reply.ok for reply in replies) <= 4
    server.unload(model)


STUCK = "import time; time.sleep(600)"


def test_a_stuck_load_is_cancelled_by_a_newer_one_by_an_unload_and_by_the_time_limit(server):
    def begin_stuck_load(pool, name):
        write_model(server.repository, name, XY, STUCK)
        loading = pool.submit(server.post, f"/v2/repository/models/{name}/load")
        eventually(lambda: any(instance["pid"] for instance in server.instances(name, "starting")))
        return loading

    with ThreadPoolExecutor() as pool:
        forgotten, replaced = begin_stuck_load(pool, "forgotten"), begin_stuck_load(pool, "stuck")
        write_model(server.repository, "stuck", XY, scaler(3))
        server.load("stuck")
        assert server.y("stuck") == 3 and "a newer load" in replaced.result().text
        unloaded = begin_stuck_load(pool, "stuck")
        server.unload("stuck")
        assert "unloaded" in unloaded.result().text
        assert "--load-timeout-secs" in forgotten.result().text
    server.unload("forgotten")


def test_a_load_right_after_an_unload_gives_a_new_process(server):
    before = pids(server, "echo")
    server.unload("echo")
    server.load("echo")
    assert pids(server, "echo").isdisjoint(before) and server.y("echo", 5) == 5


def test_a_models_logging_appears_at_the_servers_level(server):
    assert "INFO info from fragile" in server.log and "debug from" not in server.log
