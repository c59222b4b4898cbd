"""Runs an embedded Ray cluster, which listens only on loopback, contacts nothing outside and leaves no files.

Ray runs under a helper process in a session of its own. The terminal's signals do not reach it, so
requests can finish after Ctrl-C. The helper waits for its standard input to close, which happens however
its parent ends, and then kills the session and removes its files.
"""

import contextlib
import logging
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

import psutil

from shoal.transports.ports import require_free
from shoal.transports.tls import Tls
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.repository.listing import absolute, find_models
from shoal_cluster.repository.model_list import read_list
from shoal_cluster.runtime.process import REAL_HOME_VARIABLE

# Ray reads these when it is imported.
_OFFLINE_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes the node's address loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Nothing reads an embedded Ray's own metrics or task history, and its timers take CPU time from the models.
LOW_OVERHEAD_VARIABLES = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_worker_niceness": "0",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # It looks for new log files twice a second instead of ten times.
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",  # The node's agent inspects every worker, for a dashboard that is off.
}
# No node will ever join, so a load waits only long enough for a draining instance to free its resources.
EMBEDDED_SETTINGS: dict[str, object] = {"placement_timeout_secs": 5}


class EmbeddedRay:
    """A one-node Ray cluster that lasts until this context manager exits or this process dies."""

    def __init__(self, settings: Settings) -> None:
        """Starts Ray without waiting for it. The settings are checked first, so that a mistake is reported at once."""
        find_models(settings.model_repository)
        read_list(settings)
        Tokens.read(settings.token_file, settings.admin_token_file)
        if settings.tls_cert:
            Tls(
                *(path and absolute(path) for path in (settings.tls_cert, settings.tls_key, settings.tls_client_ca))
            ).context(server=True)
        for listener in settings.listeners():
            require_free(*listener)
        os.environ.update(_OFFLINE_VARIABLES)
        # This is the default from Ray 2.56. Ray 2.55 prints a warning unless it is set.
        os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        # Without a token, any user of this machine could run code in the cluster. Older Rays ask for none by default.
        if os.environ.setdefault("RAY_AUTH_MODE", "token") != "disabled":
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        reader, writer = os.pipe()
        self._address_pipe = os.fdopen(reader)
        self._helper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(writer)],
            stdin=subprocess.PIPE,
            pass_fds=[writer],
            start_new_session=True,
        )
        os.close(writer)

    def connect(self) -> None:
        """Waits for Ray to start, and connects this process to it as a driver."""
        import ray.serve  # This slow import comes here so that it overlaps Ray's own start.

        from shoal_cluster.runtime import ray_internals

        ray_internals.apply_embedded_environment()
        with self._address_pipe:
            if not (address := self._address_pipe.readline().strip()):
                raise ShoalError("the embedded Ray did not start; its own message is above")
        ray.init(address=address, logging_level=logging.ERROR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if ray := sys.modules.get("ray"):
                ray.shutdown()
        finally:
            self._helper.communicate()


def _run_helper(address_pipe: int) -> None:
    """Starts Ray, writes its address to the pipe, and removes it when standard input closes."""
    # The user's TMPDIR is not used, because it can be too long for the paths of Ray's sockets.
    folder = Path(tempfile.mkdtemp(prefix="shoal-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    try:
        _use_private_home(folder / "home")
        os.environ.update(LOW_OVERHEAD_VARIABLES | dict(os.environ))
        # Serve calls deprecated parts of Ray, and users can do nothing about the warnings.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")
        import ray

        from shoal_cluster.runtime import ray_internals

        ray_internals.start_minimal_ray(str(folder), log_to_driver=False, logging_level=logging.ERROR)
        with contextlib.suppress(BrokenPipeError):
            os.write(address_pipe, f"{ray.get_runtime_context().gcs_address}\n".encode())
        sys.stdin.buffer.read()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        _kill_session()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's own exit handlers would wait for the processes that are gone.


def _use_private_home(private: Path) -> None:
    """Gives Ray a HOME with a bootstrap config. Without that file, a head queries cloud metadata servers."""
    real = Path.home()
    private.mkdir()
    (private / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CONFIG_HOME", str(real / ".config"))
    os.environ.setdefault("XDG_CACHE_HOME", str(real / ".cache"))
    os.environ.update({REAL_HOME_VARIABLE: str(real), "HOME": str(private)})


def _kill_session() -> None:
    while processes := _living_descendants():
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)


def _living_descendants() -> list[psutil.Process]:
    me = psutil.Process()
    children, found = set(me.children(recursive=True)), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # An orphan has lost its parent but not its session.
            ours = process in children or (process != me and os.getsid(process.pid) == me.pid)
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


if __name__ == "__main__":
    _run_helper(int(sys.argv[1]))
