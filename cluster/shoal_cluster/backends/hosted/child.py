"""An engine's process. It never outlives its instance, and its instance does not outlive it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.core.errors import ConfigError

# Its standard input is a pipe that only the instance holds. However the instance ends, the read then returns, and
# the engine's folder and its whole process group go.
_TETHERED = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_KEPT_LINES = 8
_LINE_BYTES = 2**16


def find_program(name: str, remedy: str) -> str:
    """Also looks beside Python, whose environment need not be active."""
    if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return found
    raise ConfigError(f"this model needs the program {name} on the PATH of every node; {remedy}")


def visible_gpus(context: ModelContext) -> dict[str, str]:
    """Returns the variable that leaves an engine only its instance's GPU, or none. KIND_MODEL keeps them all."""
    if context.kind == "MODEL":
        return {}
    own = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = own.split(",")[context.device_id] if own and context.kind == "GPU" else str(context.device_id)
    return {"CUDA_VISIBLE_DEVICES": gpu if context.kind == "GPU" else ""}


class Child:
    """Runs a server on a Unix socket in a folder that no other user can enter."""

    def __init__(self, command: Callable[[Path], Sequence[str]], environment: Mapping[str, str], folder: Path) -> None:
        """`command` is given the socket's path, and runs in `folder` if that exists."""
        private = tempfile.mkdtemp(prefix="shoal-engine-", dir="/tmp")  # A socket's path may have only 107 bytes.
        self.socket = Path(private, "engine.sock")
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHERED, private, *command(self.socket)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=folder if folder.is_dir() else None,
            start_new_session=True,
        )
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._is_stopping = False
        self._relay = threading.Thread(target=self._relay_output, name="engine-output", daemon=True)
        self._relay.start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        self._relay.join(1)
        return " ".join(" ".join(self._last_lines).split())[-800:]

    def share_its_fate(self) -> None:
        """Ends this process as the engine ends, so that its requests are resumed and blamed like any model's."""
        threading.Thread(target=self._follow, name="engine-watch", daemon=True).start()

    def kill(self, reason: str) -> None:
        """Ends an engine that hangs, and with it the instance. A drain would wait for its requests."""
        print(f"killing the engine: {reason}", file=sys.stderr, flush=True)
        self._process.kill()

    def stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.socket.parent, ignore_errors=True)

    def _relay_output(self) -> None:
        assert self._process.stdout
        while data := self._process.stdout.readline(_LINE_BYTES):
            self._last_lines.append(line := data.decode(errors="replace").rstrip())
            print(line, file=sys.stderr)

    def _follow(self) -> None:
        status = self._process.wait()
        if not self._is_stopping:
            print(f"the engine has ended with status {status}", file=sys.stderr, flush=True)
            if status == -signal.SIGKILL:
                os.kill(os.getpid(), signal.SIGKILL)
            os._exit(1)
