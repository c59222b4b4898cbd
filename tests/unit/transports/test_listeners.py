"""Tests TLS and the limits on connections, on real sockets with handlers that only echo."""

import contextlib
import gc
import queue
import socket
import time

import grpc
import numpy as np
import pytest
import requests

import shoal
from shoal.transports.grpc_server import GrpcServer
from shoal.transports.http import Exchange
from shoal.transports.http_server import HttpServer
from shoal.transports.tls import Tls
from shoal_cluster.core.tokens import Tokens, digest
from tests.support.certificates import write_certificates
from tests.support.waiting import eventually

LOCKED = Tokens(frozenset([digest("secret")]))


@pytest.mark.parametrize("kind", [HttpServer, GrpcServer])
@pytest.mark.parametrize(("mutual", "admitted"), [(False, ["", "client"]), (True, ["client"])])
def test_tls_admits_only_the_right_clients(listen, tmp_path, kind, mutual, admitted):
    authority = str(write_certificates(tmp_path) / "ca.pem")
    port = listen(kind, Tls(f"{tmp_path}/server.pem", "", authority if mutual else "")).port

    def is_admitted(who):
        own = f"{tmp_path}/{who}.pem" if who in ("client", "stranger") else ""
        with contextlib.suppress(requests.RequestException, grpc.RpcError):
            if kind is HttpServer:
                url = f"{'http' if who == 'plain' else 'https'}://127.0.0.1:{port}"
                return requests.post(url, b"hi", verify=authority, cert=own or None, timeout=30).content == b"hi"
            credentials, address = Tls(own, "", authority).grpc_credentials(), f"127.0.0.1:{port}"
            with grpc.insecure_channel(address) if who == "plain" else grpc.secure_channel(address, credentials) as c:
                return c.unary_unary("/test/Once")(b"hi", timeout=30) == b"hi"

    assert list(filter(is_admitted, ["plain", "", "client", *["stranger"] * mutual])) == admitted


def test_an_answered_exchange_is_freed_without_the_cycle_collector(listen):
    """A cycle would keep each request's body until the next collection, and make collections frequent."""
    own = set()  # Earlier tests in this process may still hold theirs.

    def answer(exchange):
        own.add(id(exchange))
        exchange.on_hangup = lambda: exchange
        exchange.respond(200, [b"hi"])

    url = f"http://127.0.0.1:{listen(HttpServer, handler=answer).port}"
    gc.collect()
    gc.disable()
    try:
        with requests.Session() as session:
            assert [session.post(url, timeout=30).content for _ in range(20)] == [b"hi"] * 20
            assert sum(type(found) is Exchange and id(found) in own for found in gc.get_objects()) <= 1
    finally:
        gc.enable()


def test_more_calls_at_once_than_one_turn_reads_are_all_answered(listen):
    payloads = [b"%d" % number for number in range(500)]
    with grpc.insecure_channel(f"127.0.0.1:{listen(GrpcServer).port}") as channel:
        calls = [channel.unary_unary("/test/Once").future(payload, timeout=30) for payload in payloads]
        assert [call.result() for call in calls] == payloads


def test_streams_are_bounded(listen):
    with grpc.insecure_channel(f"127.0.0.1:{listen(GrpcServer, max_streams=1).port}") as channel:
        many, outbox = channel.stream_stream("/test/Many"), queue.SimpleQueue()
        outbox.put(b"first")
        first = many(iter(outbox.get, None))
        assert next(first) == b"first"
        with pytest.raises(grpc.RpcError, match="--max-streams"):
            list(many(iter([b"second"])))
        outbox.put(None)
        assert list(first) == []
        assert list(many(iter([b"third"]))) == [b"third"]


def test_a_call_whose_message_never_comes_is_ended(listen):
    with grpc.insecure_channel(f"127.0.0.1:{listen(GrpcServer, receive_timeout_secs=0.1).port}") as channel:
        outbox = queue.SimpleQueue()
        with pytest.raises(grpc.RpcError, match="--receive-timeout-secs"):
            channel.stream_unary("/test/Once")(iter(outbox.get, None))
        outbox.put(None)


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def upload(size, sent):
    return b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (size, bytes(sent))


@pytest.mark.parametrize("start", [b"", b"GET / HT", upload(10**6, 1)])
def test_a_silent_or_trickling_sender_is_cut_off(listen, start):
    with connect(listen(HttpServer, receive_timeout_secs=0.2), start) as connection:
        connection.settimeout(0.02)

        def reply():
            try:
                return connection.recv(1000)
            except TimeoutError:
                connection.sendall(b"." * start.startswith(b"POST"))

        assert b"--receive-timeout-secs" in eventually(reply)


def test_connections_and_arriving_bodies_are_bounded(listen):
    server = listen(HttpServer, max_connections=2, max_queue_bytes=1000)
    with connect(server, upload(900, 800)) as first:
        eventually(lambda: server.arriving_bytes == 800)
        with connect(server, upload(900, 300)) as second:
            assert b"--max-queue-bytes" in first.recv(1000)
            with connect(server) as third:
                assert b"--max-connections" in third.recv(1000)
            second.sendall(bytes(600))
            assert second.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: server.arriving_bytes == 0)


def test_an_idle_connection_makes_way_for_a_new_one(listen):
    server = listen(HttpServer, max_connections=1)
    with connect(server, upload(0, 0)) as idle:
        assert b"200 OK" in idle.recv(1000)
        with connect(server, upload(0, 0)) as new:
            assert b"200 OK" in new.recv(1000) and idle.recv(1) == b""


def test_trailers_are_bounded_as_headers_are(listen):
    start = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nTrailer: "
    with connect(listen(HttpServer), start) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"x" * 2**26)


def test_a_client_that_keeps_reading_is_not_taken_for_stalled(listen):
    server, size = listen(HttpServer), 2**25
    with connect(server, upload(size, size)) as connection:
        connection.recv(1)
        (served,) = server.connections
        eventually(lambda: not served._writable)
        served.close_if_stalled(time.monotonic())
        before = served.transport.get_write_buffer_size()
        eventually(lambda: connection.recv(2**20) and served.transport.get_write_buffer_size() < before)
        served.close_if_stalled(time.monotonic())
        assert not served.transport.is_closing()


@pytest.mark.parametrize("kind", [HttpServer, GrpcServer])
def test_a_caller_without_a_token_is_refused_before_it_has_sent_its_request(listen, kind):
    server, outbox = listen(kind, tokens=LOCKED), queue.SimpleQueue()
    if kind is HttpServer:
        with connect(server, upload(10**6, 1)) as connection:
            assert connection.recv(12) == b"HTTP/1.1 401"
        return
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        for path in ("/test/Once", "/test/Many"):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                list(channel.stream_stream(path)(iter(outbox.get, None)))
            outbox.put(None)
            outbox = queue.SimpleQueue()


def test_the_python_client_learns_why_a_stream_was_refused_while_it_was_still_writing(listen):
    with shoal.connect(f"127.0.0.1:{listen(GrpcServer).port}") as connection:
        for _ in range(20):
            with pytest.raises(shoal.Unsupported):
                connection.predict("m", {f"x{number}": np.ones(1) for number in range(50)})
