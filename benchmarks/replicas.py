"""Fails a Redis journal over again and again, through real Sentinels, under sequences that would show a wrong step."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import shoal
from benchmarks.rounds import Plan
from tests.support.clients import Traffic
from tests.support.models import onnx_model, write_model
from tests.support.sentinels import Replicated
from tests.support.serving import Served
from tests.support.stateful import IO, ONNX_SUM, STATE, sequences
from tests.support.waiting import eventually

KINDS = ("planned", "killed", "partitioned", "frozen")
_CLIENTS = 4
_FAILOVERS = 20


def run(plan: Plan) -> None:
    with tempfile.TemporaryDirectory() as folder:
        steps, waits = campaign(Path(folder), _FAILOVERS)
    print("| The primary is | Failovers | Longest wait of a step, s: median (min-max) |\n|---|--:|--:|")
    for kind, seconds in waits.items():
        print(f"| {kind} | {len(seconds)} | {statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f}) |")
    print(f"\nAll {steps:,} steps were applied once, and none got an error.")


def campaign(folder: Path, failovers: int) -> tuple[int, dict[str, list[float]]]:
    """Returns the number of steps, and the longest wait in each failover. It raises if any step goes wrong."""

    def send(number: int) -> float:
        began, (count, sequence) = time.monotonic(), divmod(number, _CLIENTS)
        reply = client.infer("sum", {"x": np.float32([[1]])}, correlation_id=sequence + 1, start=count == 0)
        if reply["y"].item() != count + 1:
            raise RuntimeError(f"step {count + 1} has the sum {reply['y'].item()}")
        return time.monotonic() - began

    write_model(
        folder / "models", "sum", IO + sequences(STATE % "") + "instance_group { count: 2 }", onnx_model(ONNX_SUM)
    )
    waits: dict[str, list[float]] = {}
    with (
        Replicated(folder, sentinels=3) as redis,
        Served(folder / "models", f"--journal={redis.url}", quiet=True) as server,
        shoal.connect(server.grpc, retry_for_s=0) as client,
        Traffic(send, _CLIENTS, limit=2**22) as traffic,
    ):
        for kind in itertools.islice(itertools.cycle(KINDS), failovers):
            eventually(lambda: "by a failover" in server.status()["journal"]["survives"])
            before, old = len(traffic.answers), redis.fail_over(kind)
            traffic.flows(200)
            redis.bring_back(old, kind)
            traffic.flows(200)
            waits.setdefault(kind, []).append(max(seconds for _, seconds in traffic.answers[before:]))
    if traffic.errors:
        raise traffic.errors[0]
    return len(traffic.answers), waits
