"""Sequences and sessions under real signals, on three nodes."""

import contextlib
import os
import signal

import pytest

import shoal
from tests.integration.controller.conftest import add_worker
from tests.support.clients import ONE, Gate, Router, error_of, facts, submit
from tests.support.models import option, scaler, write_model
from tests.support.processes import journal_pid, send_signal
from tests.support.stateful import CONTROLS, DIGITS, IMPLICIT, IO, PRIVATE, SNAPSHOTS, STATE, sequences, step, total
from tests.support.waiting import eventually

TWO = "instance_group { count: 2 }"


@pytest.fixture
def client(server):
    with server.grpc_client() as client:
        yield client


@pytest.fixture
def summer(load):
    return lambda groups=TWO, source=IMPLICIT, **options: load(sequences(STATE % "") + groups, source, IO, **options)


def test_steps_through_any_router_meet_on_one_instance(server, summer):
    model, clients = summer(), [router.grpc_client() for router in server.routers()]
    results = [step(clients[turn % 3], model, 1, 1, start=turn == 0, key=turn + 1) for turn in range(6)]
    assert [result.as_numpy("y").item() for result in results] == [1, 2, 3, 4, 5, 6]
    assert len({facts(result)["pid"] for result in results}) == 1
    assert [total(client, model, 1, 1, start=True, key=1) for client in clients] == [1, 1, 1]
    assert total(clients[0], model, 1, 1) == 7
    assert [row["sequences"] for row in server.status()["models"] if row["name"] == model] == [1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["owner", "journal"])
def test_a_step_in_flight_is_applied_once_when_a_process_is_killed_or_paused(
    server, client, summer, tmp_path, victim, number
):
    model, gate = summer(), Gate(tmp_path)
    step(client, model, 1, 10, start=True, key="first")
    caught = submit(client, model, sequence_id=1, parameters=gate.parameters)
    owner = gate.entered()
    pid = owner if victim == "owner" else journal_pid(server)
    send_signal(pid, number)
    gate.open()
    if (victim, number) == ("journal", signal.SIGSTOP):
        with pytest.raises(TimeoutError):
            caught.result(1)  # No answer leaves before its commit.
    else:
        caught.result(60)
    if number == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    caught.result(60)
    assert total(client, model, 1, 10, start=True, key="first") == 10
    assert [total(router.grpc_client(), model, 1, 1) for router in server.routers()] == [12, 13, 14]


@pytest.mark.parametrize(
    ("source", "extra", "survives"),
    [
        (PRIVATE, "", True),
        (SNAPSHOTS, "", True),
        (SNAPSHOTS, option("shoal.recovery", "none"), False),
        (PRIVATE, option("shoal.max_replay_bytes", "100"), False),
        (PRIVATE.replace("0) + x", "0) + x + np.random.uniform(1, 1000)"), "", False),
    ],
    ids=["replayed", "snapshots", "opted-out", "log-too-long", "not-deterministic"],
)
def test_state_that_a_model_keeps_survives_it_or_is_said_to_be_lost(server, client, load, source, extra, survives):
    model = load(sequences(CONTROLS) + extra, source, IO)
    for turn in range(4):
        step(client, model, 1, 10, start=turn == 0)
    os.kill(server.instances(model)[0]["pid"], signal.SIGKILL)
    if survives:
        assert total(client, model, 1, 1) == 41
        assert [row["recoveries"] for row in server.status()["models"] if row["name"] == model] == [1]
    else:
        assert "sequence lost" in error_of(step, client, model, 1, 1)[1]


def test_a_model_that_hides_its_state_cannot_ask_for_exact_recovery(server):
    write_model(server.repository, "inexact", IO + sequences("") + option("shoal.recovery", "exact"), DIGITS)
    assert "keeps its state to itself" in server.post("/v2/repository/models/inexact/load").text


def test_failover_does_not_need_the_controller(server, client, summer):
    model = summer()
    owner, controller = facts(step(client, model, 1, 10, start=True))["pid"], server.status()["controller"]["pid"]
    send_signal(controller, signal.SIGSTOP)
    try:
        os.kill(owner, signal.SIGKILL)
        assert total(client, model, 1, 1) == 11
    finally:
        os.kill(controller, signal.SIGCONT)


def test_the_idle_clock_allows_for_a_router_that_has_died(server, client, load):
    model = load(sequences("", idle_s=1), DIGITS, IO)
    victim = next(r for r in server.status()["routers"] if r["pid"] != server.router_pid)
    step(Router("", victim["grpc"]).grpc_client(), model, 1, 1, start=True)
    os.kill(victim["pid"], signal.SIGKILL)
    step(client, model, 2, 1, start=True)
    eventually(lambda: [row["sequences"] for row in server.status()["models"] if row["name"] == model] == [1])
    assert "expired" in error_of(step, client, model, 2, 2)[1]
    assert total(client, model, 1, 2) == 12


def test_a_stateless_version_leaves_open_sequences_to_the_stateful_one(server, client, load):
    model = load(sequences(""), DIGITS, IO)
    assert [total(client, model, sequence_id, 1, start=True) for sequence_id in (1, 2)] == [1, 1]
    load("", scaler(100), IO, version=2)
    assert [total(client, model, 1, 2), total(client, model, 3, 2), total(client, model, 1, 3, end=True)] == [
        12,
        200,
        123,
    ]
    assert [total(client, model, 2, 1, start=True), total(client, model, 2, 2)] == [100, 200]
    eventually(lambda: [instance["version"] for instance in server.instances(model, None)] == ["2"])


def test_a_lost_answer_is_unknown_and_names_the_key_that_settles_it(server, summer, tmp_path):
    model, gate = summer(""), Gate(tmp_path)
    victim = next(r for r in server.status()["routers"] if r["pid"] != server.router_pid)
    options = {"correlation_id": 1, "parameters": gate.parameters}
    with shoal.connect(victim["grpc"], retry_for_s=0) as doomed, shoal.connect(server.grpc) as steady:
        doomed.infer(model, {"x": ONE * 10}, correlation_id=1, start=True)
        with pytest.raises(shoal.Unavailable, match="timeout"), held_step(steady, model, tmp_path):
            doomed.infer(model, {"x": ONE}, correlation_id=1, timeout_s=0.05)
        future = doomed.infer_async(model, {"x": ONE}, **options)
        gate.entered()
        send_signal(victim["pid"], signal.SIGSTOP)
        try:
            gate.open()
            with pytest.raises(shoal.OutcomeUnknown) as caught:
                future.result(60)
        finally:
            os.kill(victim["pid"], signal.SIGCONT)
        assert not caught.value.retryable and str(caught.value.request_id) in str(caught.value)
        assert steady.infer(model, {"x": ONE}, request_id=caught.value.request_id, **options)["y"].item() == 11
        assert steady.infer(model, {"x": ONE}, correlation_id=1)["y"].item() == 12


@contextlib.contextmanager
def held_step(connection, model, folder):
    gate = Gate(folder)
    holder = connection.infer_async(model, {"x": ONE}, correlation_id=99, start=True, parameters=gate.parameters)
    gate.entered()
    try:
        yield
    finally:
        gate.open()
        holder.result(60)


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
def test_an_unchanged_triton_model_goes_on_when_its_node_goes(cluster, server, client, load, fate):
    source, state = (DIGITS, "") if fate == "killed" else (IMPLICIT, STATE % "")
    model = load(sequences(state) + 'instance_group { count: 2 host_policy: "worker" }', source, IO)
    owners = [facts(step(client, model, sequence_id, 1, start=True))["pid"] for sequence_id in (1, 2)]
    node = cluster.node(next(i["node"] for i in server.instances(model) if i["pid"] == owners[0]))
    assert node.id
    if fate == "drained":
        cluster.drain(node)
        eventually(lambda: node.id not in [instance["node"] for instance in server.status()["instances"]])
    node.kill()
    assert [total(client, model, sequence_id, 1) for sequence_id in (1, 2)] == [11 if fate == "killed" else 2] * 2
    add_worker(cluster)
    eventually(lambda: node.id not in (known["id"] for known in server.status()["nodes"]), 120)
