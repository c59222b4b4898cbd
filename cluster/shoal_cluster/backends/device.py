"""Copies batches to and from a PyTorch device, for the PyTorch backend and for ONNX Runtime on a GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shoal_cluster.backends.base import ModelContext, NoGpu
from shoal_cluster.backends.joining import join
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Array

Tensors: TypeAlias = dict[str, Any]
"""PyTorch tensors by name. A string tensor stays a numpy array."""

_WARM_UP_RUNS = 3  # TorchScript and cuDNN settle on their kernels over the first calls.


class Device:
    """The CPU, on which a numpy array becomes a PyTorch tensor without a copy."""

    def __init__(self, context: ModelContext) -> None:
        self.torch_device = torch.device("cpu")

    def upload(self, spec: ModelSpec, requests: Sequence[Request]) -> Tensors:
        return {name: _from_numpy(array) for name, array in join(spec, requests).items()}

    def download(self, tensors: Tensors) -> dict[str, Array]:
        return {name: _to_numpy(tensor) for name, tensor in tensors.items()}

    def is_healthy(self) -> bool:
        return True


class Gpu(Device):
    """A CUDA device with a separate stream for copies, so that the next batch can be uploaded while one computes."""

    def __init__(self, context: ModelContext) -> None:
        if context.device_id >= torch.cuda.device_count():
            raise NoGpu(f"PyTorch sees no GPU {context.device_id}; install its CUDA build")
        self.torch_device = torch.device("cuda", context.device_id)
        self.capturing = threading.Lock()
        """It is held during a graph capture, which most CUDA calls from other threads would invalidate."""
        torch.cuda.set_device(self.torch_device)
        self._copies, self._captures = torch.cuda.Stream(self.torch_device), torch.cuda.Stream(self.torch_device)
        # Graphs can share their memory, because each one's outputs are copied out before another runs.
        self._pool = torch.cuda.graph_pool_handle()

    def upload(self, spec: ModelSpec, requests: Sequence[Request]) -> Tensors:
        torch.cuda.set_device(self.torch_device)  # The current device is set per thread.
        with self.capturing, torch.cuda.stream(self._copies):
            staged = {name: _from_numpy(array) for name, array in join(spec, requests, _pinned).items()}
            tensors = {
                n: t.to(self.torch_device, non_blocking=True) if torch.is_tensor(t) else t for n, t in staged.items()
            }
            self._copies.synchronize()
        return tensors

    def download(self, tensors: Tensors) -> dict[str, Array]:
        # PyTorch pins the target of such a copy by itself.
        copies = {name: t.to("cpu", non_blocking=True) if torch.is_tensor(t) else t for name, t in tensors.items()}
        self.wait()
        return super().download(copies)

    def wait(self) -> None:
        torch.cuda.current_stream(self.torch_device).synchronize()

    def capture(self, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Callable[[], Tensors]:
        """Returns a function that repeats `run` on whatever `inputs` then hold, in one launch."""
        graph, side = torch.cuda.CUDAGraph(), self._captures
        with self.capturing:
            self.wait()
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_RUNS):
                    run(inputs)
            side.synchronize()
            with torch.cuda.graph(graph, self._pool, side):
                outputs = run(inputs)

        def replay() -> Tensors:
            graph.replay()
            return outputs

        return replay

    def is_healthy(self) -> bool:
        """Returns False after a fatal error, such as an illegal address, which fails every later CUDA call."""
        try:
            self.wait()
        except RuntimeError:
            return False
        return True


def _pinned(size_bytes: int) -> Array:
    """Returns a buffer from PyTorch's pool of pinned memory. Dropping the array frees it for reuse."""
    buffer: Array = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True).numpy()
    return buffer


def _from_numpy(array: Array) -> Any:
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return array if array.dtype == np.object_ else torch.from_numpy(array)


def _to_numpy(tensor: Any) -> Any:
    if not torch.is_tensor(tensor):
        return tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(DTYPES["BF16"])
    return tensor.numpy(force=True)
