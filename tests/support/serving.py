"""Runs the installed `shoal` command."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.clients import Router
from tests.support.waiting import eventually

SHOAL = str(Path(sys.executable).with_name("shoal"))


def shoal(*arguments, **options):
    return subprocess.run([SHOAL, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


class Served(Router):
    def __init__(self, repository, *flags, command=(SHOAL,), quiet=False, **options):
        """With `quiet`, its log is printed at the end only after an error."""
        self.repository, self._quiet = repository, quiet
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        defaults = ["--http-port=0", "--grpc-port=0", "--metrics-port=0", f"--cache-dir={self._folder.name}/cache"]
        defaults += [f"--model-repository={repository}"] if repository else []
        options["env"] = {**options.get("env", os.environ), "PYTHONUNBUFFERED": ""}  # As in a user's shell.
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *defaults, *flags],
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        try:
            eventually(lambda: "Shoal is ready" in self.log or self.process.poll() is not None, 180)
            assert self.process.poll() is None
        except BaseException:
            self.__exit__()
            raise
        super().__init__(*(re.search(rf"^{name} +(\S+)", self.log, re.M)[1] for name in ("HTTP", "gRPC")))
        self.metrics = re.search(r"^Metrics +(\S+)", self.log, re.M)[1]

    @property
    def log(self):
        return self._log.read_text()

    def routers(self):
        return [Router(router["http"], router["grpc"]) for router in self.status()["routers"] if "http" in router]

    def __enter__(self):
        return self

    def __exit__(self, failure=True, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            if failure or not self._quiet:
                print(self.log)
            self._folder.cleanup()
