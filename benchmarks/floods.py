"""Measures what clients that abuse HTTP/2 cost a router and a light client beside them."""

import contextlib
import multiprocessing
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.containment import MIB, QUEUE, SLACK, serve, status_bytes
from benchmarks.rounds import Plan
from shoal.transports.http2 import DATA, HEADERS
from shoal_protos import kserve_pb2 as pb
from tests.support import hostile
from tests.support.http2 import END_HEADERS, FLOODS, OPENING, REQUEST, block_of, frame, message

_CONNECTIONS = 4
_SERVICE = "/inference.GRPCInferenceService/"
_NUMBERS = range(3, 60_000, 2)


def _block(method: str, *more: tuple[str, str]) -> bytes:
    return block_of([(name, _SERVICE + method if name == ":path" else value) for name, value in REQUEST] + list(more))


def _floods() -> dict[str, bytes]:
    """Returns what each connection sends behind its first stream. None of them reads anything."""
    unary, large = _block("ModelInfer"), _block("ModelInfer", ("x", "y" * 15_000))
    unfinished = b"\0" + (200 * MIB).to_bytes(4) + bytes(MIB - 5)
    return {kind: b"".join(flood(n, unary) for n in _NUMBERS) for kind, flood in FLOODS.items()} | {
        "calls without a message": b"".join(frame(HEADERS, END_HEADERS, n, unary) for n in _NUMBERS),
        "calls with 15 kB of headers": b"".join(frame(HEADERS, END_HEADERS, n, large) for n in _NUMBERS[:1000]),
        "messages that stall after 1 MiB": b"".join(
            frame(HEADERS, END_HEADERS, n, unary) + frame(DATA, 0, n, unfinished) for n in _NUMBERS[:200]
        ),
        "empty messages on a stream": frame(DATA, 0, 1, message(b"") * 200_000),
    }


def _probe(address: str, stop, longest) -> None:
    request = pb.InferRequest(model_name="fragile", inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 1]}])
    request.raw_input_contents.append(bytes(4))
    with grpc.insecure_channel(address) as channel:
        while not stop.wait(0.005):
            began = time.monotonic()
            channel.unary_unary(_SERVICE + "ModelInfer")(request.SerializeToString(), 30)
            longest.value = max(longest.value, time.monotonic() - began)


def _flood(address: str, data: bytes, seconds: float) -> None:
    """Connects again whenever it is cut off."""
    host, _, port = address.rpartition(":")
    until = time.monotonic() + seconds
    while (left_s := until - time.monotonic()) > 0:
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), left_s) as connection:
            connection.sendall(data)
            time.sleep(min(1, max(until - time.monotonic(), 0)))


def run(plan: Plan) -> None:
    context, opening = (
        multiprocessing.get_context("fork"),
        OPENING + frame(HEADERS, END_HEADERS, 1, _block("ModelStreamInfer")),
    )
    with serve(lambda repository: hostile.write_fragile(repository, instances=1)) as router:
        stop, longest = context.Event(), context.Value("d")
        (prober := context.Process(target=_probe, args=(router.grpc, stop, longest))).start()
        pid = router.status()["routers"][0]["pid"]
        before = status_bytes(pid, "VmRSS")
        print("| A flood of | The light client's longest wait, s |\n|---|--:|")
        try:
            for kind, data in _floods().items():
                longest.value = 0
                with ThreadPoolExecutor(_CONNECTIONS) as pool:
                    for _ in range(_CONNECTIONS):
                        pool.submit(_flood, router.grpc, opening + data, plan.seconds)
                time.sleep(0.5)  # The calls of the closed connections must be cleared away too.
                print(f"| {kind} | {longest.value:.3f} |", flush=True)
                assert prober.is_alive(), f"{kind} have failed the light client"
        finally:
            stop.set()
            prober.join()
        grown = status_bytes(pid, "VmHWM") - before
        print(f"\nThe router grew by up to {grown // MIB:,} MiB, and the formula allows {(QUEUE + SLACK) // MIB:,}.")
        assert grown <= QUEUE + SLACK
