"""Measures a server whose models scale to zero: its start, its memory, waking, and a load that follows Zipf's law."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.rounds import Plan
from tests.support.clients import Router, Traffic
from tests.support.models import XY, option, scaler, write_model

_MODELS = 200
_SLEEPY = XY + option("shoal.min_instances", 0) + option("shoal.scale_down_delay_secs", 10)
_SETTLE_S = 3
_LOAD_S = 60
_CLIENTS = {1: 0.5, 4: 0.2}
"""The mean pause between one client's requests, by the number of clients."""


def run(plan: Plan) -> None:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as many:
        write_model(one, "m0", _SLEEPY, scaler(2))
        for number in range(_MODELS):
            write_model(many, f"m{number}", _SLEEPY, scaler(2))
        rounds = [(_start(Path(many)), _start(Path(one))) for _ in range(min(plan.rounds, 3))]
        ratios = [first[0] / second[0] for first, second in rounds]
        for name, runs in zip((f"{_MODELS} models", "1 model"), zip(*rounds, strict=True), strict=True):
            seconds, mib = map(statistics.median, zip(*runs, strict=True))
            print(f"- With {name}, the server is ready in {seconds:.1f} s and takes {mib:,.0f} MiB.")
        print(f"- The ratio of those times is {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}).")
        with servers.shoal(Path(many)) as server:
            _wake(Router(server.http, server.grpc))
            for clients, pause_s in _CLIENTS.items():
                _zipf(server, clients, pause_s)


def _start(repository: Path) -> tuple[float, float]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as cache, servers.shoal(repository, f"--cache-dir={cache}") as server:
        seconds = time.monotonic() - began
        time.sleep(_SETTLE_S)
        return seconds, server.pss_mib()


def _timed(router: Router, number: int) -> float:
    began = time.monotonic()
    assert router.y(f"m{number}") == 2
    return time.monotonic() - began


def _wake(router: Router) -> None:
    times = []
    for number in range(_MODELS - 7, _MODELS):
        time.sleep(_SETTLE_S)
        times.append(_timed(router, number))
    print(f"- A wake in a warm process takes {statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f}).")


def _zipf(server: servers.Server, clients: int, pause_s: float) -> None:
    def send(_: int) -> float:
        time.sleep(chance.expovariate(1 / pause_s))
        return _timed(router, chance.choices(range(_MODELS), weights)[0])

    router, chance, peak = Router(server.http, server.grpc), random.Random(0), 0.0
    weights = [1 / rank for rank in range(1, _MODELS + 1)]
    with Traffic(send, clients) as traffic:
        for _ in range(_LOAD_S // 5):
            time.sleep(5)
            peak = max(peak, server.pss_mib())
    p50, p90, p99 = np.percentile([seconds for _, seconds in traffic.answers], [50, 90, 99])
    print(
        f"- Picked by Zipf's law, {clients} at once, {len(traffic.errors)} of {len(traffic.answers)} requests fail. "
        f"p50 is {p50:.2f} s, p90 {p90:.2f} s and p99 {p99:.2f} s, and the server takes up to {peak:,.0f} MiB."
    )
