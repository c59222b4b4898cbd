"""gRPC's protocol and its limits, with grpcio as the client, or raw frames where grpcio is too well behaved."""

import asyncio
import contextlib
import gc
import gzip
import itertools
import os
import queue
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import hpack
import pytest

from shoal.transports.grpc_calls import ServedCall
from shoal.transports.grpc_server import GrpcServer
from shoal.transports.http2 import DATA, GOAWAY, HEADERS, PING, RST_STREAM, SETTINGS, WINDOW_BYTES, WINDOW_UPDATE
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure
from tests.support.http2 import END_STREAM, OPENING, REQUEST, frame, frames_in, headers, message
from tests.support.waiting import eventually

MIB = 2**20
MANY = [(name, "/test/Many" if name == ":path" else value) for name, value in REQUEST]


def channel_to(server, *options):
    return grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.max_receive_message_length", -1), *options])


class Raw(contextlib.closing):
    """A client that sends what it is told to, and never gives more window."""

    def __init__(self, server, data=b""):
        super().__init__(socket.create_connection(("127.0.0.1", server.port), timeout=30))
        self.send, self._unread = self.thing.sendall, b""
        self.send(OPENING + data)

    def __enter__(self):
        return self

    def wait_for(self, wanted, stream=0, flags=0):
        """Returns the payload of the next such frame."""
        while True:
            for kind, found_flags, number, payload in frames_in(self._unread):
                self._unread = self._unread[9 + len(payload) :]
                if (kind, number, found_flags & flags) == (wanted, stream, flags):
                    return payload
            data = self.thing.recv(2**16)
            assert data, "the connection has closed"
            self._unread += data

    def trailers(self, stream):
        return dict(hpack.Decoder().decode(self.wait_for(HEADERS, stream, END_STREAM)))


def answer_with(payload):
    return lambda call: SimpleNamespace(receive=lambda _: call.send(payload))


def begin(stream, size_bytes, sent_bytes=0):
    return headers(stream) + frame(DATA, 0, stream, b"\0" + size_bytes.to_bytes(4) + bytes(sent_bytes))


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_messages_of_any_size_come_back_whole_and_in_order(listen, compression):
    server = listen(GrpcServer)
    sizes = [0, 1, 16_379, 65_531, WINDOW_BYTES - 5, WINDOW_BYTES - 4, WINDOW_BYTES, WINDOW_BYTES + 1, 20 * MIB, 7]
    payloads = [(os.urandom(997) * (size // 997 + 1))[:size] for size in sizes]
    with channel_to(server) as channel:
        calls = [channel.unary_unary("/test/Once").future(p, 60, compression=compression) for p in payloads]
        assert list(channel.stream_stream("/test/Many")(iter(payloads), 60, compression=compression)) == payloads
        assert [call.result() for call in calls] == payloads
    eventually(lambda: not (server.arrivals.used_bytes or server.budget.account.used_bytes or server.connections))


def test_the_asyncio_client_is_served(listen):
    async def call(port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            many = channel.stream_stream("/test/Many")(iter([b"a", b"b"]))
            return [await channel.unary_unary("/test/Once")(b"hi"), *[each async for each in many]]

    assert asyncio.run(call(listen(GrpcServer).port)) == [b"hi", b"a", b"b"]


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_message_that_is_too_large_fails_alone_and_names_the_flag(listen, compression):
    with channel_to(listen(GrpcServer, grpc_max_input_size=MIB)) as channel:
        once = channel.unary_unary("/test/Once")
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*--grpc-max-input-size"):
            once(bytes(MIB + 1), 30, compression=compression)
        assert len(once(bytes(MIB), 30, compression=compression)) == MIB


def test_a_status_carries_any_text_and_whether_the_request_was_applied(listen):
    text = "100% naïve\n\tand 😀 " + "é" * 5000
    server = listen(GrpcServer, handler=lambda call, _: call.abort(Failure(Code.ABORTED, text, Applied.YES)))
    with channel_to(server) as channel:
        error = channel.unary_unary("/test/Once").future(b"", 30)
        assert error.code() is grpc.StatusCode.ABORTED and dict(error.trailing_metadata())["shoal-applied"] == "yes"
        assert text.startswith(error.details()) and len(error.details()) > 900


def test_a_handler_sees_the_deadline_and_text_metadata_but_no_binary_metadata(listen):
    def describe(call, payload):
        call.finish(
            repr((call.metadata("x-user"), call.forwarded, round(call.deadline - time.monotonic(), -2))).encode()
        )

    with channel_to(listen(GrpcServer, handler=describe, grpc_header_forward_pattern="^(x|grpc|te)")) as channel:
        for user in "aaab":
            answer = channel.unary_unary("/test/Once")(b"", 1000, [("x-user", user), ("x-trace-bin", b"\0\xff")])
            assert answer == repr((user, {"x-user": user}, 1000.0)).encode()


@pytest.mark.parametrize("how", ["deadline", "reset", "hangup"])
def test_a_handler_hears_once_that_its_call_is_over(listen, how):
    events = []

    def hold(call, payload):
        call.on_cancel = lambda: events.append("cancelled")
        events.append("held")

    server = listen(GrpcServer, handler=hold)
    fields = REQUEST + [("grpc-timeout", "200m")] * (how == "deadline")
    with Raw(server, headers(1, fields) + frame(DATA, END_STREAM, 1, message(b""))) as client:
        eventually(lambda: events)
        if how == "deadline":
            assert client.trailers(1).items() >= {"grpc-status": "4", "shoal-applied": "unknown"}.items()
        elif how == "reset":
            client.send(frame(RST_STREAM, 0, 1, bytes(4)))
            eventually(lambda: len(events) == 2)
    eventually(lambda: not server.connections)
    assert events == ["held", "cancelled"]


def changed(**fields):
    return list((dict(REQUEST) | {name.replace("_", "-"): value for name, value in fields.items()}).items())


@pytest.mark.parametrize(
    ("fields", "body", "expected"),
    [
        (changed(**{":method": "GET"}), b"", {":status": "405"}),
        (changed(content_type="application/json"), b"", {":status": "415"}),
        (changed(**{":path": "/test/None"}), b"", {"grpc-status": "12"}),
        (changed(grpc_encoding="zstd"), b"", {"grpc-status": "12", "grpc-accept-encoding": "gzip,deflate"}),
        (changed(grpc_timeout="soon"), message(b""), {"grpc-status": "13"}),
        (changed(large="x" * 17_000), message(b""), {"grpc-status": "8"}),
        (REQUEST, b"", {"grpc-status": "3"}),
        (REQUEST, b"\0\0", {"grpc-status": "13"}),
        (REQUEST, message(b"whole")[:-1], {"grpc-status": "13"}),
        (REQUEST, message(gzip.compress(b"x"), compressed=True), {"grpc-status": "13"}),
        (changed(grpc_encoding="gzip"), message(b"not gzip", compressed=True), {"grpc-status": "3"}),
        (changed(grpc_encoding="gzip"), message(gzip.compress(b"x")[:-1], compressed=True), {"grpc-status": "3"}),
        (changed(content_type="application/grpc+proto", grpc_encoding="gzip"), message(b"x"), {"grpc-status": "0"}),
    ],
    ids=itertools.count(),
)
def test_a_wrong_request_gets_its_status_and_leaves_the_connection_open(listen, fields, body, expected):
    with Raw(listen(GrpcServer), headers(1, fields) + frame(DATA, END_STREAM, 1, body)) as client:
        assert client.trailers(1).items() >= expected.items()
        client.send(headers(3) + frame(DATA, END_STREAM, 3, message(b"hi")))
        assert client.wait_for(DATA, 3) == message(b"hi")


def test_a_stream_that_is_not_read_holds_one_window_and_stops_only_its_own_sender(listen):
    calls, taken, made = [], [], itertools.count()

    def paused(call):
        calls.append(call)
        call.set_reading(False)
        return SimpleNamespace(receive=lambda payload: taken.append(payload[0]), half_close=call.finish)

    server = listen(GrpcServer, streaming=paused)
    with channel_to(server) as channel:
        answers = channel.stream_stream("/test/Many")(bytes([next(made)]) * 100_000 for _ in range(200))
        eventually(lambda: server.arrivals.used_bytes == WINDOW_BYTES)
        assert channel.unary_unary("/test/Once")(bytes(3 * MIB), 30) == bytes(3 * MIB)
        assert not taken and server.arrivals.used_bytes == WINDOW_BYTES
        server.loop.call_soon_threadsafe(calls[0].set_reading, True)
        assert list(answers) == [] and taken == list(range(200))


def test_a_large_message_gets_a_window_for_a_long_link_at_once(listen):
    with Raw(listen(GrpcServer), begin(1, 100 * MIB)) as client:
        assert int.from_bytes(client.wait_for(WINDOW_UPDATE, 1)) >= 15 * MIB


def test_large_messages_take_turns_when_they_do_not_fit_together(listen):
    peaks = []

    def measure(call, payload):
        peaks.append(server.arrivals.used_bytes)
        call.finish(b"%d" % len(payload))

    server = listen(GrpcServer, handler=measure, max_queue_bytes=16 * MIB)
    with channel_to(server) as channel:
        calls = [channel.unary_unary("/test/Once").future(bytes(20 * MIB), 60) for _ in range(10)]
        assert [call.result() for call in calls] == [b"%d" % (20 * MIB)] * 10 and max(peaks) <= 16 * MIB


def test_senders_that_stall_lose_their_room_to_one_that_waits(listen):
    server = listen(GrpcServer, max_queue_bytes=40 * MIB)
    with Raw(server, begin(1, 100 * MIB) + begin(3, 100 * MIB)) as stalled, channel_to(server) as channel:
        stalled.wait_for(WINDOW_UPDATE, 3)
        assert len(channel.unary_unary("/test/Once")(bytes(5 * MIB), 30)) == 5 * MIB
        assert "--max-queue-bytes" in stalled.trailers(1)["grpc-message"]


@pytest.mark.parametrize("request_of", [headers, lambda n: begin(n, 500_000, 10)], ids=["no message", "half a message"])
def test_the_connection_that_holds_the_most_is_refused_past_the_limit(listen, request_of):
    server = listen(GrpcServer, max_queue_bytes=2 * MIB)
    with Raw(server, begin(1, 10, 5)) as light, Raw(server, b"".join(map(request_of, range(1, 3001, 2)))) as greedy:
        assert greedy.trailers(2999)["grpc-status"] == "14" and server.arrivals.used_bytes <= 2 * MIB
        light.send(frame(DATA, END_STREAM, 1, bytes(5)))
        assert light.trailers(1)["grpc-status"] == "0"
    eventually(lambda: not server.arrivals.used_bytes)


@pytest.mark.parametrize("fields", [REQUEST, MANY], ids=["unary", "stream"])
def test_a_message_that_stops_and_a_reply_that_is_not_read_end_their_calls(listen, fields):
    server = listen(GrpcServer, receive_timeout_secs=0.2)
    with Raw(server, headers(1, fields) + frame(DATA, 0, 1, message(b"whole")[:-1])) as client:
        assert "--receive-timeout-secs" in client.trailers(1)["grpc-message"]
        client.send(headers(3, fields) + frame(DATA, 0, 3, message(bytes(200_000))))
        assert "left unread" in client.trailers(3)["grpc-message"]
        eventually(lambda: not server.budget.account.used_bytes)


@pytest.mark.parametrize(("others_bytes", "patience_s"), [(0, 32 * 60), (40 * MIB, 60)], ids=["roomy", "scarce"])
def test_a_stream_gets_time_to_read_its_window_unless_memory_is_scarce(listen, others_bytes, patience_s):
    server = listen(GrpcServer, max_reply_bytes=64 * MIB, streaming=answer_with(bytes(5 * MIB)))
    server.budget.account.add(others_bytes)

    def holders_after(seconds):
        async def check():
            (share,) = server.budget.holders
            server.budget.drop_stalled(share.stalled_since + seconds, 60)
            return len(server.budget.holders)

        return asyncio.run_coroutine_threadsafe(check(), server.loop).result()

    window = frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 4 * MIB))
    with Raw(server, window + headers(1, MANY) + frame(DATA, 0, 1, message(b""))) as client:
        client.wait_for(DATA, 1)
        assert [holders_after(patience_s - 1), holders_after(patience_s + 1)] == [1, 0]
        assert "left unread" in client.trailers(1)["grpc-message"]


@pytest.mark.parametrize("data", [b"\0\0", headers(1, flags=0)], ids=["frame", "headers"])
def test_a_connection_that_stops_in_the_middle_is_closed(listen, data):
    server = listen(GrpcServer, receive_timeout_secs=0.2)
    with Raw(server, data) as client, socket.create_connection(("127.0.0.1", server.port)):
        assert b"--receive-timeout-secs" in client.wait_for(GOAWAY)
        eventually(lambda: not server.connections)


def test_a_client_that_reads_nothing_is_not_read_any_further(listen):
    server = listen(GrpcServer)
    block = headers(1, changed(**{":path": "/" + "x" * 150}))[9:]
    with Raw(server) as client, pytest.raises(TimeoutError):
        client.thing.settimeout(1)
        for start in range(1, 2_000_000, 200):
            client.send(b"".join(frame(HEADERS, 5, number, block) for number in range(start, start + 200, 2)))
            assert all(each.transport.get_write_buffer_size() < MIB for each in list(server.connections))


def test_a_frame_full_of_messages_does_not_hold_the_loop(listen):
    order = []
    server = listen(
        GrpcServer, streaming=lambda call: SimpleNamespace(receive=lambda _: note_turn(), half_close=call.finish)
    )

    def note_turn():
        order.append(1)
        if len(order) == 1:
            server.loop.call_soon(order.append, 0)

    with Raw(server, headers(1, MANY) + frame(DATA, END_STREAM, 1, message(b"") * 100_000)) as client:
        assert client.trailers(1)["grpc-status"] == "0"
    assert sum(order) == 100_000 and order.index(0) < 1000


def test_an_idle_connection_makes_way_and_a_busy_one_does_not(listen):
    server = listen(GrpcServer, max_connections=1)
    with Raw(server, frame(PING, payload=bytes(8))) as idle:
        idle.wait_for(PING)
        with Raw(server, headers(1, MANY)) as busy:
            busy.wait_for(HEADERS, 1)
            assert idle.wait_for(GOAWAY) == bytes(8)
            with Raw(server) as third:
                assert b"--max-connections" in third.wait_for(GOAWAY)


@pytest.mark.parametrize("how", ["age", "drain"])
def test_no_call_fails_when_its_connection_is_sent_away(listen, how):
    senders, stop = set(), threading.Event()

    def slow_echo(call, payload):
        senders.add(call._host)
        asyncio.get_running_loop().call_later(0.002, call.finish, payload)

    def keep_calling():
        while not stop.is_set():
            assert channel.unary_unary("/test/Once")(b"hi", 30) == b"hi"

    server = listen(GrpcServer, handler=slow_echo, grpc_max_connection_age_secs=0.05 * (how == "age"))
    with channel_to(server) as channel, ThreadPoolExecutor(8) as pool:
        outbox = queue.SimpleQueue()
        outbox.put(b"first")
        stream = channel.stream_stream("/test/Many")(iter(outbox.get, None), 60)
        assert next(stream) == b"first"
        callers, drains = [pool.submit(keep_calling) for _ in range(8)], []
        try:
            for count in range(1, 10):
                eventually(lambda count=count: len(senders) >= count)
                if how == "drain":
                    old, server = server, listen(GrpcServer, handler=slow_echo, port=server.port)
                    drains.append(asyncio.run_coroutine_threadsafe(old.drain(60), old.loop))
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 8
        outbox.put(b"last")
        outbox.put(None)
        assert list(stream) == [b"last"]
        assert [drain.result(30) for drain in drains] == [None] * len(drains)


def test_an_answered_call_is_freed_without_the_cycle_collector(listen):
    own = set()  # Earlier tests in this process may still hold theirs.

    def answer(call, payload):
        own.add(id(call))
        call.on_cancel = lambda: call
        call.finish(payload)

    with channel_to(listen(GrpcServer, handler=answer)) as channel:
        gc.collect()
        gc.disable()
        try:
            for size in [1, 100_000] * 10:
                assert len(channel.unary_unary("/test/Once")(bytes(size), 30)) == size
            assert sum(type(found) is ServedCall and id(found) in own for found in gc.get_objects()) <= 1
        finally:
            gc.enable()


def keep_streams(calls, receive=lambda payload: None):
    return lambda call: calls.append(call) or SimpleNamespace(receive=receive, half_close=call.finish)


def on_loop(server, action):
    async def run():
        action()

    asyncio.run_coroutine_threadsafe(run(), server.loop).result(30)


def initial_window(size_bytes):
    return frame(SETTINGS, payload=struct.pack(">HI", 4, size_bytes))


@pytest.mark.parametrize(
    ("tail", "flags"),
    [(b"\0\0", 0), (b"\0" + (2000).to_bytes(4), 0), (b"\0\0", END_STREAM), (message(b"no", compressed=True), 0)],
    ids=["stalled", "too large", "cut", "not gzip"],
)
def test_a_stream_that_fails_after_a_message_does_not_say_that_nothing_was_applied(listen, tail, flags):
    seen = []
    streaming = keep_streams([], seen.append)
    server = listen(GrpcServer, receive_timeout_secs=0.3, grpc_max_input_size=1000, streaming=streaming)
    opening = headers(1, [*MANY, ("grpc-encoding", "gzip")])
    with Raw(server, opening + frame(DATA, flags, 1, message(b"step") + tail)) as client:
        assert client.trailers(1)["shoal-applied"] == "unknown" and seen == [b"step"]


def test_a_handler_may_keep_a_traceback_while_its_stream_is_read_on(listen):
    calls, kept, whole = [], [], message(bytes(100))

    def receive(payload):
        try:
            raise ValueError
        except ValueError as error:
            kept.append(error)

    server = listen(GrpcServer, streaming=keep_streams(calls, receive))
    with Raw(server, headers(1, MANY) + frame(DATA, 0, 1, whole[:50])) as client:
        eventually(lambda: calls and calls[0].arrived_bytes)
        on_loop(server, lambda: calls[0].set_reading(False))
        client.send(frame(DATA, END_STREAM, 1, whole[50:]))
        eventually(lambda: calls[0].has_all)
        on_loop(server, lambda: calls[0].set_reading(True))
        assert client.trailers(1)["grpc-status"] == "0" and len(kept) == 1


def test_a_stream_that_the_server_paused_is_not_taken_for_stalled(listen):
    calls = []
    server = listen(GrpcServer, streaming=keep_streams(calls), max_queue_bytes=24 * MIB)
    with Raw(server, headers(1, MANY) + frame(DATA, 0, 1, b"\0" + (13 * MIB).to_bytes(4))) as client:
        client.wait_for(WINDOW_UPDATE, 1)
        on_loop(server, lambda: calls[0].set_reading(False))
        client.send(frame(DATA, 0, 1, bytes(MIB)) * 4)
        with channel_to(server) as channel:
            assert len(channel.unary_unary("/test/Once")(bytes(3 * MIB), 30)) == 3 * MIB
        assert calls[0].is_open


def test_the_headers_of_calls_whose_small_replies_are_unread_are_counted(listen):
    server = listen(GrpcServer, max_reply_bytes=MIB)
    with Raw(server, initial_window(0)) as client:
        for number in range(1, 200, 2):
            client.send(headers(number, changed(large="x" * 15_000)) + frame(DATA, END_STREAM, number, message(b"")))
        assert "--max-reply-bytes" in client.trailers(1)["grpc-message"]


def test_a_slow_reader_gets_all_of_a_reply_from_a_connection_that_was_sent_away(listen, monkeypatch):
    monkeypatch.setattr("shoal.transports.grpc_server._FAREWELL_S", 0.1)
    server = listen(GrpcServer, grpc_max_connection_age_secs=0.1, handler=lambda call, _: call.finish(bytes(MIB)))
    windows = initial_window(4 * MIB) + frame(WINDOW_UPDATE, payload=(4 * MIB).to_bytes(4))
    with Raw(server, windows + headers(1) + frame(DATA, END_STREAM, 1, message(b""))) as client:
        read_bytes = 0
        while read_bytes < MIB:
            read_bytes += len(client.wait_for(DATA, 1))
            client.send(frame(WINDOW_UPDATE, payload=(1).to_bytes(4)))
            time.sleep(0.05)  # The slowness is the input: it outlasts the time that a finished connection lingers.
        assert client.trailers(1)["grpc-status"] == "0"


def test_a_drain_ends_a_stream_that_is_between_requests_and_waits_for_one_that_owes_an_answer(listen):
    calls = []

    def open_stream(call):
        call.is_between_requests = not calls
        calls.append(call)
        return SimpleNamespace(receive=call.send)

    server = listen(GrpcServer, streaming=open_stream)
    with Raw(server, headers(1, MANY) + headers(3, MANY)) as client:
        client.wait_for(HEADERS, 3)
        drained = asyncio.run_coroutine_threadsafe(server.drain(60), server.loop)
        idle = client.trailers(1)
        assert (idle["grpc-status"], idle["shoal-applied"]) == ("14", "no") and calls[1].is_open
        server.loop.call_soon_threadsafe(calls[1].finish, b"")
        assert client.trailers(3)["grpc-status"] == "0"
    drained.result(30)
