"""Binds this process to a host policy's cores and memory node. Ray itself only counts CPUs."""

import contextlib
import ctypes
import functools
import math
import os
import platform

import threadpoolctl

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.host_policy import HostPolicy

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2
_NODE_MASK_BITS = 1024
_POOL_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def bind(name: str, policy: HostPolicy) -> int:
    """Binds the process, and returns how many threads the model should use. Call it on the model's thread."""
    if (policy.cores() or policy.numa_node is not None) and platform.system() != "Linux":
        raise ConfigError(f"host policy {name!r} binds cores or memory, which needs Linux")
    if policy.numa_node is not None:
        _bind_memory(name, policy.numa_node)
    return _bind_process(name, policy)


@functools.cache
def _bind_process(name: str, policy: HostPolicy) -> int:
    if cores := policy.cores():
        _bind_cores(name, cores)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(usable, math.ceil(policy.cpus) or usable)
    # Ray has set these to the number of reserved CPUs (1 by default), and numpy has already read them.
    os.environ.update(dict.fromkeys(_POOL_VARIABLES, str(threads)))
    threadpoolctl.threadpool_limits(threads)
    return threads


def _bind_cores(name: str, cores: set[int]) -> None:
    with contextlib.suppress(OSError):  # Linux fails if no core is available, and otherwise ignores missing ones.
        os.sched_setaffinity(0, cores)
    if missing := cores - os.sched_getaffinity(0):
        raise ConfigError(f"host policy {name!r}: this node has no cores {sorted(missing)}; change cpu-cores")
    bound: set[str] = set()
    # A thread that is not bound yet may start another while we go through the list.
    while threads := set(os.listdir("/proc/self/task")) - bound:
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        bound |= threads


def _bind_memory(name: str, node: int) -> None:
    """Binds the calling thread's memory to a NUMA node. Threads that it starts later inherit the binding."""
    if (number := _SET_MEMPOLICY.get(platform.machine())) is None:
        raise ConfigError(f"host policy {name!r}: numa-node is not supported on {platform.machine()}")
    mask = (1 << node).to_bytes(_NODE_MASK_BITS // 8, "little")
    if ctypes.CDLL(None, use_errno=True).syscall(number, _MPOL_BIND, mask, ctypes.c_ulong(_NODE_MASK_BITS + 1)):
        reason = os.strerror(ctypes.get_errno())
        raise ConfigError(f"host policy {name!r}: cannot bind memory to NUMA node {node} here: {reason}")
