"""Reads this node's GPUs through NVIDIA's management library."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import pynvml

_READERS: dict[str, Callable[[Any], float]] = {
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1e3,
    "power_limit_w": lambda gpu: pynvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1e3,
    "energy_j": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3,
}


def read_gpus() -> dict[str, dict[str, float]]:
    """Returns each GPU's readings, by its UUID."""
    readings: dict[str, dict[str, float]] = {}
    for uuid, gpu in _gpus().items():
        for name, read in _READERS.items():
            with contextlib.suppress(pynvml.NVMLError):  # Not every GPU measures everything.
                readings.setdefault(uuid, {})[name] = read(gpu)
    return readings


@functools.cache
def _gpus() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {pynvml.nvmlDeviceGetUUID(gpu): gpu for gpu in handles}
    except pynvml.NVMLError:
        return {}
