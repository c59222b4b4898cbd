"""Measures how the CPU time per request grows with ten times the queue depth, sequences, models or tensor size."""

import shutil
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import servers
from benchmarks.load import Measurement, measure, measure_varied
from benchmarks.rounds import Plan, median
from benchmarks.sequences import measure_steps
from benchmarks.workloads import Workload, repository_of, tiny
from shoal.cli.load_test import inference_request
from shoal_cluster.core.tensors import Tensor

_MODELS = 2


def run(plan: Plan) -> None:
    def row(what: str, base: int, load: Callable[[int, float], Measurement], *, per_unit: bool = False) -> None:
        runs = plan.interleave({str(size): partial(load, size) for size in (base, 10 * base)})
        small, large = (median(own, "cpu_us") for own in runs.values())
        growth = large / small / (10 if per_unit else 1)
        print(f"| {what} | {base:,} and {10 * base:,} | {small:,.0f} and {large:,.0f} | **{growth:.2f}** |", flush=True)

    with repository_of("tiny", "image", "seq_implicit") as repository:
        for path, old, new in (("image", "[ 3, 224", "[ -1, 224"), ("seq_implicit", "sequences: 64", "sequences: 640")):
            config = repository / path / "config.pbtxt"
            config.write_text(config.read_text().replace(old, new))
        for number in range(10 * _MODELS):
            shutil.copytree(repository / "tiny", repository / f"tiny{number}")
        with servers.shoal(repository) as server:
            print("| Ten times the | Sizes | CPU µs per request | Growth |\n|---|--:|--:|--:|")
            row("Queue depth", 128, partial(measure, server, tiny(), "HTTP JSON"))
            row("Sequences", 64, partial(measure_steps, server, "seq_implicit"))
            row("Models, with one client taking them in turn", _MODELS, partial(_over_models, server, 0))
            row("Models, with 32 clients each", _MODELS, partial(_over_models, server, 32))
            row("Tensor size, in planes of 200 kB; growth per byte", 3, partial(_over_planes, server), per_unit=True)


def _over_models(server: servers.Server, clients_each: int, models: int, seconds: float) -> Measurement:
    workload = tiny()
    inputs = {name: Tensor.from_array(array) for name, array in workload.inputs.items()}

    def check(request: bytes, answer: tuple[int, bytes]) -> None:
        if not answer[1].endswith(expected):
            raise RuntimeError(f"a wrong reply: {answer}")

    expected = workload.expected.tobytes()
    asked = [inference_request(f"/v2/models/tiny{number}/infer", inputs, {}) for number in range(models)]
    return measure_varied(server, asked, check, clients_each * models or 1, seconds)


def _over_planes(server: servers.Server, planes: int, seconds: float) -> Measurement:
    workload = Workload("image", {"IMAGE": np.ones((1, planes, 224, 224), np.float32)}, "MEAN", np.ones((1, 1)))
    return measure(server, workload, "HTTP binary", 8, seconds)
