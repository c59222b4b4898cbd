"""Triton's metrics of machines and their GPUs."""

import psutil

from shoal.monitoring.exposition import Exposition
from shoal_cluster.controller.plan.metrics import GpuReadings
from shoal_cluster.runtime.gpus import read_gpus

_GPU_GAUGES = {
    "memory_total_bytes": ("nv_gpu_memory_total_bytes", "The GPU's memory"),
    "memory_used_bytes": ("nv_gpu_memory_used_bytes", "The GPU's memory in use"),
    "utilization": ("nv_gpu_utilization", "Busy share"),
    "power_w": ("nv_gpu_power_usage", "Watts"),
    "power_limit_w": ("nv_gpu_power_limit", "Watts"),
}


def describe_machine(page: Exposition) -> None:
    memory = psutil.virtual_memory()
    page.gauge("nv_cpu_utilization", "Busy share of this node's cores", {}, psutil.cpu_percent() / 100)
    page.gauge("nv_cpu_memory_total_bytes", "This node's memory", {}, memory.total)
    page.gauge("nv_cpu_memory_used_bytes", "This node's memory in use", {}, memory.total - memory.available)
    describe_gpus(page, read_gpus(), {})


def describe_gpus(page: Exposition, gpus: GpuReadings, node_labels: dict[str, object]) -> None:
    for uuid, readings in gpus.items():
        labels = {"gpu_uuid": uuid} | node_labels
        for reading, (name, about) in _GPU_GAUGES.items():
            if reading in readings:
                page.gauge(name, about, labels, readings[reading])
        if "energy_j" in readings:
            page.counter("nv_energy_consumption", "Joules", labels, readings["energy_j"])
