"""Sequences and sessions under real signals, on three nodes."""

import os
import signal

import pytest

import shoal
from tests.integration.controller.conftest import add_worker
from tests.support.clients import ONE, Gate, error_of, facts, submit
from tests.support.models import option
from tests.support.stateful import CONTROLS, IMPLICIT, IO, PRIVATE, SNAPSHOTS, STATE, sequences, step, total
from tests.support.waiting import eventually

TWO = "instance_group { count: 2 }"


@pytest.fixture
def client(server):
    with server.grpc_client() as client:
        yield client


@pytest.fixture
def summer(load):
    return lambda groups=TWO, source=IMPLICIT, **options: load(sequences(STATE % "") + groups, source, IO, **options)


def store(server, model, role):
    def only():
        holders = [entry for entry in server.status()["stores"] if model in entry.get(role, ())]
        return len(holders) == 1 and holders[0]

    return eventually(only)


def test_steps_through_any_router_meet_on_one_instance_and_the_backup_is_on_another_node(server, summer):
    model, clients = summer(), [router.grpc_client() for router in server.routers()]
    results = [step(clients[turn % 3], model, 1, 1, start=turn == 0, key=turn + 1) for turn in range(6)]
    assert [result.as_numpy("y").item() for result in results] == [1, 2, 3, 4, 5, 6]
    assert len({facts(result)["pid"] for result in results}) == 1
    assert [total(client, model, 1, 1, start=True, key=1) for client in clients] == [1, 1, 1]
    assert total(clients[0], model, 1, 1) == 7
    eventually(lambda: store(server, model, "homes")["node"] != store(server, model, "backups")["node"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["owner", "homes", "backups"])
def test_a_step_in_flight_is_applied_once_when_a_process_is_killed_or_paused(
    server, client, summer, tmp_path, victim, number
):
    model, gate = summer(), Gate(tmp_path)
    step(client, model, 1, 10, start=True, key="first")
    eventually(lambda: len(server.status()["stores"]) >= 3)
    caught = submit(client, model, sequence_id=1, parameters=gate.parameters)
    owner = gate.entered()
    pid = owner if victim == "owner" else store(server, model, victim)["pid"]
    os.kill(pid, number)
    gate.open()
    caught.result(60)
    if number == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    assert total(client, model, 1, 10, start=True, key="first") == 10
    assert [total(router.grpc_client(), model, 1, 1) for router in server.routers()] == [12, 13, 14]


@pytest.mark.parametrize(
    ("source", "extra", "survives"),
    [(PRIVATE, "", False), (SNAPSHOTS, "", True), (SNAPSHOTS, option("shoal.replicate_state", "false"), False)],
    ids=["private", "snapshots", "opted-out"],
)
def test_state_that_a_model_keeps_is_lost_with_it_unless_it_offers_snapshots(
    server, client, load, source, extra, survives
):
    model = load(sequences(CONTROLS) + extra, source, IO)
    step(client, model, 1, 10, start=True)
    os.kill(store(server, model, "backups")["pid"], signal.SIGKILL)
    assert total(client, model, 1, 1) == 11
    os.kill(server.instances(model)[0]["pid"], signal.SIGKILL)
    if survives:
        assert total(client, model, 1, 1) == 12
    else:
        assert "sequence lost" in error_of(step, client, model, 1, 1)[1]


def test_when_both_copies_die_the_sequence_is_lost_and_says_so(server, client, summer):
    model = summer("")
    step(client, model, 1, 10, start=True)
    pids = [store(server, model, role)["pid"] for role in ("homes", "backups")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    assert "sequence lost" in error_of(step, client, model, 1, 1)[1]
    assert total(client, model, 1, 3, start=True) == 3


def test_failover_does_not_need_the_controller(server, client, summer):
    model = summer()
    step(client, model, 1, 10, start=True)
    eventually(lambda: len(server.status()["stores"]) >= 3)
    home, controller = store(server, model, "homes")["pid"], server.status()["controller"]["pid"]
    os.kill(controller, signal.SIGSTOP)
    try:
        os.kill(home, signal.SIGKILL)
        assert total(client, model, 1, 1) == 11
    finally:
        os.kill(controller, signal.SIGCONT)


def test_scaling_in_moves_sequences_and_a_new_version_lets_them_finish_on_the_old(server, client, summer):
    model = summer()
    owners = {facts(step(client, model, sequence_id, 10, start=True))["pid"] for sequence_id in (1, 2)}
    assert len(owners) == 2
    (server.repository / model / "config.pbtxt").write_text(IO + sequences(STATE % ""))
    server.load(model)
    eventually(lambda: len(server.instances(model, None)) == 1)
    assert [total(client, model, sequence_id, 1) for sequence_id in (1, 2)] == [11, 11]

    with shoal.connect(server.grpc) as connection, connection.create_session(model) as session:
        summer("", IMPLICIT.replace('+ row["x"]', '+ 2 * row["x"]'), version=2)
        assert total(client, model, 3, 1, start=True) == 2
        assert session.make_callable(["x"], ["y"])(ONE)[0].item() == 1
        assert [total(client, model, 1, 1, end=True), total(client, model, 2, 1, end=True, model_version="1")] == [
            12,
            12,
        ]
    eventually(lambda: [instance["version"] for instance in server.instances(model, None)] == ["2"])


def test_a_session_outlives_its_router(server, summer):
    model, victim = summer(), next(r for r in server.status()["routers"] if r["pid"] != server.router_pid)
    with shoal.connect([victim["grpc"], server.grpc]) as connection, connection.create_session(model) as session:
        add = session.make_callable(["x"], ["y"])
        assert add(ONE, request_id=1)[0].item() == 1
        os.kill(victim["pid"], signal.SIGKILL)
        assert [add(ONE, request_id=1)[0].item(), add(ONE)[0].item()] == [1, 2]


@pytest.mark.parametrize("fate", ["killed", pytest.param("drained", marks=pytest.mark.long)])
def test_sequences_go_on_when_the_node_of_their_home_and_owner_goes(cluster, server, client, summer, fate):
    model = summer('instance_group { count: 2 host_policy: "worker" }')
    for sequence_id in (1, 2):
        step(client, model, sequence_id, 10, start=True)
    node = cluster.node(store(server, model, "homes")["node"])
    assert node.id
    if fate == "drained":
        cluster.drain(node)
        eventually(
            lambda: node.id not in [p["node"] for kind in ("stores", "instances") for p in server.status()[kind]]
        )
    node.kill()
    assert [total(client, model, sequence_id, 1) for sequence_id in (1, 2)] == [11, 11]
    add_worker(cluster)
    eventually(lambda: node.id not in (known["id"] for known in server.status()["nodes"]), 120)
