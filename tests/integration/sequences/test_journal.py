"""Journals that outlive a server, are shared by two, or cannot be used."""

import contextlib
import os
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest

import shoal
from tests.support.clients import ONE, error_of, facts, infer
from tests.support.cluster import Cluster
from tests.support.models import XY, write_model
from tests.support.serving import Served, alive
from tests.support.stateful import DIGITS, IO, sequences, step, total
from tests.support.valkey import Valkey
from tests.support.waiting import eventually


def repository_in(folder, source=DIGITS):
    write_model(folder, "digits", IO + sequences("", idle_s=5), source)
    write_model(folder, "probe", XY)
    return folder


def crash(server):
    processes = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None of them may see the others die.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    eventually(lambda: not alive(processes))


def test_sequences_sessions_and_keys_go_on_after_the_whole_server_is_killed(tmp_path):
    """Each of the three limits is shorter than the restart takes."""
    flags = (f"--journal={tmp_path}/new folder/journal", "--retry-window-secs=8", "--session-idle-secs=8")
    with Served(repository_in(tmp_path / "first"), *flags) as server, shoal.connect(server.grpc) as connection:
        client, session = server.grpc_client(), connection.create_session("digits")
        append = session.make_callable(["x"], ["y"])
        assert [append(ONE * x)[0].item() for x in (4, 5)] == [4, 45]
        assert [total(client, "digits", 1, x, start=x == 1, key=x) for x in (1, 2)] == [1, 12]
        first = facts(infer(client, "probe", {"x": ONE}, parameters={"request_id": 1}))
        crash(server)
    with Served(repository_in(tmp_path / "a copy"), *flags) as server, shoal.connect(server.grpc) as connection:
        client = server.grpc_client()
        assert facts(infer(client, "probe", {"x": ONE}, parameters={"request_id": 1})) == first
        assert [total(client, "digits", 1, x, key=x) for x in (2, 3)] == [12, 123]
        assert shoal.Callable(connection._connection, session.handle, append.handle)(ONE * 6)[0].item() == 456
        assert "of its machine" in server.status()["journal"]["survives"]


def test_a_journal_that_cannot_be_used_says_why_and_other_traffic_goes_on(tmp_path):
    (path := tmp_path / "journal").write_text("This is not a database.\n" * 100)
    with Served(repository_in(tmp_path / "models"), f"--journal={path}") as server:
        client = server.grpc_client()
        status, message = error_of(step, client, "digits", 1, 1, start=True)
        assert status == "UNAVAILABLE" and f"{path} is damaged" in message
        assert "is damaged" in server.ask("probe", request_id=1).text and server.y("probe") == 1
        assert "is damaged" in server.status()["journal"]["error"] and "is damaged" in server.log

        path.unlink()
        assert total(client, "digits", 1, 1, start=True) == 1
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            status, message = error_of(step, client, "digits", 1, 2, key=2)
            assert status == "UNKNOWN" and "locked by another process" in message

        def repeat():
            return (response := server.ask("digits", 2, sequence_id=1, request_id=2)).ok and response.json()

        assert eventually(repeat)["outputs"][0]["data"] == [12] and total(client, "digits", 1, 3) == 123


def test_a_sequence_follows_its_client_between_two_clusters(tmp_path):
    with contextlib.ExitStack() as stack:
        valkey = stack.enter_context(
            Valkey(tmp_path, "--requirepass", "s3cret", "--appendonly", "yes", "--appendfsync", "always")
        )
        flags = (f"--journal={valkey.url.replace('//', '//:s3cret@')}", "--model-control-mode=explicit")
        old, new = (
            stack.enter_context(Served(repository_in(tmp_path / name), *flags, "--load-model=digits"))
            for name in ("old", "new")
        )
        clients = [old.grpc_client(), new.grpc_client()]
        assert total(clients[0], "digits", 1, 1, start=True, key=1) == 1
        for x, number in ((2, 12), (3, 123), (4, 1234)):
            assert [total(client, "digits", 1, x, key=x) for client in clients[:: -1 if x % 2 else 1]] == [number] * 2
        assert "s3cret" not in old.get("/shoal/status").text + old.log

        valkey.kill()
        valkey.start()
        assert total(clients[1], "digits", 1, 5) == 12345

        assert total(clients[0], "digits", 2, 1, start=True) == 1
        new.unload("digits")
        repository_in(new.repository, DIGITS.replace("10 *", "100 *"))
        new.load("digits")
        status, message = error_of(step, clients[1], "digits", 2, 2)
        assert status == "FAILED_PRECONDITION" and "is not loaded on this server" in message
        assert total(clients[0], "digits", 2, 2) == 12


@pytest.mark.long
def test_servers_of_other_names_do_not_meet_and_by_default_a_server_leaves_nothing(tmp_path):
    repository, shared = repository_in(tmp_path / "models"), f"--journal={tmp_path}/journal"
    with Cluster() as cluster:
        cluster.start_head()
        with cluster.serve(repository, shared, "--name=one") as one, cluster.serve(repository, shared) as other:
            assert total(one.grpc_client(), "digits", 1, 1, start=True) == 1
            assert "never started" in error_of(step, other.grpc_client(), "digits", 1, 2)[1]
        for x in (1, 2):
            with cluster.serve(repository) as server:
                assert total(server.grpc_client(), "digits", 1, x, start=True, key=1) == x
                path = Path(server.status()["journal"]["location"])
                assert path.exists()
            assert not list(path.parent.glob("*journal*"))


@pytest.mark.long
def test_under_gcs_fault_tolerance_the_journal_is_in_that_redis(tmp_path):
    with Valkey(tmp_path) as valkey, Cluster() as cluster:
        cluster.environment["RAY_REDIS_ADDRESS"] = f"127.0.0.1:{valkey.port}"
        cluster.start_head()
        for x in (1, 2):
            with cluster.serve(repository_in(tmp_path / "models")) as server:
                client = server.grpc_client()
                owner = facts(step(client, "digits", 1, x, start=True, key=1))["pid"]
                os.kill(owner, signal.SIGKILL)
                assert total(client, "digits", 1, 3) == 10 * x + 3
                assert server.status()["journal"]["location"] == valkey.url
