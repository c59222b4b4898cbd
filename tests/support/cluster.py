"""Real Ray clusters on this machine that contact nothing outside it. Each node is a session of processes."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from benchmarks.servers import free_port
from shoal.client.embedded import LOW_OVERHEAD_VARIABLES
from tests.support.serving import Served, alive
from tests.support.waiting import eventually

BIN = Path(sys.executable).parent
OBJECT_STORE_BYTES = 300 * 2**20


class Node:
    def __init__(self, command, environment):
        self.id = None
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def wait_for_line(self, text):
        seen = []
        for line in self.process.stdout:
            seen.append(line)
            if text in line:
                # The node would block once the pipe is full.
                threading.Thread(target=self.process.stdout.read, daemon=True).start()
                return line
        raise AssertionError(f"a Ray node did not start: {seen}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.getsid(process.pid) == self.process.pid:
                    found.append(process)
        return alive(found)

    def signal(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        eventually(lambda: self.signal(signal.SIGKILL) or not self.processes())
        self.process.stdin.close()
        self.process.wait()


class Cluster:
    """A head made by `ray start`, on loopback, to which workers can be added."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = (
            os.environ
            | LOW_OVERHEAD_VARIABLES
            | {
                "HOME": str(self.folder),  # With that file in it, the head asks no cloud metadata server.
                "RAY_AUTH_TOKEN": secrets.token_hex(16),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "disabled",
                "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "PYTHONUNBUFFERED": "1",
            }
        )
        self.nodes = []

    def start_head(self, *flags, dashboard=False, host="127.0.0.1", prefix=()):
        port, dashboard_port = free_port(), free_port()
        self.address, self.dashboard = f"{host}:{port}", f"http://127.0.0.1:{dashboard_port}"
        head = [f"--port={port}", f"--temp-dir={self.folder}", f"--dashboard-port={dashboard_port}"]
        return self.ray_start("--head", *head, f"--include-dashboard={dashboard}", *flags, prefix=prefix)

    def ray_start(self, *flags, prefix=()):
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        size = ["--num-cpus=1", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        self.nodes.append(
            node := Node([*prefix, BIN / "ray", "start", "--block", *ports, *size, *flags], self.environment)
        )
        node.wait_for_line("Ray runtime started")
        return node

    def add_worker(self, **options):
        options = {"gcs_address": self.address, "num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES} | options
        script = Path(__file__).with_name("ray_worker.py")
        self.nodes.append(node := Node([sys.executable, "-P", script, json.dumps(options)], self.environment))
        node.id = node.wait_for_line("").strip()
        return node

    def node(self, node_id):
        return next((node for node in self.nodes if node.id == node_id), self.nodes[0])

    def serve(self, repository, *flags, **options):
        return Served(repository, f"--address={self.address}", *flags, env=self.environment, **options)

    def run(self, program, *arguments):
        command = [BIN / program, *map(str, arguments)]
        run = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    def drive(self, code):
        """Runs Python as a driver, and returns the last line that it prints, as JSON."""
        prologue = f"import json, ray\nray.init(address={self.address!r}, log_to_driver=False)\n"
        return json.loads(self.run("python", "-c", prologue + code).splitlines()[-1])

    def drain(self, node):
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=600"]
        self.run("ray", "drain-node", f"--address={self.address}", f"--node-id={node.id}", *reason)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            if node.process.returncode is None:
                node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
