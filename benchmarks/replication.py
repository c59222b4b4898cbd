"""Measures what replication costs in throughput, and whether memory stays flat under many sequences and steps."""

import argparse
import queue
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
import requests

from benchmarks import servers
from shoal_protos import kserve_pb2 as pb
from tests.support.models import option, write_model

CONFIG = """
max_batch_size: 64
input {{ name: "x" data_type: TYPE_INT32 dims: 1 }}
output {{ name: "y" data_type: TYPE_INT32 dims: 1 }}
sequence_batching {{
  oldest {{ max_candidate_sequences: 10000 }}
  max_sequence_idle_microseconds: 600000000
  state {{ input_name: "old" output_name: "new" data_type: TYPE_INT32 dims: {words} }}
}}
"""
MODEL = """
    import time
    import shoal

    class Sum(shoal.Model):
        def infer(self, inputs):
            time.sleep(0.003)
            state = inputs["old"]
            state[:, :1] += inputs["x"]
            return {"y": state[:, :1], "new": state}
"""
SIZES = {"4 KiB": 4096, "64 KiB": 65536, "1 MiB": 2**20}
ONE = np.int32(1).tobytes()


def run_steps(
    server: servers.Server, model: str, sequences: int, in_flight: int, keyed: bool = False
) -> Iterator[None]:
    """Takes the sequences in turn on one stream, and yields after each step, whose sum has been checked."""
    request = pb.InferRequest(model_name=model, inputs=[{"name": "x", "datatype": "INT32", "shape": [1, 1]}])
    request.raw_input_contents.append(ONE)
    outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def send(number: int) -> None:
        request.parameters["sequence_id"].int64_param = number % sequences + 1
        request.parameters["sequence_start"].bool_param = number < sequences
        request.parameters["request_id"].int64_param = (number + 1) * keyed
        outgoing.put(request.SerializeToString())

    with grpc.insecure_channel(server.grpc) as channel:
        replies = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(outgoing.get, None))
        for number in range(in_flight):
            send(number)
        try:
            for number, payload in enumerate(replies):
                reply = pb.StreamResponse.FromString(payload)
                if reply.infer_response.raw_output_contents != [(number // sequences + 1).to_bytes(4, "little")]:
                    raise RuntimeError(f"step {number} got {reply}")
                send(number + in_flight)
                yield
        finally:
            outgoing.put(None)
            for _ in replies:
                pass


def steps_per_second(server: servers.Server, model: str, seconds: float) -> float:
    steps = run_steps(server, model, 64, 64)
    for _ in range(128):
        next(steps)
    count, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds or count % 64:
        next(steps)
        count += 1
    steps.close()
    return count / elapsed


def show_cost(server: servers.Server, rounds: int, seconds: float) -> None:
    print("| State | Replicated, steps/s | Not replicated | Ratio |\n|---|--:|--:|--:|")
    for label, size in SIZES.items():
        runs = [
            [steps_per_second(server, f"{kind}{size}", seconds) for kind in ("true", "false")] for _ in range(rounds)
        ]
        safe, bare = map(statistics.median, zip(*runs, strict=True))
        print(f"| {label} | {safe:,.0f} | {bare:,.0f} | {safe / bare:.2f} |", flush=True)


def show_memory(server: servers.Server, total: int) -> None:
    print("\n| Steps | Open sequences | PSS of all processes, MiB |\n|--:|--:|--:|")
    for number, _ in zip(range(1, total + 1), run_steps(server, "true4096", 10_000, 256, keyed=True), strict=False):
        if number % (total // 10) == 0:
            rows = requests.get(f"http://{server.http}/shoal/status", timeout=30).json()["models"]
            sequences = next(row["sequences"] for row in rows if row["name"] == "true4096")
            print(f"| {number:,} | {sequences:,} | {server.pss_mib():,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument(
        "--steps", type=int, default=1_000_000, help="the number of steps in the memory run; 0 skips it"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as repository:
        for size in SIZES.values():
            for replicated in ("true", "false"):
                config = CONFIG.format(words=size // 4) + option("shoal.replicate_state", replicated)
                write_model(repository, f"{replicated}{size}", config, MODEL)
        # The window is short, so that the table of keys reaches its steady size early in the memory run.
        with servers.shoal(Path(repository), "--retry-window-secs=10") as server:
            if options.rounds:
                show_cost(server, options.rounds, options.seconds)
            if options.steps:
                show_memory(server, options.steps)


if __name__ == "__main__":
    main()
