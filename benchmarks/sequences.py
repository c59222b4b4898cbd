"""Sequences of 20 steps on one gRPC stream, against Triton."""

import contextlib
import itertools
import queue
import shutil
import time
from functools import partial

import grpc

from benchmarks import servers
from benchmarks.load import Measurement
from benchmarks.nodes import shoal_on, two_nodes
from benchmarks.rounds import HEADER, Plan
from benchmarks.workloads import repository_of
from shoal_protos import kserve_pb2 as pb
from tests.support.models import option

STEPS = 20
_ATTEMPTS = 8
_firsts = itertools.count(1, 10_000)


def measure_steps(server: servers.Server, model: str, sequences: int, seconds: float) -> Measurement:
    """Measures sequences that each keep one step in flight, and checks every sum."""
    first, outgoing = next(_firsts), queue.SimpleQueue()
    steps = {str(n): [_step(model, first + n, n, number) for number in range(STEPS)] for n in range(sequences)}
    done, sent, latencies = dict.fromkeys(steps, 0), {}, []

    def send(name: str) -> None:
        sent[name] = time.perf_counter()
        outgoing.put(steps[name][done[name] % STEPS])

    cpu_before, began = server.cpu_seconds(), time.perf_counter()
    with grpc.insecure_channel(server.grpc) as channel:
        replies = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(outgoing.get, None))
        try:
            for name in steps:
                send(name)
            while sent:
                reply = pb.StreamResponse.FromString(next(replies)).infer_response
                name, now = reply.id, time.perf_counter()
                if reply.raw_output_contents != [(done[name] % STEPS + 1).to_bytes(4, "little")]:
                    raise RuntimeError(f"{server.name} gave a wrong sum: {reply}")
                latencies.append(now - sent.pop(name))
                done[name] += 1
                if done[name] % STEPS or now < began + seconds:
                    send(name)
        finally:
            outgoing.put(None)
    return Measurement.of(latencies, now - began, server.cpu_seconds() - cpu_before)


def against_triton(plan: Plan) -> None:
    with repository_of("seq", "seq_implicit") as ours, repository_of("seq") as theirs:
        with open(shutil.copytree(ours / "seq", ours / "seq_unsafe") / "config.pbtxt", "a") as config:
            config.write(option("shoal.recovery", "none"))
        with servers.shoal(ours) as shoal, contextlib.ExitStack() as stack:
            started = [stack.enter_context(servers.triton(theirs))]

            def triton(seconds: float) -> Measurement:
                """Measures one round. Triton 2.51 sometimes crashes under this load, and is then restarted."""
                while len(started) < _ATTEMPTS:
                    with contextlib.suppress(grpc.RpcError):
                        return measure_steps(started[-1], "seq", 64, seconds)
                    started.append(stack.enter_context(servers.triton(theirs)))
                raise RuntimeError("Triton keeps crashing")

            print(HEADER)
            contenders = {
                "Shoal, `replay`": partial(measure_steps, shoal, "seq", 64),
                "Shoal, `exact` on implicit state": partial(measure_steps, shoal, "seq_implicit", 64),
                "Shoal, `none`": partial(measure_steps, shoal, "seq_unsafe", 64),
                "Triton": triton,
            }
            plan.compare("`seq`, gRPC stream, 64", contenders)
        print(f"\nTriton crashed {len(started) - 1} times.")


def on_a_second_node(plan: Plan) -> None:
    with (
        repository_of("seq") as repository,
        two_nodes() as cluster,
        shoal_on(cluster, repository, "far") as far,
        shoal_on(cluster, repository, "near") as near,
    ):
        print(HEADER)
        plan.compare("`seq`, gRPC stream, 64", {s.name: partial(measure_steps, s, "seq", 64) for s in (far, near)})


def _step(model: str, sequence_id: int, name: int, number: int) -> bytes:
    request = pb.InferRequest(
        model_name=model, id=str(name), inputs=[{"name": "x", "datatype": "INT32", "shape": [1, 1]}]
    )
    request.raw_input_contents.append((1).to_bytes(4, "little"))
    request.parameters["sequence_id"].int64_param = sequence_id
    request.parameters["sequence_start"].bool_param = number == 0
    request.parameters["sequence_end"].bool_param = number == STEPS - 1
    return request.SerializeToString()
