"""Open-loop load at twice a model's capacity. A tenth of it is urgent, and all of it has a deadline."""

import asyncio
import random
from time import perf_counter

import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.load import measure
from benchmarks.rounds import Plan
from benchmarks.workloads import Workload, repository_of
from shoal.cli.load_test import HttpConnection, inference_request
from shoal_cluster.core.tensors import Tensor

_ROWS = 8
_DEADLINE_S, _QUEUE_TIMEOUT_S = 0.25, 0.2
_X = np.ones((1, 1), np.float32)


async def offer(server: servers.Server, per_second: float, seconds: float) -> list[tuple[bool, int, float]]:
    """Sends requests with Poisson arrivals. Latency counts from when each was due, not from when it was sent."""
    inputs, timeout_us = {"x": Tensor.from_array(_X)}, int(_QUEUE_TIMEOUT_S * 1e6)
    asked = [inference_request("/v2/models/slow/infer", inputs, {"priority": p, "timeout": timeout_us}) for p in (2, 1)]
    idle: list[HttpConnection] = []
    outcomes, rng = [], random.Random(0)

    async def send(urgent: bool, due: float) -> None:
        line = idle.pop() if idle else await HttpConnection.open(f"http://{server.http}")
        status, body = await line.ask(asked[urgent])
        if status != 503 and not body.endswith(_X.tobytes()):
            raise RuntimeError(f"a wrong reply: {status} {body}")
        outcomes.append((urgent, status, perf_counter() - due))
        idle.append(line)

    async with asyncio.TaskGroup() as tasks:
        due = began = perf_counter()
        while (due := due + rng.expovariate(per_second)) < began + seconds:
            await asyncio.sleep(due - perf_counter())
            tasks.create_task(send(rng.random() < 0.1, due))
    for line in idle:
        line.close()
    return outcomes


def run(plan: Plan) -> None:
    # Closed-loop clients on two routers leave some batches part full, so the model's capacity is measured through one.
    _overload(plan, 2, _overload(plan, 1))


def _overload(plan: Plan, routers: int, capacity: float = 0) -> float:
    """Prints the rounds' results, and returns the capacity, which it measures if none is given."""
    workload = Workload("slow", {"x": _X}, "y", _X)
    with repository_of("slow") as repository, servers.shoal(repository, f"--routers={routers}") as server:
        capacity = capacity or measure(server, workload, "HTTP binary", 32, plan.seconds).per_second
        batch_s, seconds = _ROWS / capacity, 4 * plan.seconds
        print(
            f"\nRouters: {routers}. Capacity is {capacity:.0f} requests/s, so a batch takes {batch_s * 1e3:.1f} ms.\n"
        )
        print(
            "| Round | Urgent p99, batch times | Urgent refused | Goodput / capacity | PSS MiB |\n|--:|--:|--:|--:|--:|"
        )
        for number in range(1, plan.rounds + 1):
            outcomes = uvloop.run(offer(server, 2 * capacity, seconds))
            urgent = [(status, latency) for is_urgent, status, latency in outcomes if is_urgent]
            good = sum(status == 200 and latency <= _DEADLINE_S for _, status, latency in outcomes)
            print(
                f"| {number} | {np.percentile([latency for _, latency in urgent], 99) / batch_s:.2f} | "
                f"{sum(status != 200 for status, _ in urgent)} | {good / (seconds + _DEADLINE_S) / capacity:.2f} | "
                f"{server.pss_mib():,.0f} |",
                flush=True,
            )
    return capacity
