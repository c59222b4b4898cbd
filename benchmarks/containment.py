"""Measures what greedy clients, heavy requests and poison inputs cost a router and its other clients."""

import contextlib
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import requests

from benchmarks import servers
from benchmarks.rounds import Plan
from shoal_cluster.core.settings import Settings
from tests.support import hostile
from tests.support.clients import Router, Traffic, infer

MIB = 2**20
QUEUE, REPLIES = Settings().max_queue_bytes, Settings().max_reply_bytes
SLACK = 256 * MIB
_HOLD_S = 10
_POISON_EVERY_S = 10


@contextlib.contextmanager
def serve(write: Callable[[str], None]) -> Iterator[Router]:
    with tempfile.TemporaryDirectory() as repository:
        write(repository)
        with servers.shoal(Path(repository)) as server:
            yield Router(server.http, server.grpc)


def memory(plan: Plan) -> None:
    """Each case has a fresh router, which is killed if it grows by more than the terms of the formula that apply."""

    def held(client: contextlib.AbstractContextManager, router: Router) -> str:
        with client, router.http_client() as other:
            time.sleep(_HOLD_S)
            infer(other, "echo", {"x": np.zeros((1, MIB // 4), np.float32)})
        return "served"

    def burst(count: int, connections: int, router: Router) -> str:
        codes = Counter(code.name for code in hostile.burst(router, count, 40 * MIB, connections, busy_s=0.2))
        return ", ".join(f"{number} {name}" for name, number in codes.most_common())

    print("| Clients | Bound, MiB | Growth, MiB | Outcome |\n|---|--:|--:|---|")
    for n in (1, 10):
        cases = {
            f"A stream of {6000 * n:,} requests with 1 MiB replies, never read": (
                REPLIES + 4 * MIB,
                lambda r, n=n: held(hostile.unread_stream(r, 6000 * n, MIB, busy_s=3), r),
            ),
            f"{8 * n} pipelines with 8 MiB replies, never read": (
                REPLIES + 32 * MIB,
                lambda r, n=n: held(hostile.unread_pipelines(r, 8 * n, 8 * MIB), r),
            ),
            f"{30 * n} calls of 40 MiB on one connection": (2 * QUEUE + 160 * MIB, partial(burst, 30 * n, 1)),
            f"{30 * n} calls of 40 MiB on as many connections": (2 * QUEUE + 160 * MIB, partial(burst, 30 * n, 30 * n)),
            f"{9 * n} stalled uploads of 60 MB": (
                QUEUE + 60_000_000,
                lambda r, n=n: held(hostile.stalled_uploads(r, 9 * n, 60_000_000), r),
            ),
        }
        for name, (bound, run) in cases.items():
            with serve(hostile.write_roomy_models) as router:
                pid = router.status()["routers"][0]["pid"]
                before = status_bytes(pid, "VmRSS")
                with _capped(pid, before + bound + SLACK):
                    outcome = run(router)
                grown = status_bytes(pid, "VmHWM") - before
                assert grown <= bound + SLACK and router.y("echo", 3) == 3, f"{name}: {grown // MIB} MiB"
                print(f"| {name} | {(bound + SLACK) // MIB:,} | {grown // MIB:,} | {outcome} |", flush=True)


@contextlib.contextmanager
def _capped(pid: int, cap_bytes: int) -> Iterator[None]:
    """Acts as a container's limit does. The kernel's own limits on one process count pages that it has given back."""

    def watch() -> None:
        while not done.wait(0.01):
            if status_bytes(pid, "VmHWM") > cap_bytes:
                psutil.Process(pid).kill()
                return

    done = threading.Event()
    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()


def status_bytes(pid: int, field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def _probe(address: str, stop, longest) -> None:
    """Runs in a process of its own, so that the heavy client's work is not counted."""
    with requests.Session() as session:
        body = hostile.json_body([1])
        while not stop.wait(0.005):
            began = time.monotonic()
            assert session.get(f"http://{address}/v2/health/live").ok
            middle = time.monotonic()
            assert session.post(f"http://{address}/v2/models/fragile/infer", body).ok
            longest.value = max(longest.value, middle - began, time.monotonic() - middle)


def stalls(plan: Plan) -> None:
    def write(repository: str) -> None:
        hostile.write_roomy_models(repository)
        hostile.write_fragile(repository, instances=1)

    context = multiprocessing.get_context("fork")
    with serve(write) as router:
        stop, longest = context.Event(), context.Value("d")
        (prober := context.Process(target=_probe, args=(router.http, stop, longest))).start()
        heavy, waits, cpu = hostile.heavy_requests(router), {}, {}
        for _ in range(plan.rounds + 1):
            for name, send in heavy.items():
                longest.value, before = 0, _converting_seconds(router)
                send()
                waits.setdefault(name, []).append(longest.value)
                cpu.setdefault(name, []).append(_converting_seconds(router) - before)
        assert prober.is_alive()
        stop.set()
        prober.join()
    print("| Heavy request | Longest wait of others, s: median (max) | Router and helpers, CPU s |\n|---|--:|--:|")
    for name in heavy:
        wait = f"{statistics.median(waits[name]):.2f} ({max(waits[name]):.2f})"
        print(f"| {name} | {wait} | {statistics.median(cpu[name]):.2f} |")
    ratios = [rest / kserve for rest, kserve in zip(cpu["TensorFlow's REST"][1:], cpu["JSON"][1:], strict=True)]
    print(f"\nTensorFlow's REST ÷ KServe's JSON: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def _converting_seconds(router: Router) -> float:
    process = psutil.Process(router.status()["routers"][0]["pid"])
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def poison(plan: Plan) -> None:
    """Sends a new poison payload every ten seconds to a model with two instances, beside four healthy clients."""
    print("| Poison | Sent | Healthy requests | Failed | Not ready | Longest wait, s |\n|---|--:|--:|--:|--:|--:|")
    for name, kind in (("SIGSEGV", hostile.SEGFAULT), ("A hang, with a limit of 3 s", hostile.HANG)):
        with serve(hostile.write_fragile) as router, Traffic(partial(_healthy, router)) as traffic:
            for number in range(plan.rounds):
                due = time.monotonic() + _POISON_EVERY_S
                assert not router.ask("fragile", kind, number=number).ok
                time.sleep(max(due - time.monotonic(), 0))
        waits, ready = zip(*(answer for _, answer in traffic.answers), strict=True)
        cells = (name, plan.rounds, f"{len(waits):,}", len(traffic.errors), ready.count(False), f"{max(waits):.1f}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _healthy(router: Router, number: int) -> tuple[float, bool]:
    began = time.monotonic()
    assert router.y("fragile", number) == 2 * number
    return time.monotonic() - began, router.is_ready()
