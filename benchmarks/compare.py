"""Shoal against its peers on stateless models."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.load import Measurement, measure, measure_varied
from benchmarks.rounds import HEADER, Plan, median, spread_of_ratios
from benchmarks.workloads import WORKLOADS, embed, repository_of
from examples.embed import load_tokenizer, token_ids
from shoal.cli.load_test import inference_request
from shoal_cluster.core.tensors import Tensor

CASES = {
    "tiny": [("HTTP JSON", 64), ("gRPC", 64), ("HTTP JSON", 1), ("gRPC", 1)],
    "image": [("HTTP binary", 8), ("gRPC", 8)],
    "minilm": [("HTTP binary", 32), ("gRPC", 32)],
}


def headline(plan: Plan) -> None:
    """Prints one row for each workload, in which pairs are Shoal's figure and Triton's."""
    print("| Model, protocol, clients | Shoal ÷ Triton | Requests a second | p50 ms | p99 ms | CPU µs |")
    print("|---|--:|--:|--:|--:|--:|")
    for model in CASES:
        with repository_of(model) as folder, servers.shoal(folder) as shoal, servers.triton(folder) as triton:
            for case, load in loads_of(model).items():
                ours, theirs = plan.interleave({s.name: partial(load, s) for s in (shoal, triton)}).values()
                forms = {"per_second": ",.0f", "p50_ms": ".2f", "p99_ms": ".2f", "cpu_us": ",.0f"}
                pairs = (f"{median(ours, name):{form}}; {median(theirs, name):{form}}" for name, form in forms.items())
                print(f"| {case} | {spread_of_ratios(ours, theirs)} | {' | '.join(pairs)} |", flush=True)


def loads_of(model: str) -> dict[str, Callable[[servers.Server, float], Measurement]]:
    def load(protocol: str, clients: int, server: servers.Server, seconds: float) -> Measurement:
        return measure(server, workload, protocol, clients, seconds)

    workload = WORKLOADS[model]()
    loads = {f"`{model}`, {protocol.split()[0]}, {n}": partial(load, protocol, n) for protocol, n in CASES[model]}
    return loads | dict([sentences_load()]) if model == "minilm" else loads


def against_triton(plan: Plan, *models: str) -> None:
    with repository_of(*models) as repository:
        _compare(plan, models, servers.shoal(repository), servers.triton(repository))


def with_two_routers(plan: Plan) -> None:
    with repository_of("tiny") as repository:
        shoal = servers.shoal(repository, "--routers=2", name="Shoal, 2 routers")
        _compare(plan, ["tiny"], shoal, servers.triton(repository), only="HTTP")


def against_mosec(plan: Plan) -> None:
    with repository_of("tiny") as repository:
        _compare(plan, ["tiny"], servers.shoal(repository), servers.mosec(repository), only="HTTP")


def against_ray_serve(plan: Plan) -> None:
    for model in CASES:
        for optimised in (False, True):
            with repository_of(model) as repository:
                peer = servers.ray_serve(repository, optimised=optimised)
                _compare(plan, [model], servers.shoal(repository), peer, only="HTTP")


def links(plan: Plan) -> None:
    """Compares the Ray calls that stand in for a blocked port with the local socket."""
    with repository_of(*CASES) as repository:
        remote = servers.shoal(repository, "--local-link=ray", name="Ray calls")
        _compare(plan, CASES, remote, servers.shoal(repository, name="Unix socket"), only="HTTP")


def against_bare_runtime(plan: Plan) -> None:
    workload = WORKLOADS["minilm"]()

    def bare(rows: int, seconds: float) -> Measurement:
        ids, ends, latencies = workload.inputs["input_ids"].repeat(rows, 0), time.monotonic() + seconds, []
        cpu_before = time.process_time()
        while (began := time.monotonic()) < ends:
            embed(ids)
            latencies += [time.monotonic() - began] * rows
        return Measurement.of(latencies, sum(latencies) / rows, time.process_time() - cpu_before)

    best = max((8, 16, 32, 64), key=lambda rows: bare(rows, plan.seconds).per_second)
    with repository_of("minilm") as repository, servers.shoal(repository) as shoal:
        print(HEADER)
        served = partial(measure, shoal, workload, "HTTP binary", 32)
        plan.compare("`minilm`, HTTP, 32", {"Shoal": served, f"Bare, batches of {best}": partial(bare, best)})


def sentences(plan: Plan) -> None:
    case, load = sentences_load()
    with repository_of("minilm") as repository, servers.shoal(repository) as shoal, servers.triton(repository) as peer:
        print(HEADER)
        plan.compare(case, {server.name: partial(load, server) for server in (shoal, peer)})


def sentences_load() -> tuple[str, Callable[[servers.Server, float], Measurement]]:
    """Returns the name of the case, and a function that loads a server with sentences of mixed length."""
    tokenizer = load_tokenizer()
    found = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    encoded = [token_ids(tokenizer, sentence)[np.newaxis] for sentence in found]
    path = "/v2/models/minilm/infer"
    expected = {inference_request(path, {"input_ids": Tensor.from_array(ids)}, {}): embed(ids)[0] for ids in encoded}

    def check(request: bytes, answer: tuple[int, bytes]) -> None:
        if answer[0] != 200 or abs(np.frombuffer(answer[1][-384 * 4 :], np.float32) - expected[request]).max() > 1e-4:
            raise RuntimeError(f"a wrong reply: {answer}")

    lengths = [ids.size for ids in encoded]
    case = f"`minilm`, {len(found)} sentences of {min(lengths)} to {max(lengths)} tokens, HTTP, 32"
    return case, lambda server, seconds: measure_varied(server, list(expected), check, 32, seconds)


def _compare(plan: Plan, models, *starts: contextlib.AbstractContextManager[servers.Server], only: str = "") -> None:
    with contextlib.ExitStack() as stack:
        running = list(map(stack.enter_context, starts))
        print(HEADER)
        for model in models:
            workload = WORKLOADS[model]()
            for protocol, clients in CASES[model]:
                if protocol.startswith(only):
                    contenders = {s.name: partial(measure, s, workload, protocol, clients) for s in running}
                    plan.compare(f"`{model}`, {protocol.split()[0]}, {clients}", contenders)
