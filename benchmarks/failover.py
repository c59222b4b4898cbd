"""Measures how long stateless work waits after its instance is killed beside a healthy peer."""

import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shoal
from benchmarks import servers
from benchmarks.rounds import Plan
from tests.support.clients import Router
from tests.support.models import XY, write_model
from tests.support.waiting import eventually

_CLIENTS = 20
_CONFIG = XY + "instance_group { count: 2 } dynamic_batching {}"
_PLAIN = """
    import time, shoal

    class Plain(shoal.Model):
        def infer(self, inputs):
            time.sleep(0.01)
            return {"y": inputs["x"]}
"""
_STREAMING = """
    import asyncio, shoal

    class Streaming(shoal.Model):
        async def infer(self, inputs):
            for number in range(int(inputs["x"].item())):
                await asyncio.sleep(0.01)
                yield {"y": 0 * inputs["x"] + number}
"""
_RESPONSES = 5


def _longest_gap(api: shoal.Server, model: str, seconds: float) -> float:
    """Sends one request after another, and returns the longest wait for a response."""
    longest, last = 0.0, time.monotonic()
    until = last + seconds
    while last < until:
        values = []
        for response in api.infer_async(model, {"x": np.float32([[_RESPONSES]])}):
            now = time.monotonic()
            longest, last = max(longest, now - last), now
            values.append(response["y"].item())
        if values not in ([_RESPONSES], list(range(_RESPONSES))):
            raise RuntimeError(f"{model} gave {values}")
    return longest


def run(plan: Plan) -> None:
    print(f"| {_CLIENTS} clients of | The longest wait of any, in seconds |\n|---|--:|")
    with tempfile.TemporaryDirectory() as repository:
        for model, source in (("plain", _PLAIN), ("streaming", _STREAMING)):
            write_model(repository, model, _CONFIG, source)
        with servers.shoal(Path(repository)) as server, shoal.connect(server.grpc) as api:
            for model in ("plain", "streaming"):
                gaps = [_one_kill(Router(server.http, server.grpc), api, model) for _ in range(plan.rounds)]
                print(f"| A {model} model | **{statistics.median(gaps):.2f}** ({min(gaps):.2f}-{max(gaps):.2f}) |")


def _one_kill(router: Router, api: shoal.Server, model: str) -> float:
    victim = router.instances(model)[0]["pid"]
    with ThreadPoolExecutor(_CLIENTS) as pool:
        gaps = [pool.submit(_longest_gap, api, model, 1.5) for _ in range(_CLIENTS)]
        time.sleep(0.5)
        os.kill(victim, signal.SIGKILL)
    eventually(lambda: len({instance["pid"] for instance in router.instances(model)} - {victim}) == 2)
    return max(gap.result() for gap in gaps)
