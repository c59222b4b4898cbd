"""Links over real TCP connections on loopback, with and without TLS, to a listener that echoes."""

import asyncio
import concurrent.futures
import contextlib
import functools
import socket
import struct
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import uvloop

from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch
from shoal_cluster.core.request import Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.runtime.links import endpoint, handshake, link, sockets
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.endpoint import Listener, listen_on_port
from shoal_cluster.runtime.links.frames import encode_frame, frame_of
from shoal_cluster.runtime.links.sockets import SocketChannel
from shoal_cluster.scheduling.messages import Part, Ping
from tests.support.certificates import write_certificates

SECRET = b"s" * 32
DECODER = msgspec.msgpack.Decoder(Part | Ping)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def tls(monkeypatch, certificates):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    for variable, name in {"SERVER_CERT": "server", "SERVER_KEY": "server", "CA_CERT": "ca"}.items():
        monkeypatch.setenv(f"RAY_TLS_{variable}", str(certificates / f"{name}.pem"))
    monkeypatch.setattr(handshake, "tls_context", functools.cache(handshake.tls_context.__wrapped__))


@pytest.fixture(params=["tcp", "tls"])
def either(request):
    if request.param == "tls":
        request.getfixturevalue("tls")


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: uvloop.run(asyncio.wait_for(test(**fixtures), 60)))


class Actor:
    def __init__(self):
        self.received, self.closed, listening = [], asyncio.Event(), listen_on_port("127.0.0.1", range(1))
        self.address = listening.getsockname()
        self.listener = Listener(listening, SECRET, Receiver(DECODER, self.echo, lambda _: self.closed.set()))

    def echo(self, channel, message):
        self.received.append(message)
        channel.send(message)

    async def dial(self, secret=SECRET, host="127.0.0.1"):
        return await handshake.as_caller(socket.create_connection(self.address), secret, host, "the actor")

    async def open(self, progressed=lambda: None):
        answers = asyncio.Queue()
        receiver = Receiver(DECODER, lambda _, message: answers.put_nowait(message), answers.put_nowait, progressed)
        return SocketChannel(await self.dial(), receiver), answers

    async def serves(self):
        channel, answers = await self.open()
        channel.send(Ping())
        return await answers.get() == Ping()

    async def stranger(self, data):
        """Returns a task that ends when the actor has closed the connection."""
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write(data)

        async def dropped():
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                await reader.read()

        return asyncio.create_task(dropped())


def part_of(array):
    return Part(1, Response({"y": Tensor.view_of(array)}), 0, False)


@on_a_loop
async def test_frames_of_any_size_keep_their_order_and_their_data_as_it_was_when_sent(either):
    channel, answers = await Actor().open()
    sizes = [1, 20_000_000, 16_370, 40_000, 0, 3_000_000]
    for number, size in enumerate(sizes):
        channel.send(part_of(array := np.full(size, number, np.uint8)))
        array[:] = 99
    for number, size in enumerate(sizes):
        assert bytes((await answers.get()).result.outputs["y"].data) == bytes([number]) * size


@on_a_loop
async def test_a_caller_without_the_secret_is_refused_and_gets_no_proof(either):
    actor = Actor()
    with pytest.raises(ConnectionError, match="closed the connection during the handshake"):
        await actor.dial(secret=b"wrong")
    assert await actor.serves()


@on_a_loop
async def test_a_listener_without_the_secret_cannot_pass_by_reflecting_the_caller():
    async def mirror(reader, writer):
        while data := await reader.read(100):
            writer.write(data)

    async with await asyncio.start_server(mirror, "127.0.0.1") as server:
        with pytest.raises(ConnectionError, match="does not hold the secret"):
            await handshake.as_caller(socket.create_connection(server.sockets[0].getsockname()), SECRET, "", "")


@on_a_loop
async def test_another_format_version_is_refused_by_name():
    async with await asyncio.start_server(lambda _, w: w.write(b"SHOAL\x63\0" + bytes(32)), "127.0.0.1") as server:
        with pytest.raises(FormatMismatch, match="actor a has format version 99"):
            await handshake.as_caller(socket.create_connection(server.sockets[0].getsockname()), SECRET, "", "actor a")


@on_a_loop
async def test_tls_needs_rays_authority_and_the_nodes_address(tls, monkeypatch, certificates):
    actor = Actor()
    assert await actor.serves()
    with pytest.raises(OSError, match="IP address mismatch"):
        await actor.dial(host="127.0.0.2")
    handshake.tls_context(server=False).load_cert_chain(certificates / "stranger.pem")
    with pytest.raises(OSError, match=r"(?i)unknown.ca|reset|closed|pipe"):
        await actor.dial()


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n" * 9, b"SHOAL\1\0" + bytes(64) + b"".join(encode_frame(Ping()))])
@on_a_loop
async def test_a_stranger_is_dropped_before_any_frame_is_read(either, data):
    actor = Actor()
    await (await actor.stranger(data))
    assert actor.received == [] and await actor.serves()


@on_a_loop
async def test_stalled_strangers_are_dropped_and_cannot_lock_a_caller_out(either, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(handshake, "TIMEOUT_S", 1000)
    actor = Actor()
    strangers = [await actor.stranger(b"SH") for _ in range(10)]
    await asyncio.wait(strangers[:6])
    assert await actor.serves() and not strangers[-1].done()
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.01)
    await (await actor.stranger(b""))


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<QH", 2**60, 0),
        frame_of(b"\xc1\xc1"),
        frame_of(msgspec.msgpack.encode([99])),
        b"\1",
        frame_of(b"abc")[:-1],
    ],
    ids=["huge", "not msgpack", "unknown tag", "stalls in the header", "stalls in the body"],
)
@on_a_loop
async def test_a_caller_that_breaks_the_format_loses_only_its_own_link(either, monkeypatch, data):
    monkeypatch.setattr(sockets, "STALL_S", 0.03)
    actor = Actor()
    channel, answers = await actor.open()
    with await actor.dial() as connection:
        connection.sendall(data)
        await actor.closed.wait()
    channel.send(Ping())
    assert await answers.get() == Ping()


@on_a_loop
async def test_both_sides_hear_of_a_frame_that_is_still_on_its_way(either):
    actor, progressed = Actor(), asyncio.Event()
    channel, _ = await actor.open(progressed.set)
    channel._send([b"".join(encode_frame(part_of(np.zeros(10**5, np.uint8))))[:-1]])
    await progressed.wait()
    assert actor.received == []


def test_a_range_of_ports_is_used_up_and_then_says_so():
    with listen_on_port("127.0.0.1", range(1)) as first:
        port = first.getsockname()[1]
        with pytest.raises(OSError, match="widen --link-ports"):
            listen_on_port("127.0.0.1", range(port, port + 1))
    with listen_on_port("127.0.0.1", Settings(link_ports=f" {port} - {port} ").link_port_range()) as again:
        assert again.getsockname() == ("127.0.0.1", port)


@pytest.mark.parametrize("text", ["20000", "2-1", "0-5", "1-65536", "a-b", "1-2-3"])
def test_a_wrong_range_of_ports_is_refused(text):
    with pytest.raises(ConfigError, match="such as 20000-20999"):
        Settings.from_mapping({"link_ports": text})


@on_a_loop
async def test_a_port_that_answers_with_another_version_leads_to_ray_calls(monkeypatch):
    async def open_channel(socket_path):
        return FORMAT_VERSION, "id"

    exchange = SimpleNamespace(remote=lambda *_: SimpleNamespace(future=concurrent.futures.Future))
    actor = SimpleNamespace(open_channel=SimpleNamespace(remote=open_channel), exchange=exchange)
    monkeypatch.setattr(link, "find_actor", lambda *_: actor)
    monkeypatch.setattr(link.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "here"))
    async with await asyncio.start_server(lambda _, w: w.write(b"SHOAL\x63\0" + bytes(32)), "127.0.0.1") as server:
        pool = link.LinkPool(DECODER, Settings(), lambda *_: opened.set(), print, print)
        opened = asyncio.Event()
        pool.update({"a": Address("a", "there", "", 1, *server.sockets[0].getsockname(), SECRET)})
        await opened.wait()
        assert "format version 99" in pool.fallbacks()["a"]
        pool.update({})


@on_a_loop
async def test_a_reset_that_comes_together_with_a_message_closes_the_channel():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    events = asyncio.Queue()
    channel = SocketChannel(ours, Receiver(DECODER, lambda _, message: events.put_nowait(message), events.put_nowait))
    channel.send(Ping())
    theirs.sendmsg(encode_frame(Ping()))
    theirs.close()  # Its unread message makes this a reset.
    assert [await asyncio.wait_for(events.get(), 10) for _ in range(2)] == [Ping(), channel]
