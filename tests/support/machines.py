"""Machines and pods on one computer. Each is a network, PID and mount namespace, with its own /tmp and /etc."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from shoal.client.embedded import LOW_OVERHEAD_VARIABLES
from tests.support.cluster import BIN, OBJECT_STORE_BYTES
from tests.support.hosts import Hosts

HOME = "/tmp/home"
ENVIRONMENT = LOW_OVERHEAD_VARIABLES | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(OBJECT_STORE_BYTES),
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANG": "C.UTF-8",
}
# The first process reaps orphans, and ends the machine when the test closes its input or dies.
_FIRST = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
_BOOT = 'mount --bind "$0/tmp" /tmp && mount --bind "$0/etc" /etc && mount -t tmpfs none /run && exec "$@"'


class Machine:
    """A machine that has just been switched on. `folder / "tmp"` and `folder / "etc"` are its disk."""

    def __init__(self, network, number, folder):
        self.number, self.address, self.folder = number, network.addresses[number], folder
        self.home = folder / HOME[1:]
        self.home.mkdir(parents=True)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # With it, a head asks no cloud metadata server.
        subprocess.run(["cp", "-a", "/etc", folder], check=True)
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{self.address} {os.uname().nodename}\n")
        self.write("/etc/passwd", f"root:*:0:0::{HOME}:/bin/bash\n")  # ssh finds the home folder here.
        self.environment = ENVIRONMENT | {"HOME": HOME, "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"}
        unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*network.prefix(number), *unshare, "sh", "-c", _BOOT, folder, sys.executable, "-c", _FIRST]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout.readline()
        (self._first,) = psutil.Process(self._process.pid).children()

    @property
    def is_on(self):
        return self._process.returncode is None

    def write(self, path, text, mode="w"):
        (file := self.folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():  # It would lead out of the machine.
            file.unlink()
        with file.open(mode) as stream:
            stream.write(text)

    def start(self, script, **options):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--pid"]
        with (self.folder / "log").open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            return subprocess.Popen([*enter, "bash", "-c", f"cd && {script}"], env=self.environment, **options)

    def run(self, script, timeout=600):
        with tempfile.TemporaryFile("w+") as output:  # A daemon would keep a pipe open.
            status = self.start(script, stdout=output, stderr=output).wait(timeout)
            output.seek(0)
            assert status == 0, output.read()[-6000:]
            return output.read()

    def terminate(self, started):
        """Sends SIGTERM to a program that `start` has run with `exec`."""
        for program in psutil.Process(started.pid).children():
            program.send_signal(signal.SIGTERM)

    def switch_off(self):
        """Kills every process at once."""
        if self.is_on:
            self._first.kill()
            self._process.communicate()


class Rack:
    """Machines on one bridge. The thread that enters it moves to host 0, and so do the threads that it starts."""

    def __init__(self, size):
        self.network, self.machines = Hosts(size + 1), []
        self._lock = threading.Lock()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="shoal-", dir="/var/tmp"))  # A machine cannot see our /tmp.
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self.network)
        self._cleanup.enter_context(self.network.entered(0))
        return self

    def __exit__(self, kind, *_):
        for machine in self.machines:
            machine.switch_off()
        self._cleanup.close()
        if kind:
            print(f"the machines' logs are in {self.folder}")
        else:
            shutil.rmtree(self.folder)

    def switch_on(self, number=None):
        """Without a number it takes the address that has been free for the longest."""
        with self._lock:
            used, busy = [m.number for m in self.machines], {m.number for m in self.machines if m.is_on}
            free = (n for n in range(1, len(self.network.addresses)) if n not in busy)
            number = number or min(free, key=used.count)
            self.machines.append(Machine(self.network, number, self.folder / str(len(self.machines))))
            return self.machines[-1]
