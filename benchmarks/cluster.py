"""Runs 64 instances on 8 Ray nodes behind 4 routers, and takes a node away and adds one under load."""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.rounds import Plan
from shoal.cli.load_test import HttpConnection, inference_request
from shoal_cluster.core.tensors import Tensor
from tests.support.cluster import Cluster
from tests.support.models import write_model
from tests.support.serving import Served
from tests.support.stateful import STATE
from tests.support.waiting import eventually

_NODES, _ROUTERS, _INSTANCES = 8, 4, 64
_CLIENTS = 2 * _INSTANCES
_WORK_S = 0.25
_PHASE_S = 10
_SOURCE = f"""
    import time
    import shoal

    class Sleeper(shoal.Model):
        def infer(self, inputs):
            time.sleep({_WORK_S})
            y = inputs["x"] + inputs.get("sum", 0)
            return {{"y": y, "new_sum": y}} if "sum" in inputs else {{"y": y}}
"""
_STATELESS = f"""
    max_batch_size: 1
    input {{ name: "x" data_type: TYPE_FP32 dims: 1 }}
    output {{ name: "y" data_type: TYPE_FP32 dims: 1 }}
    instance_group {{ count: {_INSTANCES} }}
"""
_CONFIGS = {
    "stateless": _STATELESS,
    "sequences": f"{_STATELESS} sequence_batching {{ max_sequence_idle_microseconds: 60000000 "
    f"oldest {{ max_candidate_sequences: 3 }} {STATE % ''} }}",
}
_ONE = {"x": Tensor.from_array(np.ones((1, 1), np.float32))}


@dataclass
class _Load:
    """Clients that each wait for their last answer, and check it. Those of a sequence change routers at every step."""

    model: str
    routers: list[str]
    answered: list[tuple[float, float]] = field(default_factory=list)
    """The time and the latency of each answer."""
    is_over: bool = False

    async def run(self) -> None:
        await asyncio.gather(*map(self._client, range(_CLIENTS)))

    async def _client(self, number: int) -> None:
        connections = [await HttpConnection.open(f"http://{router}") for router in self.routers]
        for count in itertools.count():
            is_last, is_step = self.is_over, self.model == "sequences"
            step = {"sequence_id": number + 1, "sequence_start": count == 0, "sequence_end": is_last}
            request = inference_request(f"/v2/models/{self.model}/infer", _ONE, step if is_step else {})
            sent = time.monotonic()
            _, body = await connections[(number + count * is_step) % len(connections)].ask(request)
            if not body.endswith(np.float32(count * is_step + 1).tobytes()):
                raise RuntimeError(f"request {count} of client {number} got {body!r}")
            self.answered.append((time.monotonic(), time.monotonic() - sent))
            if is_last:
                break
        for connection in connections:
            connection.close()


def run(plan: Plan) -> None:
    print("| Load | Phase | Seconds | ÷ capacity of 64 instances | Slowest answer, s |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        cluster.start_head()
        for _ in range(_NODES - 1):
            cluster.add_worker()
        flags = f"--routers={_ROUTERS}", "--router-placement=apart", "--model-control-mode=explicit"
        with cluster.serve(Path(folder), *flags, quiet=True) as server:
            for model, config in _CONFIGS.items():
                write_model(folder, model, config, _SOURCE)
                server.load(model)
                _measure(cluster, server, model)
                server.unload(model)
                eventually(lambda: not server.status()["instances"])


def _measure(cluster: Cluster, server: Served, model: str) -> None:
    def phase(name: str, wait: Callable[[], object]) -> None:
        began = time.monotonic()
        wait()
        seconds, waits = time.monotonic() - began, [wait_s for at, wait_s in load.answered if at > began]
        share = len(waits) / seconds * _WORK_S / _INSTANCES
        print(f"| {model} | {name} | {seconds:.0f} | **{share:.2f}** | {max(waits):.1f} |", flush=True)

    def nodes() -> list[str]:
        return [instance["node"] for instance in server.instances(model)]

    def lose_a_node() -> None:
        routed = {router["node"] for router in server.status()["routers"]}
        (victim := next(node for node in cluster.nodes if node.id in set(nodes()) - routed)).kill()
        eventually(lambda: len(now := nodes()) == _INSTANCES and victim.id not in now, 300, longest_pause=1)

    def add_a_node() -> None:
        added = cluster.add_worker()
        eventually(lambda: nodes().count(added.id) == _INSTANCES // _NODES, 300, longest_pause=1)

    with _loaded(_Load(model, [router.http for router in server.routers()])) as load:
        time.sleep(_PHASE_S / 2)
        phase("steady", lambda: time.sleep(_PHASE_S))
        phase("a node is killed, until 64 run again", lose_a_node)
        phase("a node joins, until it has 8", add_a_node)
        time.sleep(_PHASE_S / 2)
        phase("steady again", lambda: time.sleep(_PHASE_S))


@contextlib.contextmanager
def _loaded(load: _Load) -> Iterator[_Load]:
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(uvloop.run, load.run())
        try:
            yield load
        finally:
            load.is_over = True
            running.result()
