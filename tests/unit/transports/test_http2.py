"""The HTTP/2 state machine, against the `h2` library and against frames that no library would send."""

import random
import struct

import h2.config
import h2.connection
import pytest
from h2 import events
from h2.settings import SettingCodes

from shoal.transports import http2
from shoal.transports.http2 import (
    CONTINUATION,
    DATA,
    GOAWAY,
    HEADERS,
    PING,
    PRIORITY,
    PUSH_PROMISE,
    RST_STREAM,
    SETTINGS,
    WINDOW_UPDATE,
    ErrorCode,
)
from tests.support.http2 import (
    ACK,
    END_HEADERS,
    END_STREAM,
    FLOODS,
    OPENING,
    PADDED,
    REQUEST,
    Echoing,
    block_of,
    frame,
    frames_in,
    headers,
    update,
)


class Conversation:
    """Random requests from `h2`, which raises if the server breaks a rule. Bytes are cut and delayed both ways."""

    def __init__(self, seed):
        self.random, self.server = random.Random(seed), Echoing()
        self.client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding=None))
        self.client.initiate_connection()
        self.up, self.down, self.now = b"", b"", 1.0
        self.fields, self.unsent, self.bodies, self.echoed = {}, {}, {}, {}
        self.ended, self.cancelled, self.pings, self.is_settling = set(), set(), [], True

    def open(self):
        number, draw = self.client.get_next_available_stream_id(), self.random
        extra = [(f"x-{draw.randrange(4)}", str(draw.randrange(3)) * draw.choice([1, 1, 1, 3000])) for _ in range(2)]
        if draw.random() < 0.1:  # Huffman's code makes this longer than a frame, so that it needs a CONTINUATION.
            extra = [("x-long", "^" * 12_000)]
        size = draw.choice([0, 1, 100, 20_000, 70_000, 70_000, 1_500_000 if draw.random() < 0.1 else 5])
        self.fields[number], self.echoed[number] = REQUEST + extra, b""
        self.unsent[number] = self.bodies[number] = draw.randbytes(size)
        self.client.send_headers(number, REQUEST + extra, priority_weight=draw.choice([None, 7]))

    def send(self):
        if not self.unsent:
            return
        number, padding = self.random.choice(list(self.unsent)), self.random.choice([None, None, 0, 200])
        room = min(self.client.local_flow_control_window(number), self.client.max_outbound_frame_size) - 201
        if room > 0:
            size = min(self.random.choice([1, 5000, room, room]), room)
            piece, self.unsent[number] = self.unsent[number][:size], self.unsent[number][size:]
            is_last, has_trailers = not self.unsent[number], self.random.random() < 0.2
            self.client.send_data(number, piece, is_last and not has_trailers, padding)
            if is_last:
                del self.unsent[number]
                if has_trailers:
                    self.client.send_headers(number, [("x-0", "last")], end_stream=True)

    def cancel(self):
        if self.unsent:
            del self.unsent[number := self.random.choice(list(self.unsent))]
            self.cancelled.add(number)
            self.client.reset_stream(number, 8)

    def ping(self):
        self.pings.append(self.random.randbytes(8))
        self.client.ping(self.pings[-1])

    def change_settings(self):
        if not self.is_settling:
            self.is_settling = True
            name, values = self.random.choice(
                [
                    (SettingCodes.INITIAL_WINDOW_SIZE, [3000, 65_535, 2**20]),
                    (SettingCodes.MAX_FRAME_SIZE, [2**14, 2**17]),
                    (SettingCodes.HEADER_TABLE_SIZE, [0, 4096]),
                ]
            )
            self.client.update_settings({name: self.random.choice(values)})

    def carry(self):
        self.now += 0.01
        self.server.is_writable = self.random.random() < 0.8
        self.up += self.client.data_to_send()
        size = self.random.choice([1, 8, 9, 10, 100, 20_000, 2**21, 2**21])
        self.down += self.server.feed(self.up[:size], self.now)
        self.up = self.up[size:]
        # h2 applies new settings only between its calls, so it gets one frame at a time.
        for kind, flags, number, payload in list(frames_in(self.down))[: self.random.choice([1, 5, 1000])]:
            self.down = self.down[9 + len(payload) :]
            for event in self.client.receive_data(frame(kind, flags, number, payload)):
                self.take(event)

    def take(self, event):
        assert not isinstance(event, events.ConnectionTerminated | events.StreamReset)
        if isinstance(event, events.DataReceived):
            self.echoed[event.stream_id] += event.data
            if size := event.flow_controlled_length:
                self.client.increment_flow_control_window(size)
                if event.stream_id not in self.cancelled:
                    self.client.increment_flow_control_window(size, event.stream_id)
        elif isinstance(event, events.StreamEnded):
            self.ended.add(event.stream_id)
        elif isinstance(event, events.PingAckReceived):
            assert self.pings.pop(0) == event.ping_data
        elif isinstance(event, events.SettingsAcknowledged):
            self.is_settling = False


@pytest.mark.parametrize("seed", range(100))
def test_every_request_is_echoed_whole_wherever_the_bytes_are_cut(seed):
    talk = Conversation(seed)
    actions = [talk.open, talk.ping, talk.change_settings] * 2 + [talk.cancel] + [talk.send, talk.carry] * 8
    for _ in range(120):
        talk.random.choice(actions)()
    for _ in range(20_000):
        if not (talk.fields.keys() - talk.ended - talk.cancelled or talk.pings or talk.server.streams):
            break
        talk.send()
        talk.carry()
    assert talk.ended == talk.fields.keys() - talk.cancelled and not talk.server.streams
    assert all(talk.echoed[number] == talk.bodies[number] for number in talk.ended)
    for stream in talk.server.opened:
        assert [(name.decode(), value.decode()) for name, value in stream.fields] == talk.fields[stream.id]
        assert stream.closings == 1


def test_a_block_that_is_repeated_means_other_headers_once_the_table_has_changed():
    server, start, newest = Echoing(), block_of(REQUEST), b"\xbe"
    blocks = [start + b"\x40\x01x\x011", start + newest, start + newest, start + b"\x40\x01x\x012", start + newest]
    server.feed(OPENING + b"".join(frame(HEADERS, END_HEADERS, 2 * n + 1, block) for n, block in enumerate(blocks)))
    assert [stream.fields[-1][1] for stream in server.opened] == [b"1", b"1", b"1", b"2", b"2"]
    assert server.opened[1].fields is server.opened[2].fields


def setting(name, value):
    return frame(SETTINGS, payload=struct.pack(">HI", name, value))


def errors_in(output):
    """Returns the code of each reset and GOAWAY by its stream, or 0 for the connection."""
    ends = [found for found in frames_in(output) if found[0] in (RST_STREAM, GOAWAY)]
    return {number: ErrorCode(int.from_bytes(payload[4:8] or payload)).name for _, _, number, payload in ends}


VIOLATIONS = {
    "PROTOCOL_ERROR": [
        frame(DATA, 0, 0, b"x"),
        frame(DATA, 0, 3, b"x"),
        frame(DATA, PADDED, 1, b"\2x"),
        frame(DATA, PADDED, 1),
        headers(0),
        headers(2),
        headers(5) + headers(3),
        frame(HEADERS, END_HEADERS | PADDED, 3, b"\x09x"),
        headers(3, flags=0) + frame(PING, payload=bytes(8)),
        headers(3, flags=0) + frame(CONTINUATION, END_HEADERS, 5),
        headers(3, flags=0) + frame(0x77),
        frame(CONTINUATION, END_HEADERS, 1),
        frame(RST_STREAM, 0, 0, bytes(4)),
        frame(RST_STREAM, 0, 3, bytes(4)),
        frame(PRIORITY, 0, 0, bytes(5)),
        frame(SETTINGS, 0, 1),
        setting(2, 2),
        setting(5, 2**14 - 1),
        setting(5, 2**24),
        frame(PUSH_PROMISE, END_HEADERS, 1, bytes(4)),
        frame(PING, 0, 1, bytes(8)),
        frame(GOAWAY, 0, 1, bytes(8)),
        update(0, 0),
        update(3, 1),
    ],
    "FRAME_SIZE_ERROR": [
        frame(DATA, 0, 1, bytes(http2.WINDOW_BYTES + 1)),
        frame(HEADERS, END_HEADERS, 3, bytes(http2.MAX_BLOCK_BYTES + 1)),
        frame(RST_STREAM, 0, 1, bytes(3)),
        frame(SETTINGS, payload=bytes(5)),
        frame(SETTINGS, ACK, payload=bytes(6)),
        frame(PING, payload=bytes(7)),
        frame(GOAWAY, payload=bytes(7)),
        frame(WINDOW_UPDATE, payload=bytes(5)),
    ],
    "FLOW_CONTROL_ERROR": [setting(4, 2**31), update(0, 2**31 - 1), update(1, 2**30) + setting(4, 2**31 - 1)],
    "COMPRESSION_ERROR": [frame(HEADERS, END_HEADERS, 3, block) for block in (b"\x80", b"\xff\x7f", b"\x3f\xe2\x1f")],
    "ENHANCE_YOUR_CALM": [
        headers(3, flags=0) + frame(CONTINUATION, 0, 3, bytes(2**14)) * 2,
        frame(HEADERS, END_HEADERS, 3, b"\x40\x01x\x7f\x81\x07" + b"y" * 1024 + b"\xbe" * 1000),
    ],
}


@pytest.mark.parametrize(
    ("code", "data"), [(code, data) for code in VIOLATIONS for data in VIOLATIONS[code]], ids=lambda v: str(v)[:20]
)
def test_a_violation_ends_the_connection_and_its_streams(code, data):
    server = Echoing()
    assert errors_in(server.feed(OPENING + headers(1) + data)) == {0: code}
    assert server.is_finished and all(stream.closings == 1 for stream in server.opened)
    assert not server.feed(headers(101))


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\n", http2.PREFACE + frame(PING, payload=bytes(8))])
def test_a_connection_begins_with_the_preface_and_settings(start):
    assert errors_in(Echoing().feed(start)) == {0: "PROTOCOL_ERROR"}


MALFORMED = [
    REQUEST[1:],
    REQUEST[:1] + REQUEST,
    REQUEST[::-1],
    [(":status", "200"), *REQUEST],
    [*REQUEST[:2], (":path", "")],
    *([*REQUEST, field] for field in [("Upper", "x"), ("a b", "x"), ("", "x"), ("x", "a\nb"), ("x", "\0")]),
    *([*REQUEST, field] for field in [("connection", "close"), ("te", "gzip"), (":path", "/again")]),
    [*REQUEST, ("content-length", "-1")],
    [*REQUEST, ("content-length", "1"), ("content-length", "2")],
]
OF_TWO_BYTES = [*REQUEST, ("content-length", "2")]


@pytest.mark.parametrize(
    ("code", "data"),
    [
        *(("PROTOCOL_ERROR", headers(1, fields)) for fields in MALFORMED),
        ("PROTOCOL_ERROR", headers(1, OF_TWO_BYTES, END_HEADERS | END_STREAM)),
        ("PROTOCOL_ERROR", headers(1, OF_TWO_BYTES) + frame(DATA, END_STREAM, 1, b"x")),
        ("PROTOCOL_ERROR", headers(1, OF_TWO_BYTES) + frame(DATA, 0, 1, b"xyz")),
        ("PROTOCOL_ERROR", headers(1, OF_TWO_BYTES) + headers(1, [("x", "y")], END_HEADERS | END_STREAM)),
        ("PROTOCOL_ERROR", headers(1) + update(1, 0)),
        ("PROTOCOL_ERROR", headers(1) + headers(1, [("x", "y")])),
        ("FLOW_CONTROL_ERROR", headers(1) + update(1, 2**31 - 1)),
        ("FLOW_CONTROL_ERROR", headers(1) + frame(DATA, 0, 1, b"x") + frame(DATA, 0, 1, bytes(http2.WINDOW_BYTES))),
        ("STREAM_CLOSED", headers(1) + frame(DATA, END_STREAM, 1, bytes(70_000)) + frame(DATA, 0, 1, b"x")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_stream_harms_no_other(code, data):
    server = Echoing()
    late = frame(DATA, 0, 1, b"late") + update(1, 1) + frame(RST_STREAM, 0, 1, bytes(4)) + frame(0x77, 0, 9, b"?")
    output = server.feed(OPENING + data + late + headers(3, OF_TWO_BYTES) + frame(DATA, END_STREAM, 3, b"hi"))
    assert errors_in(output) == {1: code} and (DATA, 0, 3, b"hi") in frames_in(output)


def test_streams_beyond_the_limit_are_refused_until_one_closes():
    server = Echoing(max_streams=2)
    output = server.feed(OPENING + headers(1) + headers(3) + headers(5) + frame(DATA, END_STREAM, 1) + headers(7))
    assert errors_in(output) == {5: "REFUSED_STREAM"} and list(server.streams) == [3, 7]


BLOCK = block_of(REQUEST)


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_is_handled_a_turn_at_a_time_and_soon_ends_its_connection(kind):
    server, flood = Echoing(), b"".join(FLOODS[kind](n, BLOCK) for n in range(3, 2 * http2.MAX_CREDIT + 100, 2))
    server.receive(OPENING + headers(1) + flood, 1.0)
    assert not server.has_failed and len(server.output) <= http2.WORK_PER_TURN + 4
    assert errors_in(server.feed(b""))[0] == "ENHANCE_YOUR_CALM"


def test_a_client_may_ping_for_ever_and_cancel_all_its_calls_at_once():
    server, numbers = Echoing(max_streams=2**15), range(1, 40_000, 2)
    server.feed(OPENING + b"".join(frame(HEADERS, END_HEADERS, n, BLOCK) for n in numbers))
    server.feed(b"".join(frame(RST_STREAM, 0, n, bytes(4)) for n in numbers), now=1.1)
    for second in range(2, 200):
        server.feed(frame(PING, payload=bytes(8)) * 100, second)
    assert not (server.has_failed or server.streams)


def test_a_stream_that_crosses_a_goaway_is_served_and_a_later_one_is_refused():
    server = Echoing()
    server.feed(OPENING)
    server.go_away()
    (first, ping) = frames_in(server.feed(b""))
    assert first == (GOAWAY, 0, 0, struct.pack(">II", 2**31 - 1, 0))
    output = server.feed(headers(1) + frame(PING, ACK, 0, ping[3]) + headers(3))
    assert (GOAWAY, 0, 0, struct.pack(">II", 1, 0)) in frames_in(output) and errors_in(output)[3] == "REFUSED_STREAM"
    assert not server.is_finished
    assert (DATA, 0, 1, b"hi") in frames_in(server.feed(frame(DATA, END_STREAM, 1, b"hi"))) and server.is_finished


def test_a_large_response_takes_turns_with_a_small_one():
    server = Echoing()
    server.is_writable = False
    requests = frame(DATA, END_STREAM, 1, bytes(60_000)) + frame(DATA, END_STREAM, 3, b"hi")
    server.feed(OPENING + headers(1) + headers(3) + requests)
    server.is_writable = True
    assert [number for kind, _, number, _ in frames_in(server.feed(b"")) if kind == DATA] == [1, 3, 1, 1, 1]
