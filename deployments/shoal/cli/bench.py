"""`shoal bench`, which measures one model on a running server as the number of clients grows."""

import argparse
import asyncio
import itertools
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import numpy as np
import uvloop
from rich.console import Console
from rich.progress import track

from shoal.cli import tables
from shoal.cli.endpoint import RouterClient
from shoal.cli.load_test import Answer, closed_loop, for_seconds, inference_request
from shoal_cluster.core.errors import ConfigError, ShoalError, Unsupported
from shoal_cluster.core.logs import printable
from shoal_cluster.core.tensors import DTYPES, Shape, Tensor

_VARIABLE_DIM_SIZE = 16
_WARM_UP_S = 0.3


def run(options: argparse.Namespace) -> int:
    bench = _Bench(RouterClient.of(options), options.model, options.batch_size, dict(options.shape))
    console = Console(stderr=True)
    sweep = track(options.concurrency, "Measuring", console=console, transient=True, disable=not console.is_terminal)
    rows = [bench.measure(clients, options.seconds) for clients in sweep]
    print(printable("Inputs: " + ", ".join(f"{n} {t.datatype}{list(t.shape)}" for n, t in bench.inputs.items())))
    tables.show(("CLIENTS", "REQUESTS/S", "P50 MS", "P99 MS", "MEAN BATCH", "LARGEST BATCH"), rows)
    return 0


class _Bench:
    """Sends synthetic requests to one model, and measures its throughput, latency and batch sizes."""

    def __init__(self, endpoint: RouterClient, model: str, rows: int, shapes: dict[str, Shape]) -> None:
        self._endpoint = endpoint
        self._path = f"/v2/models/{quote(model, safe='')}"
        config, metadata = endpoint.call("GET", f"{self._path}/config"), endpoint.call("GET", self._path)["inputs"]
        if config.get("model_transaction_policy", {}).get("decoupled"):
            raise Unsupported(f"model {model!r} streams its responses, which `shoal bench` does not measure")
        if unknown := sorted(shapes.keys() - {tensor["name"] for tensor in metadata}):
            raise ConfigError(f"--shape names {unknown[0]!r}, but the inputs are {[t['name'] for t in metadata]}")
        batch = (rows,) if config["max_batch_size"] else ()
        self._stateful = "sequence_batching" in config
        self.inputs = {
            tensor["name"]: _synthetic_input(tensor, batch, shapes.get(tensor["name"])) for tensor in metadata
        }

    def measure(self, clients: int, seconds: float) -> tuple[object, ...]:
        self._run_clients(clients, _WARM_UP_S)
        before = self._batches()
        latencies, elapsed_s = self._run_clients(clients, seconds)
        batches = self._batches() - before
        mean = sum(size * count for size, count in batches.items()) / max(batches.total(), 1)
        p50, p99 = np.percentile(latencies, [50, 99]) * 1e3
        return (
            clients,
            f"{len(latencies) / elapsed_s:,.0f}",
            f"{p50:.2f}",
            f"{p99:.2f}",
            f"{mean:.1f}",
            max(batches, default=0),
        )

    def _run_clients(self, clients: int, seconds: float) -> tuple[list[float], float]:
        requests = [self._requests(seconds) for _ in range(clients)]
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            return runner.run(closed_loop(self._endpoint.url, requests, _require_success, self._endpoint.tls()))

    def _requests(self, seconds: float) -> Iterator[bytes]:
        """Returns one client's requests. On a stateful model they form one sequence."""
        sequence = {"sequence_id": secrets.randbits(31) + 1} if self._stateful else {}

        def request(**flags: bool) -> bytes:
            return inference_request(f"{self._path}/infer", self.inputs, {**sequence, **flags}, self._endpoint.headers)

        first, last = ([request(**{flag: True})] if sequence else [] for flag in ("sequence_start", "sequence_end"))
        return itertools.chain(first, for_seconds(itertools.repeat(request()), seconds), last)

    def _batches(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for version in self._endpoint.call("GET", f"{self._path}/stats")["model_stats"]:
            counts.update({entry["batch_size"]: entry["compute_infer"]["count"] for entry in version["batch_stats"]})
        return counts


def _synthetic_input(metadata: dict[str, Any], batch: Shape, dims: Shape | None) -> Tensor:
    """Makes an input from its metadata. Integers are 1, which is valid as a token, an index and a mask."""
    free = [_VARIABLE_DIM_SIZE if size == -1 else size for size in metadata["shape"][len(batch) :]]
    shape, datatype = (*batch, *(dims or free)), metadata["datatype"]
    if datatype.startswith(("FP", "BF")):
        return Tensor.from_array(np.random.default_rng(0).random(shape).astype(DTYPES[datatype]))
    return Tensor.from_array(np.full(shape, "hello" if datatype == "BYTES" else 1, DTYPES[datatype]))


def _require_success(request: bytes, answer: Answer) -> None:
    if answer[0] != 200:
        raise ShoalError(f"a request failed: {json.loads(answer[1])['error']}")
