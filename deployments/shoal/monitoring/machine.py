"""Triton's metrics of the machine that a router runs on."""

import contextlib
import functools
from typing import Any

import psutil
import pynvml

from shoal.monitoring.exposition import Exposition


def describe_machine(page: Exposition) -> None:
    memory = psutil.virtual_memory()
    page.gauge("nv_cpu_utilization", "Busy share of this node's cores", {}, psutil.cpu_percent() / 100)
    page.gauge("nv_cpu_memory_total_bytes", "This node's memory", {}, memory.total)
    page.gauge("nv_cpu_memory_used_bytes", "This node's memory in use", {}, memory.total - memory.available)
    for gpu in _gpus():
        with contextlib.suppress(pynvml.NVMLError):  # Not every GPU measures everything.
            labels, memory = {"gpu_uuid": pynvml.nvmlDeviceGetUUID(gpu)}, pynvml.nvmlDeviceGetMemoryInfo(gpu)
            page.gauge("nv_gpu_memory_total_bytes", "The GPU's memory", labels, memory.total)
            page.gauge("nv_gpu_memory_used_bytes", "The GPU's memory in use", labels, memory.used)
            page.gauge("nv_gpu_utilization", "Busy share", labels, pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)
            page.gauge("nv_gpu_power_usage", "Watts", labels, pynvml.nvmlDeviceGetPowerUsage(gpu) / 1e3)
            page.gauge("nv_gpu_power_limit", "Watts", labels, pynvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1e3)
            page.counter(
                "nv_energy_consumption", "Joules", labels, pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3
            )


@functools.cache
def _gpus() -> list[Any]:
    try:
        pynvml.nvmlInit()
        return list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError:
        return []
