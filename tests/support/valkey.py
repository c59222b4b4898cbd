"""A real Valkey or Redis server, by default on loopback."""

import shutil
import subprocess

import psutil
import pytest

from benchmarks.servers import free_port
from tests.support.waiting import eventually


class Valkey:
    """`flags` are the server's own. Give `tls_port=True` together with the flags that name its certificate."""

    def __init__(self, folder, *flags, tls_port=False, address=None, config=()):
        if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
            pytest.skip("install Debian's valkey-server or redis-server")
        host, self.port = address or ("127.0.0.1", free_port())
        self.url = f"{'rediss' if tls_port else 'redis'}://{host}:{self.port}"
        ports = ["--port", "0", "--tls-port", self.port] if tls_port else ["--port", self.port]
        self._command = list(
            map(str, [program, *config, "--bind", host, *ports, "--dir", folder, "--save", "", *flags])
        )
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(lambda: self.process.poll() is not None or psutil.Process(self.process.pid).net_connections())
        assert self.process.poll() is None, f"{self._command} did not start"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
