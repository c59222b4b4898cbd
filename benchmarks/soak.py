"""Mixed traffic with reloads and disconnects, for long enough to show a leak of memory, descriptors or actors."""

import argparse
import contextlib
import itertools
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np
import requests

import shoal
from benchmarks import servers
from benchmarks.workloads import repository_of, tiny
from shoal.cli.load_test import inference_request
from shoal_cluster.core.tensors import Tensor

_READINGS = 20
_RELOAD_EVERY_S = 10
_ALLOWED_GROWTH = 1.05


class Soak:
    """Runs several kinds of client against one server. Each checks its answers, and raises if one is wrong."""

    def __init__(self, server: servers.Server, repository: Path) -> None:
        self._server, self._repository, self._tiny = server, repository, tiny()
        self._client = shoal.connect(server.grpc)
        self.done: Counter[str] = Counter()
        self.errors: list[Exception] = []

    def run_for(self, seconds: float) -> None:
        ends = time.monotonic() + seconds
        kinds = [self.keyed, self.rest, self.streamed, self.sequence, self.session, self.hang_up, self.scrape]
        threads = [threading.Thread(target=self._repeat, args=(kind, 0.02, ends)) for kind in kinds]
        threads.append(threading.Thread(target=self._repeat, args=(self.reload, _RELOAD_EVERY_S, ends)))
        for action, thread in itertools.product((threading.Thread.start, threading.Thread.join), threads):
            action(thread)

    def _repeat(self, kind: Callable[[int], None], pause_s: float, ends: float) -> None:
        while time.monotonic() < ends and not self.errors:
            self.done[kind.__name__] += 1
            try:
                kind(self.done[kind.__name__])
            except Exception as error:
                self.errors.append(error)
            time.sleep(min(pause_s, max(ends - time.monotonic(), 0)))

    def keyed(self, number: int) -> None:
        for _ in range(2):
            self._check(self._client.infer("tiny", self._tiny.inputs, request_id=number, trace=True)["OUTPUT0"])

    def rest(self, number: int) -> None:
        self._check(
            self._post("/v1/models/tiny:predict", {"inputs": {n: a.tolist() for n, a in self._tiny.inputs.items()}})[
                "outputs"
            ]
        )

    def streamed(self, number: int) -> None:
        assert (
            self._client.predict("image", {"IMAGE": np.ones((8, 3, 224, 224), np.float32)})["MEAN"].tolist()
            == [[1]] * 8
        )
        time.sleep(0.2)

    def sequence(self, number: int) -> None:
        for step in range(1, 6):
            options = {"correlation_id": number, "start": step == 1, "end": step == 5}
            assert self._client.infer("seq_implicit", {"x": np.ones((1, 1), np.int32)}, **options)["y"] == step

    def session(self, number: int) -> None:
        with self._client.create_session("seq_implicit") as session:
            assert session.make_callable(["x"], ["y"])(np.full((1, 1), number, np.int32))[0] == number

    def hang_up(self, number: int) -> None:
        """Disconnects in the middle of a body, before an answer, and in the middle of a stream."""
        request = inference_request("/v2/models/slow/infer", {"x": Tensor.zeros("FP32", (1, 1))}, {})
        for data in (request[:-2], request):
            with socket.create_connection(self._server.http.split(":")) as connection:
                connection.sendall(data)
        with grpc.insecure_channel(self._server.grpc) as channel, contextlib.suppress(grpc.RpcError):
            path = "/tensorflow.serving.PredictionService/PredictStreamed"
            list(
                channel.stream_stream(path)(
                    iter(lambda: time.sleep(0.02) or b"\n\6\n\4tiny*\2\b\1", None), timeout=0.05
                )
            )

    def scrape(self, number: int) -> None:
        assert "nv_inference_count" in requests.get(f"http://{self.status()['routers'][0]['metrics']}/metrics").text
        time.sleep(1)

    def reload(self, number: int) -> None:
        (self._repository / "tiny/1/model.py").touch()
        self._post("/v2/repository/models/tiny/load")

    def status(self) -> dict:
        return self._client.status()

    def _post(self, path: str, body: object = None) -> dict:
        response = requests.post(f"http://{self._server.http}{path}", json=body, timeout=120)
        assert response.ok, response.text
        return response.json() if response.content else {}

    def _check(self, output: object) -> None:
        np.testing.assert_array_equal(output, self._tiny.expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes, readings = parser.parse_args().minutes, []
    with (
        repository_of("tiny", "image", "slow", "seq_implicit") as repository,
        servers.shoal(repository, "--model-control-mode=explicit", "--load-model=*") as server,
    ):
        soak = Soak(server, repository)
        print("| Minute | Calls | Private MiB | Descriptors | Actors |\n|--:|--:|--:|--:|--:|")
        for number in range(1, _READINGS + 1):
            soak.run_for(minutes * 60 / _READINGS)
            if soak.errors:
                raise soak.errors[0]
            time.sleep(1.5)  # This gives the instance that the last reload replaced time to exit.
            titles = [" ".join(process.cmdline()) for process in server.processes()]
            actors = sum(title.startswith("ray::") and "IDLE" not in title for title in titles)
            readings.append((round(server.private_mib()), server.descriptors(), actors))
            print(
                f"| {number * minutes / _READINGS:g} | {soak.done.total():,} | {' | '.join(map(str, readings[-1]))} |",
                flush=True,
            )
    print(f"\n{dict(soak.done)}")
    # The first quarter fills the caches and the table of keys.
    early, late = (map(statistics.median, zip(*part, strict=True)) for part in (readings[5:10], readings[15:]))
    sys.exit(any(after > before * _ALLOWED_GROWTH for before, after in zip(early, late, strict=True)))


if __name__ == "__main__":
    main()
