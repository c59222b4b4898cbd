"""Measures ResNet-50 and a MiniLM-sized encoder in FP16 on Shoal, against a bare loop and against Ray Serve.

Without a GPU it runs in FP32 on the CPU, which shows only that the benchmark works.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import servers
from benchmarks.load import Measurement, measure
from benchmarks.networks import Encoder, ResNet
from benchmarks.rounds import HEADER, Plan
from benchmarks.workloads import Workload
from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.device import Gpu

ON_GPU = torch.cuda.is_available()
_ROWS = 32 if ON_GPU else 2
_CONFIG = """max_batch_size: {rows} dynamic_batching {{}} instance_group {{ kind: KIND_{kind} gpus: {gpus} }}
optimization {{ cuda {{ graphs: {graphs} }} }}
input {{ name: "x" data_type: TYPE_{datatype} dims: {dims} }} output {{ name: "y" data_type: TYPE_FP32 dims: -1 }}"""


def run(plan: Plan) -> None:
    print(HEADER)
    rng = np.random.default_rng(0)
    _compare(plan, "resnet50", ResNet(50), rng.integers(0, 256, (1, 224, 224, 3), np.uint8))
    _compare(plan, "encoder", Encoder(), rng.integers(1, 30_000, (1, 128)))


@torch.no_grad()
def _compare(plan: Plan, name: str, network: torch.nn.Module, x: np.ndarray) -> None:
    batch = torch.from_numpy(x.repeat(_ROWS, 0)).to("cuda" if ON_GPU else "cpu")
    traced = torch.jit.trace(network.half().cuda() if ON_GPU else network, batch, check_trace=False)
    workload = Workload(name, {"x": x}, "y", traced(batch)[:1].cpu().numpy(), tolerance=0.1)
    replay = Gpu(ModelContext()).capture(lambda _: {"y": traced(batch)}, {}) if ON_GPU else lambda: {"y": traced(batch)}

    def bare(seconds: float) -> Measurement:
        ends, latencies, cpu_before = time.monotonic() + seconds, [], time.process_time()
        while (began := time.monotonic()) < ends:
            replay()["y"][0, 0].item()  # Reading a value waits for the GPU.
            latencies += [time.monotonic() - began] * _ROWS
        return Measurement.of(latencies, sum(latencies) / _ROWS, time.process_time() - cpu_before)

    with tempfile.TemporaryDirectory() as graphed, tempfile.TemporaryDirectory() as eager:
        for repository in (graphed, eager):
            Path(repository, name, "1").mkdir(parents=True)
            traced.save(f"{repository}/{name}/1/model.pt")
            where = {"kind": "GPU", "gpus": [0]} if ON_GPU else {"kind": "CPU", "gpus": []}
            tensor = {"datatype": x.dtype.name.upper(), "dims": list(x.shape[1:])}
            config = _CONFIG.format(rows=_ROWS, graphs=repository == graphed, **where, **tensor)
            Path(repository, name, "config.pbtxt").write_text(config)
        with (
            servers.shoal(Path(graphed), f"--routers={4 if ON_GPU else 1}") as shoal,
            servers.ray_serve(Path(eager), optimised=True) as peer,
        ):
            contenders = {s.name: partial(measure, s, workload, "HTTP binary", 8 * _ROWS) for s in (shoal, peer)}
            plan.compare(f"`{name}`, {'GPU' if ON_GPU else 'CPU'}", contenders | {"Bare loop": bare})
