"""Starts the servers under comparison, on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from benchmarks import peers

_START_S = 120


@dataclass(frozen=True)
class Server:
    """A running server, with the processes whose CPU time and memory count as its own."""

    name: str
    http: str
    grpc: str
    process: psutil.Process
    nodes: tuple[psutil.Process, ...] = ()
    """The Ray nodes that it runs on, if it did not start them itself."""

    def processes(self) -> list[psutil.Process]:
        return [each for root in (self.process, *self.nodes) for each in (root, *root.children(recursive=True))]

    def cpu_seconds(self) -> float:
        """Includes the time of children that have ended."""
        return sum(self._each(lambda process: sum(process.cpu_times()[:4])))

    def pss_mib(self) -> float:
        return sum(self._each(lambda process: process.memory_full_info().pss)) / 2**20

    def private_mib(self) -> float:
        """Unlike PSS, this does not change when other programs share the same libraries."""
        return sum(self._each(lambda process: (memory := process.memory_info()).rss - memory.shared)) / 2**20

    def descriptors(self) -> int:
        """Leaves out those of Ray's log monitor, which keeps up to 200 logs of ended workers open."""
        return int(sum(self._each(lambda p: 0 if "log_monitor.py" in "".join(p.cmdline()) else p.num_fds())))

    def _each(self, read: Callable[[psutil.Process], float]) -> Iterator[float]:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                yield read(process)


def free_port() -> int:
    """Picks a port below the kernel's ephemeral range, in which Ray could take it before the server binds it."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def shoal(
    repository: Path, *flags: str, name: str = "Shoal", environment: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Server]:
    return _start(name, [sys.executable, "-m", "shoal", "serve", "--metrics-port=0", *flags], environment, repository)


def triton(repository: Path, *flags: str) -> contextlib.AbstractContextManager[Server]:
    command, environment = peers.triton()
    return _start("Triton", [*command, "--exit-timeout-secs=1", *flags], environment, repository)


def mosec(repository: Path) -> contextlib.AbstractContextManager[Server]:
    command = [peers.mosec(), "-m", "benchmarks.rivals.mosec_server"]
    return _start("mosec", command, None, repository, ready="/metrics")


def ray_serve(repository: Path, *, optimised: bool) -> contextlib.AbstractContextManager[Server]:
    command = [sys.executable, "-m", "benchmarks.rivals.ray_serve"]
    environment = os.environ | {"RAY_SERVE_THROUGHPUT_OPTIMIZED": str(int(optimised))}
    return _start(f"Ray Serve, {'optimised' if optimised else 'default'}", command, environment, repository)


def infinity(folder: Path) -> contextlib.AbstractContextManager[Server]:
    """`folder` has the model as ONNX, and its tokenizer."""
    command = [peers.infinity(), "v2", f"--model-id={folder}", "--engine=optimum", "--onnx-disable-optimize"]
    command += [
        "--pooling-method=mean",
        "--no-bettertransformer",
        "--device=cpu",
        "--url-prefix=/v1",
        "--log-level=warning",
    ]
    listen = ["--host=127.0.0.1", f"--port={(port := free_port())}"]
    return _run("Infinity", [*command, *listen], os.environ | {"DO_NOT_TRACK": "1"}, port, 0, "/health")


def llama_server(*command: object) -> contextlib.AbstractContextManager[Server]:
    listen = ["--host", "127.0.0.1", "--port", port := free_port()]
    return _run("llama-server", list(map(str, [*command, *listen])), None, port, 0, "/health")


def _start(
    name: str,
    command: list[str],
    environment: Mapping[str, str] | None,
    repository: Path,
    ready: str = "/v2/health/ready",
) -> contextlib.AbstractContextManager[Server]:
    http, grpc = free_port(), free_port()
    listen = ["--http-address=127.0.0.1", f"--http-port={http}", "--grpc-address=127.0.0.1", f"--grpc-port={grpc}"]
    return _run(name, [*command, *listen, f"--model-repository={repository}"], environment, http, grpc, ready)


@contextlib.contextmanager
def _run(
    name: str, command: list[str], environment: Mapping[str, str] | None, http: int, grpc: int, ready: str
) -> Iterator[Server]:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_S
            while not _is_ready(f"http://127.0.0.1:{http}{ready}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{name} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Server(name, f"127.0.0.1:{http}", f"127.0.0.1:{grpc}", psutil.Process(process.pid))
        except Exception as error:
            log.seek(0)
            error.add_note(f"{name}, on {http} and {grpc}, has exit code {process.poll()}:\n{log.read()[-2000:]}")
            raise
        finally:
            process.terminate()
            process.wait()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(url, timeout=5).ok
    return False
