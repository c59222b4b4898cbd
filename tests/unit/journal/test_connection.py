"""The thread through which a process reaches Valkey."""

import asyncio
import contextlib
import socket
import threading
import time

import pytest

from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal import valkey as valkey_module
from shoal_cluster.runtime.journal.connection import JournalConnection
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences import journal as j


@contextlib.contextmanager
def slow_link(port, bytes_per_s):
    """Yields the port of a proxy for one connection, which passes the client's bytes on at this rate."""

    def copy(source, target, rate):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(len(data) / rate)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=copy, args=(far, near, 1e12), daemon=True).start()
            copy(near, far, bytes_per_s)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def ask(url, *operations, is_owners=False, **settings):
    """Returns the result of each operation, which is sent once the one before has been answered."""

    async def run():
        results = []
        connection = JournalConnection(Settings(**settings), lambda _: contextlib.nullcontext(), is_owners=is_owners)
        connection.update(JournalInfo("d", "n", None, (url,)))
        client = connection.client("m")
        for number, operation in enumerate(operations):
            client.call(operation, lambda result, now: results.append(result))
            while len(results) == number:
                client.advance(time.monotonic())
                await asyncio.sleep(0.01)
        connection.update(None)
        return results

    return asyncio.run(run())


def test_a_large_record_arrives_over_a_slow_link_although_it_outlasts_every_timeout(valkey, shared_server):
    valkey.claim("a")
    write = valkey.step(record=bytes(24 * 2**20))
    with slow_link(shared_server.port, 8 * 2**20) as port:
        assert ask(f"redis://127.0.0.1:{port}?socket_timeout=1", write, is_owners=True, instance_wait_secs=2) == [True]
    assert valkey.claim("b").records == [write.record]


def test_a_router_waits_no_longer_because_a_large_batch_is_moving(valkey, shared_server):
    valkey.claim("a")
    with slow_link(shared_server.port, 8 * 2**20) as port:
        url = f"redis://127.0.0.1:{port}?socket_timeout=1"
        (failure,) = ask(url, valkey.step(record=bytes(24 * 2**20)), instance_wait_secs=1)
    assert "cannot be reached" in failure.message


@pytest.mark.parametrize("where", ["_result", "j.trimmed"])
def test_no_exception_ends_the_thread_or_goes_unexplained(shared_server, client, monkeypatch, where):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise KeyError("a surprise")

    monkeypatch.setattr(f"{valkey_module.__name__}.{where}", fail_once)
    failure, population = ask(shared_server.url, j.Census(), j.Census())
    assert "a surprise" in failure.message and population == j.Population({}, False)
