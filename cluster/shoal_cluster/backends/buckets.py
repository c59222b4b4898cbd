"""Replays a captured CUDA graph for each size of batch, since launching kernels one by one dominates small ones."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch

from shoal_cluster.backends.device import Tensors
from shoal_cluster.config.spec import ModelSpec

Replay: TypeAlias = Callable[[], Tensors]
MAX_GRAPHS = 64
_log = logging.getLogger(__name__)


class Buckets:
    """A graph has fixed shapes, so a batch runs in the smallest that holds it, and the spare rows are dropped."""

    def __init__(
        self, spec: ModelSpec, run: Callable[[Tensors], Tensors], capture: Callable[[Tensors], Replay]
    ) -> None:
        self._name = spec.name
        self._run = run
        self._capture = capture
        self._graphs: dict[Hashable, tuple[Tensors, Replay]] = {}
        self._room = MAX_GRAPHS
        largest = 0 if spec.ragged or spec.scattered or spec.config.batch_input else spec.max_batch_size
        listed = {graph.batch_size for graph in spec.config.optimization.cuda.graph_spec}
        doubling = {largest, *(2**power for power in range(largest.bit_length()))}
        self._sizes = sorted(size for size in listed or doubling if 0 < size <= largest)

    def __call__(self, inputs: Tensors) -> Tensors:
        """The outputs last until the next call."""
        if not inputs or not all(map(torch.is_tensor, inputs.values())):
            return self._run(inputs)
        if not self._sizes:
            return self._replay(inputs, {name: tensor.shape for name, tensor in inputs.items()}, ...)
        rows = len(next(iter(inputs.values())))
        if (size := next((size for size in self._sizes if size >= rows), None)) is None:
            return self._run(inputs)
        return self._replay(inputs, {name: (size, *tensor.shape[1:]) for name, tensor in inputs.items()}, slice(rows))

    def _replay(self, inputs: Tensors, shapes: dict[str, tuple[int, ...]], used: object) -> Tensors:
        key = frozenset(shapes.items())
        if key not in self._graphs and self._room:
            self._run(inputs)  # What the model refuses is the request's fault, and not the capture's.
            self._add(key, {name: _filled(inputs[name], shape) for name, shape in shapes.items()})
        if key not in self._graphs:
            return self._run(inputs)
        fixed, replay = self._graphs[key]
        for name, tensor in inputs.items():
            fixed[name][used] = tensor
        return {name: tensor[used] for name, tensor in replay().items()}

    def _add(self, key: Hashable, fixed: Tensors) -> None:
        try:
            self._graphs[key] = fixed, self._capture(fixed)
            self._room -= 1
        except Exception as error:
            self._room = 0
            _log.warning("model %r cannot be captured as a CUDA graph, and runs without: %r", self._name, error)


def _filled(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Spare rows repeat real ones, since zeros may be a fatal index."""
    if tensor.shape == shape:
        return tensor.clone()
    return tensor[torch.arange(shape[0], device=tensor.device) % len(tensor)]
