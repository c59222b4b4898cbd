"""Gives a worker's main thread to the model, because only there can its code install signal handlers."""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from shoal_cluster.runtime import ray_internals

_work: queue.SimpleQueue[Callable[[], None]] | None = None


def with_main_thread(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Returns a `runtime_env` whose workers call `take_over` before they run any task."""
    return runtime_env | {
        "env_vars": runtime_env.get("env_vars", {}) | ray_internals.setup_hook(f"{__name__}.take_over")
    }


def take_over() -> None:
    """Moves Ray's loop to another thread, and never returns."""
    global _work
    _work = queue.SimpleQueue()
    del sys.argv[1:]  # They are Ray's flags, and a model may parse them.
    ray_internals.run_tasks_on_a_new_thread()
    _work.get()()


def start(work: Callable[[], None], *, for_good: bool) -> None:
    """Runs a function on a new thread, or on the main thread if that is free and it needs it `for_good`."""
    if _work and for_good:
        _work.put(work)
    else:
        threading.Thread(target=work, name="model", daemon=True).start()
