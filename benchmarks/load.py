"""Closed-loop load from h2load, which costs little enough to share two cores with the server."""

import itertools
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import requests
import tritonclient.http
import uvloop
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype

from benchmarks.servers import Server
from benchmarks.workloads import Workload
from shoal.cli.load_test import Check, closed_loop, for_seconds

_INFER = "/inference.GRPCInferenceService/ModelInfer"
_GRPC_PREFIX_BYTES = 5


@dataclass(frozen=True)
class Measurement:
    """The throughput, latency percentiles and CPU time per request of one run."""

    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float

    @classmethod
    def of(cls, latencies_s: Sequence[float], elapsed_s: float, cpu_s: float) -> "Measurement":
        p50, p99 = np.percentile(latencies_s, [50, 99]) * 1e3
        return cls(len(latencies_s) / elapsed_s, p50, p99, cpu_s / len(latencies_s) * 1e6)


@dataclass(frozen=True)
class Probe:
    """A request for h2load to repeat, with the size of its reply, which has been checked once."""

    url: str
    body: bytes
    headers: dict[str, str]
    reply_bytes: int


def measure(server: Server, workload: Workload, protocol: str, clients: int, seconds: float) -> Measurement:
    if server.name == "mosec":
        probe = _plain_probe(server, workload)
    else:
        probe = _grpc_probe(server, workload) if protocol == "gRPC" else _http_probe(server, workload, protocol)
    shape = ["-c1", f"-m{clients}"] if protocol == "gRPC" else ["--h1", f"-c{clients}"]
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(probe.body)
        headers = [f"-H{name}:{value}" for name, value in probe.headers.items()]
        command = ["h2load", *shape, f"-D{seconds}", f"-d{body}", f"--log-file={log}", *headers, probe.url]
        cpu_before = server.cpu_seconds()
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        cpu_s = server.cpu_seconds() - cpu_before
        _, statuses, latencies_us = np.loadtxt(log, ndmin=2).T
    # Requests that h2load abandoned must finish before the next server is measured.
    time.sleep(2 * np.median(latencies_us) / 1e6)
    # h2load counts a gRPC error as a success, but an error has no body.
    received = int(re.findall(r"\((\d+)\) data", report)[0])
    if (statuses != 200).any() or received < 0.999 * len(statuses) * probe.reply_bytes:
        raise RuntimeError(f"{server.name} gave wrong replies under load:\n{report}")
    return Measurement.of(latencies_us / 1e6, seconds, cpu_s)


def measure_varied(server: Server, asked: Sequence[bytes], check: Check, clients: int, seconds: float) -> Measurement:
    """Measures a mix of different requests, which h2load cannot send, and checks every reply."""
    turns, cpu_before = itertools.cycle(asked), server.cpu_seconds()
    load = closed_loop(f"http://{server.http}", [for_seconds(turns, seconds) for _ in range(clients)], check)
    return Measurement.of(*uvloop.run(load), server.cpu_seconds() - cpu_before)


def _http_probe(server: Server, workload: Workload, protocol: str) -> Probe:
    client, binary = tritonclient.http.InferenceServerClient, protocol == "HTTP binary"
    inputs = [
        tritonclient.http.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in workload.inputs.items()
    ]
    body, json_bytes = client.generate_request_body(
        inputs, [tritonclient.http.InferRequestedOutput(workload.output, binary)]
    )
    headers = {"inference-header-content-length": str(json_bytes)} if binary else {"content-type": "application/json"}
    url = f"http://{server.http}/v2/models/{workload.model}/infer"
    reply = requests.post(url, body, headers=headers | {"accept-encoding": "identity"}, timeout=60)
    reply.raise_for_status()
    length = reply.headers.get("inference-header-content-length")
    _check(workload, client.parse_response_body(reply.content, header_length=length and int(length)))
    return Probe(url, body, headers, len(reply.content))


def _plain_probe(server: Server, workload: Workload) -> Probe:
    """Builds a probe for a server that does not speak KServe. Its body is a simpler JSON object of lists."""
    url, body = f"http://{server.http}/inference", json.dumps({n: a[0].tolist() for n, a in workload.inputs.items()})
    reply = requests.post(url, body, timeout=60)
    np.testing.assert_allclose([reply.json()], workload.expected, atol=workload.tolerance)
    return Probe(url, body.encode(), {}, len(reply.content))


def _grpc_probe(server: Server, workload: Workload) -> Probe:
    request = service_pb2.ModelInferRequest(model_name=workload.model)
    for name, array in workload.inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    message = request.SerializeToString()
    with grpc.insecure_channel(server.grpc) as channel:
        reply = channel.unary_unary(_INFER)(message)
    _check(workload, InferResult(service_pb2.ModelInferResponse.FromString(reply)))
    headers = {"content-type": "application/grpc", "te": "trailers"}
    body = len(message).to_bytes(_GRPC_PREFIX_BYTES, "big") + message
    return Probe(f"http://{server.grpc}{_INFER}", body, headers, _GRPC_PREFIX_BYTES + len(reply))


def _check(workload: Workload, result: InferResult) -> None:
    np.testing.assert_allclose(result.as_numpy(workload.output), workload.expected, atol=workload.tolerance)
