"""Measures servers with more models than stay awake: their start, their memory, their wakes and their budget."""

import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.rounds import Plan
from tests.support.clients import Router, Traffic
from tests.support.models import XY, onnx_scaler, scaler, write_model

_MIB = 2**20
_MODELS = 1000
_SMALL_BYTES = 64 * 1024
_SETTLE_S = 3
_LOAD_S = 30
_CLIENTS = 4
_BUDGET_MIB = 1000
_LARGE_MIB = 100
_BALLAST = f"""
    import numpy as np
    import shoal

    class Heavy(shoal.Model):
        def load(self, context):
            self.table = np.ones({_LARGE_MIB * _MIB}, np.uint8)

        def infer(self, inputs):
            return {{"y": 2 * inputs["x"]}}
"""


def zipf(plan: Plan) -> None:
    print("| Sleep after | Pause | Requests | Failed | p50 s | p90 s | p99 s | Awake at the end | Most memory, MiB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with _repository(onnx_scaler(2, _SMALL_BYTES), _MODELS) as models:
        for idle_s, pause_s in ((10, 0.2), (60, 0)):
            with _serve(models, f"--sleep-after-secs={idle_s}") as server:
                print(f"| {idle_s} s | {pause_s:g} s | {_under_load(server, pause_s)} |", flush=True)


def wakes(plan: Plan) -> None:
    for kind, source, count in (("ONNX", onnx_scaler(2, _SMALL_BYTES), _MODELS), ("Python", scaler(2), 8)):
        with _repository(source, count) as models:
            began = time.monotonic()
            with _serve(models, "--sleep-after-secs=60") as server:
                ready_s, router, times = time.monotonic() - began, Router(server.http, server.grpc), []
                for number in range(8):
                    time.sleep(_SETTLE_S / 2)
                    times.append(_timed(router, number))
                first, *later = times
                usual = f"{statistics.median(later):.3f} s ({min(later):.3f}-{max(later):.3f})"
                print(
                    f"- With {count:,} {kind} models the server is ready in {ready_s:.1f} s. "
                    f"The first wakes in {first:.2f} s, and the next in {usual}."
                )


def budget(plan: Plan) -> None:
    count = 3 * _BUDGET_MIB // _LARGE_MIB
    print("| Models | Failed | Slowest answer, s | Most that their processes took, MiB |\n|---|--:|--:|--:|")
    for kind, source in (("ONNX", onnx_scaler(2, _LARGE_MIB * _MIB)), ("Python", _BALLAST)):
        flags = "--sleep-after-secs=600", f"--model-memory-bytes={_BUDGET_MIB * _MIB}"
        with _repository(source, count) as models, _serve(models, *flags) as server, ThreadPoolExecutor(count) as pool:
            router = Router(server.http, server.grpc)
            with _peak_of(lambda server=server: _mib_of_instances(server), 0.02) as peak:  # type: ignore[misc]
                answers = [pool.submit(_timed, router, number) for number in range(count)]
                failed = sum(answer.exception() is not None for answer in answers)
            slowest_s = max(answer.result() for answer in answers if not answer.exception())
            print(f"| {count} {kind} models of {_LARGE_MIB} MiB | {failed} | {slowest_s:.1f} | {peak[0]:,.0f} |")


@contextlib.contextmanager
def _repository(source: str | bytes, count: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            write_model(folder, f"m{number}", XY, source)
        yield Path(folder)


@contextlib.contextmanager
def _serve(repository: Path, *flags: str) -> Iterator[servers.Server]:
    with tempfile.TemporaryDirectory() as cache, servers.shoal(repository, f"--cache-dir={cache}", *flags) as server:
        yield server


def _timed(router: Router, number: int) -> float:
    began = time.monotonic()
    assert router.y(f"m{number}") == 2
    return time.monotonic() - began


def _under_load(server: servers.Server, pause_s: float) -> str:
    def send(_: int) -> float:
        time.sleep(chance.expovariate(1 / pause_s) if pause_s else 0)
        return _timed(router, chance.choices(range(_MODELS), weights)[0])

    router, chance = Router(server.http, server.grpc), random.Random(0)
    weights = [1 / rank for rank in range(1, _MODELS + 1)]
    time.sleep(_SETTLE_S)
    with _peak_of(server.pss_mib, 5) as peak, Traffic(send, _CLIENTS) as traffic:
        time.sleep(_LOAD_S)
    awake = sum(not row["asleep"] for row in router.status()["models"])
    times = " | ".join(f"{each:.3f}" for each in np.percentile([s for _, s in traffic.answers], [50, 90, 99]))
    return f"{len(traffic.answers):,} | {len(traffic.errors)} | {times} | {awake} | {max(*peak, server.pss_mib()):,.0f}"


def _mib_of_instances(server: servers.Server) -> float:
    """Counts the warm process too, which the budget leaves out."""
    total = 0
    for process in server.processes():
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::Instance"):
                total += (memory := process.memory_info()).rss - memory.shared
    return total / _MIB


@contextlib.contextmanager
def _peak_of(measure: Callable[[], float], period_s: float) -> Iterator[list[float]]:
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(period_s):
            peak[0] = max(peak[0], measure())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()
        watching.result()
