"""HTTP as clients other than tritonclient speak it."""

import gzip
import json
import socket

import numpy as np
import pytest

INFER = "/v2/models/scale/infer"
BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [21]}]}).encode()


def message(headers="", body=BODY):
    return f"POST {INFER} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def talk(server, data):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(data)
        return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.mark.parametrize(
    ("body", "headers", "status", "fragment"),
    [
        (b"{", {}, 400, "failed to parse"),
        (b"", {}, 400, "failed to parse"),
        (b"[]", {}, 400, "Expected `object`"),
        (b"\xff\xfe\xff", {}, 400, "failed to parse"),
        (b'{"inputs": [{"data": ' + b"[" * 100_000, {}, 400, "failed to parse"),
        (BODY, {"Inference-Header-Content-Length": "999"}, 400, "Inference-Header-Content-Length"),
        (BODY, {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(BODY)[:-9], {"Content-Encoding": "gzip"}, 400, "whole gzip"),
        (BODY, {"Content-Encoding": "br"}, 501, "use gzip or deflate"),
        (bytes(9_000_000), {}, 400, "--http-max-input-size"),
        (gzip.compress(bytes(9_000_000)), {"Content-Encoding": "gzip"}, 400, "--http-max-input-size"),
    ],
    ids=range(11),
)
def test_a_malformed_body_is_the_clients_error(server, body, headers, status, fragment):
    response = server.post(INFER, body, headers=headers)
    assert response.status_code == status and fragment in response.json()["error"]


def test_unknown_paths_and_methods(server):
    assert (server.get("/v2/nope").status_code, server.get(INFER).status_code) == (404, 405)


def test_a_body_of_raw_bytes_is_the_only_input(server):
    response = server.post(INFER, np.float32([1, 2]).tobytes(), headers={"Inference-Header-Content-Length": "0"})
    length = int(response.headers["Inference-Header-Content-Length"])
    assert json.loads(response.content[:length])["outputs"][0]["shape"] == [1, 2]
    assert np.frombuffer(response.content[length:], np.float32).tolist() == [2, 4]


def test_a_chunked_body(server):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:], b""))
    head = f"POST {INFER} HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    assert b"[42.0]" in talk(server, head + chunks)


def test_pipelined_requests_are_answered_in_order(server):
    bodies = [BODY.replace(b"21", b"%d" % number) for number in range(200)]
    replies = talk(server, b"".join(message(body=body) for body in bodies) + message("Connection: close\r\n", b"{"))
    *good, bad = replies.split(b"HTTP/1.1 ")[1:]
    assert [json.loads(reply.partition(b"\r\n\r\n")[2])["outputs"][0]["data"] for reply in good] == [
        [2 * number] for number in range(200)
    ]
    assert bad.startswith(b"400")


@pytest.mark.parametrize(
    "headers", ["Connection: Upgrade, close\r\nUpgrade: h2c\r\n", "Connection: close\r\nExpect: 100-continue\r\n"]
)
def test_offers_of_http2_and_expectations(server, headers):
    assert b"[42.0]" in talk(server, message(headers))


def test_what_is_not_http_is_told_so(server):
    assert talk(server, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")


def test_a_web_page_cannot_stop_the_server(server):
    assert server.post("/shoal/stop", headers={"Origin": "http://example.test"}).status_code == 403
