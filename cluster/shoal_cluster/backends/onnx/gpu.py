"""Runs an ONNX Runtime session on tensors that are already on the GPU. PyTorch owns that memory."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime
import torch

from shoal_cluster.backends.buckets import Buckets, Replay
from shoal_cluster.backends.device import Gpu, Tensors
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.tensors import Array

_NO_GRAPH = -1
_RUNS_TO_CAPTURE = 3


class BoundSession:
    """An ONNX Runtime session whose inputs are bound to PyTorch tensors on a GPU."""

    def __init__(self, session: Any, spec: ModelSpec, gpu: Gpu, *, graphs: bool) -> None:
        self.gpu = gpu
        self._session = session
        self._outputs = list(spec.outputs | spec.state_outputs)
        self._graph_ids = itertools.count(1)
        self._run = Buckets(spec, self._run_without_graph, self._capture) if graphs else self._run_without_graph

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Mapping[str, Array]:
        produced = self._run(inputs)
        return self.gpu.download({name: produced[name] for name in outputs})

    def _run_without_graph(self, inputs: Tensors) -> Tensors:
        binding = self._bind(inputs)
        for name in self._outputs:
            binding.bind_output(name, "cpu")
        self._launch(binding, _NO_GRAPH)
        return dict(zip(self._outputs, binding.copy_outputs_to_cpu(), strict=True))

    def _capture(self, inputs: Tensors) -> Replay:
        """Captures a graph by running under a new graph ID. The bound tensors must keep their addresses afterwards."""
        outputs = {
            name: torch.from_numpy(array).to(self.gpu.torch_device)
            for name, array in self._run_without_graph(inputs).items()
        }
        binding, graph_id = self._bind(inputs), next(self._graph_ids)
        for name, tensor in outputs.items():
            binding.bind_output(name, *_binding_arguments(tensor))

        def replay() -> Tensors:
            self._launch(binding, graph_id)
            return outputs

        with self.gpu.capturing:
            for _ in range(_RUNS_TO_CAPTURE):
                replay()
        return replay

    def _bind(self, inputs: Tensors) -> Any:
        binding = self._session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, *_binding_arguments(tensor))
        return binding

    def _launch(self, binding: Any, graph_id: int) -> None:
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self.gpu.wait()  # ONNX Runtime has a stream of its own.
        self._session.run_with_iobinding(binding, options)


def _binding_arguments(tensor: Any) -> tuple[object, ...]:
    element_type = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    return tensor.device.type, tensor.device.index or 0, element_type, tuple(tensor.shape), tensor.data_ptr()
