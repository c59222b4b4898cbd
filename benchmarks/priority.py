"""Measures what online traffic notices of batch jobs, long prompts and other tenants."""

import contextlib
import itertools
import json
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import requests
import tritonclient.http

import shoal
from benchmarks import servers, workloads
from benchmarks.rounds import Plan
from benchmarks.text import EMBEDDER, HEADER, SENTENCES, compare, passages, serve
from tests.support.clients import inputs_for
from tests.support.models import XY, write_model

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS = 64
_BULK_CLIENTS = 2
_URGENT_EVERY_S = 0.2
_PROMPT_TOKENS = 1350
_LATENCIES = "| Server | Alone, ms | Beside bulk work: p50 | p99 | Bulk rows/s |\n|---|--:|--:|--:|--:|"
_ONE_AT_A_TIME = """
    import os
    import numpy as np, onnxruntime
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 2
            path = os.path.join(args["model_repository"], args["model_version"], "minilm.onnx")
            self.session = onnxruntime.InferenceSession(path, options)

        def execute(self, requests):
            return [self.embed(pb.get_input_tensor_by_name(request, "input_ids").as_numpy()) for request in requests]

        def embed(self, ids):
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            return pb.InferenceResponse([pb.Tensor("embedding", self.session.run(None, feeds)[0].mean(axis=1))])
"""
_LEVELS = f"""
backend: "python"
max_batch_size: {_ROWS}
input {{ name: "input_ids" data_type: TYPE_INT64 dims: -1 }}
output {{ name: "embedding" data_type: TYPE_FP32 dims: 384 }}
instance_group {{ kind: KIND_CPU }}
dynamic_batching {{ priority_levels: 3 default_priority_level: 2 }}
"""
_PAID_BY_THE_ROW = """
    import time, shoal

    class Sleeper(shoal.Model):
        def infer(self, inputs):
            time.sleep(inputs["x"].sum().item() / 1e3)
            return {"y": inputs["x"]}
"""


@contextlib.contextmanager
def _repeating(work: Callable[[], object], clients: int) -> Iterator[list[float]]:
    """Yields the times at which the work has ended so far."""
    ends: list[float] = []
    stop = threading.Event()

    def client() -> None:
        while not stop.is_set():
            work()
            ends.append(time.monotonic())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield ends
        finally:
            stop.set()
        for each in running:
            each.result()


def _latencies_ms(send: Callable[[], object], seconds: float) -> list[float]:
    latencies, until = [], time.monotonic() + seconds
    while (began := time.monotonic()) < until:
        send()
        latencies.append(1e3 * (time.monotonic() - began))
        time.sleep(max(began + _URGENT_EVERY_S - time.monotonic(), 0))
    return latencies


def _round(
    bulk: Callable[[], object], urgent: Callable[[], object] | None, seconds: float
) -> tuple[float, list[float]]:
    """Returns the bulk work's rows a second, and the latencies of the urgent requests that were sent beside it."""
    began = time.monotonic()
    with _repeating(bulk, _BULK_CLIENTS) as ends:
        latencies = _latencies_ms(urgent or (lambda: None), seconds)
    return _ROWS * len(ends) / (ends[-1] - began), latencies


def _show_latencies(name: str, alone: list[float], rounds: list[tuple[float, list[float]]]) -> None:
    p50, p99 = np.percentile([latency for _, latencies in rounds for latency in latencies], [50, 99])
    rate = statistics.median(rate for rate, _ in rounds)
    print(f"| {name} | {statistics.median(alone):.0f} | **{p50:,.0f}** | {p99:,.0f} | {rate:.0f} |", flush=True)


def against_peers(plan: Plan) -> None:
    def send(server: servers.Server, ids: np.ndarray, priority: int) -> None:
        with tritonclient.http.InferenceServerClient(server.http) as client:
            client.infer("minilm", inputs_for(tritonclient.http, {"input_ids": ids}), priority=priority)

    sentence, passages = workloads.minilm().inputs["input_ids"], np.tile(np.arange(2000, 2256), (_ROWS, 1))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        shutil.copy(workloads.minilm_file(), write_model(folder, "minilm", _LEVELS, _ONE_AT_A_TIME) / "1/minilm.onnx")
        starts = (servers.shoal, servers.triton, partial(servers.ray_serve, optimised=True))
        running = [stack.enter_context(start(Path(folder))) for start in starts]
        work = [(partial(send, server, passages, 3), partial(send, server, sentence, 1)) for server in running]
        alone = [_latencies_ms(urgent, plan.seconds) for _, urgent in work]
        rounds = [[_round(*each, 3 * plan.seconds) for each in work] for _ in range(plan.rounds)]
    print(_LATENCIES)
    for server, own, beside in zip(running, alone, zip(*rounds, strict=True), strict=True):
        _show_latencies(server.name, own, list(beside))


def hub_model(plan: Plan) -> None:
    """The bulk work runs alone on a second server, as slices go on for a minute after the last urgent request."""

    def embed(post: Callable[..., contextlib.AbstractContextManager], texts: list[str], priority: int) -> None:
        with post("embeddings", input=texts, priority=priority, truncate=True, encoding_format="base64"):
            pass

    def beside_urgent() -> float:
        rounds.append(_round(partial(embed, shared, long_texts, 3), urgent, seconds))
        return rounds[-1][0]

    long_texts, seconds, rounds = passages(_ROWS), 4 * plan.seconds, []
    with serve(EMBEDDER) as shared, serve(EMBEDDER) as undisturbed:
        alone = _latencies_ms(urgent := partial(embed, shared, SENTENCES[:1], 1), plan.seconds)
        print(HEADER)
        by_itself = partial(_round, partial(embed, undisturbed, long_texts, 3), None, seconds)
        compare(plan, "Bulk rows/s beside urgent requests ÷ alone", beside_urgent, lambda: by_itself()[0])
    print(f"\n{_LATENCIES}")
    _show_latencies("Shoal", alone, rounds)


def long_prompt(plan: Plan) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    prompt = tokenizer.decode(tokenizer(" ".join(passages(16)))["input_ids"][:_PROMPT_TOKENS])

    def read_prompt() -> float:
        began = time.monotonic()
        with post("completions", prompt=prompt, max_tokens=4, temperature=0):
            return time.monotonic() - began

    def pause_and_reading() -> tuple[float, float]:
        with (
            ThreadPoolExecutor(1) as pool,
            post("completions", prompt="1, 2, 3, 4, 5, 6,", max_tokens=200, temperature=0, stream=True) as chat,
        ):
            events = (time.monotonic() for line in chat if line.startswith(b"data:"))
            times, reading = [next(events)], pool.submit(read_prompt)
            return max(np.diff([*times, *events])), reading.result()

    with serve(CHAT) as post:
        rounds = [(*pause_and_reading(), read_prompt()) for _ in range(plan.rounds)]
    pauses, beside, alone = zip(*rounds, strict=True)
    print("| The chat's longest pause, s (min-max) | The prompt takes, s | It takes alone, s |\n|--:|--:|--:|")
    spread = f"**{statistics.median(pauses):.2f}** ({min(pauses):.2f}-{max(pauses):.2f})"
    print(f"| {spread} | {statistics.median(beside):.1f} | {statistics.median(alone):.1f} |")


class _Direct:
    """The stage that a job would have without Shoal."""

    def __init__(self) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(2)
        self._model = SentenceTransformer(EMBEDDER)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        began = time.time()
        vectors = self._model.encode(list(batch["text_input"]), batch_size=16)
        return batch | {"embedding": vectors, "began": np.full(len(vectors), began)}


def dataset(plan: Plan) -> None:
    import ray.data

    def direct() -> float:
        """The time in which the stage loads its model does not count."""
        stage = texts.map_batches(_Direct, batch_size=_ROWS, compute=ray.data.ActorPoolStrategy(size=1), num_cpus=1)
        done, ended = stage.materialize(), time.time()
        return done.count() / (ended - done.min("began"))

    def through_shoal() -> float:
        began = time.time()
        return server.map_dataset(EMBEDDER.partition("/")[2], texts).materialize().count() / (time.time() - began)

    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with shoal.serve(model=[EMBEDDER], log_info=False, **ports) as server:
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = itertools.islice(itertools.cycle(SENTENCES), 2048 * plan.seconds)
        texts = ray.data.from_items([{"text_input": text} for text in rows], override_num_blocks=8).materialize()
        print(HEADER)
        compare(plan, "Sentences/s through Shoal ÷ the library in `map_batches`", through_shoal, direct)


def tenants(plan: Plan) -> None:
    def send(name: str, cost_ms: int, served: Counter[str]) -> None:
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [cost_ms]}]}
        headers = {"Authorization": f"Bearer {name}"}
        requests.post(f"http://{server.http}/v2/models/m/infer", json.dumps(body), headers=headers).raise_for_status()
        served[name] += cost_ms

    def ratio(clients: tuple[int, int], costs_ms: tuple[int, int]) -> float:
        served: Counter[str] = Counter()
        with contextlib.ExitStack() as stack:
            for name, count, cost_ms in zip("ab", clients, costs_ms, strict=True):
                stack.enter_context(_repeating(partial(send, name, cost_ms, served), count))
            time.sleep(3)
            before = served.copy()
            time.sleep(plan.rounds * plan.seconds)
            return (served["a"] - before["a"]) / (served["b"] - before["b"])

    cases = {
        "The second has ten times the clients": ((4, 40), (10, 10)),
        "The first has ten times the clients": ((40, 4), (10, 10)),
        "The second's requests cost ten times as much": ((8, 8), (5, 50)),
        "The first's requests cost ten times as much": ((8, 8), (50, 5)),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_model(models := Path(folder, "models"), "m", XY + "dynamic_batching {}", _PAID_BY_THE_ROW)
        for name in "ab":
            Path(folder, name).write_text(name)
        Path(folder, "tenants.yaml").write_text("a: {token_file: a, weight: 3}\nb: {token_file: b}")
        print("| Weights 3 and 1 | The first's time ÷ the second's |\n|---|--:|")
        with servers.shoal(models, f"--tenant-file={folder}/tenants.yaml") as server:
            for case, arguments in cases.items():
                print(f"| {case} | **{ratio(*arguments):.2f}** |", flush=True)
