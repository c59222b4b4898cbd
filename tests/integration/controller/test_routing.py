from collections import Counter

from tests.support.clients import Gate, Traffic, held, submit
from tests.support.models import XY, option
from tests.support.waiting import eventually


def test_one_channel_keeps_every_instance_busy_and_a_local_one_wins_ties(server, load, tmp_path):
    model = load("instance_group { count: 3 }")
    instances, gates = server.instances(model), [Gate(tmp_path) for _ in range(3)]
    with server.grpc_client() as client:
        futures, pids = [], []
        for gate in gates:
            futures.append(submit(client, model, parameters=gate.parameters))
            pids.append(gate.entered())
        for gate, future in zip(gates, futures, strict=True):
            gate.open()
            future.result(30)
    assert sorted(pids) == sorted(instance["pid"] for instance in instances)
    assert [instance["node"] for instance in instances if instance["pid"] == pids[0]] == [server.head]


def test_a_slow_instance_gets_less(server, load):
    model = load("instance_group { count: 2 }")
    slow = server.ask(model).json()["parameters"]["pid"]
    eventually(lambda: server.ask(model, pid=slow, become_slow=0.25).json()["parameters"]["pid"] == slow)
    with server.grpc_client() as client, Traffic(lambda _: submit(client, model).result(30)["pid"]) as traffic:
        traffic.flows(200)
    assert Counter(pid for _, pid in traffic.answers)[slow] < len(traffic.answers) / 5


def test_priority_and_statistics_hold_across_routers(server, load, tmp_path):
    single = XY.replace("max_batch_size: 8", "max_batch_size: 1")
    model = load("dynamic_batching { priority_levels: 2 default_priority_level: 2 }", tensors=single)
    clients = [router.grpc_client() for router in server.routers()]
    with held(clients[0], model, tmp_path):
        low = [submit(client, model) for client in clients for _ in range(5)]
        eventually(lambda: server.queued(model) == 15)
        urgent = submit(clients[2], model, priority=1)
        eventually(lambda: server.queued(model) == 16)
    assert urgent.result(30)["turn"] == 1
    assert sorted(future.result(30)["turn"] for future in low) == list(range(2, 17))
    assert [router.statistics(model)["inference_count"] for router in server.routers()] == [17] * 3


def test_small_batches_of_several_routers_are_joined(server, load, tmp_path):
    model = load("dynamic_batching {}")
    first, *others = (router.grpc_client() for router in server.routers())
    with held(first, model, tmp_path):
        futures = [submit(client, model) for client in others]
        eventually(lambda: server.queued(model) == 2)
    assert [future.result(30)["batch"] for future in futures] == [2, 2]
    assert server.statistics(model)["execution_count"] == 2


def test_the_instance_count_follows_the_queue_time(server, load):
    limits = {"max_instances": 2, "target_queue_ms": 20, "scale_down_delay_secs": 1}
    model = load("".join(option(f"shoal.{name}", value) for name, value in limits.items()))
    with Traffic(lambda number: server.y(model, number, sleep=0.05), clients=6) as traffic:
        eventually(lambda: len(server.instances(model)) == 2)
    with Traffic(lambda number: server.y(model, number), clients=1) as trickle:
        eventually(lambda: len(server.instances(model, None)) == 1)
    assert not traffic.errors + trickle.errors
