"""Replays a CUDA graph for each batch size, because kernel launches take most of a small batch's time."""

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
    """A model's CUDA graphs, one for each bucket of batch sizes and set of input shapes.

    A graph has fixed shapes, so a batch runs in the smallest graph that holds it, and the spare rows are dropped.
    """

    def __init__(
        self, spec: ModelSpec, run: Callable[[Tensors], Tensors], capture: Callable[[Tensors], Replay]
    ) -> None:
        self._name = spec.name
        self._run = run
        self._capture = capture
        self._graphs: dict[Hashable, tuple[Tensors, Replay]] = {}
        self._captures_left = MAX_GRAPHS
        largest = 0 if spec.ragged or spec.scattered or spec.config.batch_input else spec.max_batch_size
        listed = {graph.batch_size for graph in spec.config.optimization.cuda.graph_spec}
        doubling = {largest, *(2**power for power in range(largest.bit_length()))}
        self._sizes = sorted(size for size in listed or doubling if 0 < size <= largest)

    def __call__(self, inputs: Tensors) -> Tensors:
        """Runs a batch. The next call may overwrite the returned tensors."""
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
        if key not in self._graphs and self._captures_left:
            self._run(inputs)  # Bad input must raise here, or it would count as a failed capture.
            self._add(key, {name: _padded_copy(inputs[name], shape) for name, shape in shapes.items()})
        if key not in self._graphs:
            return self._run(inputs)
        fixed, replay = self._graphs[key]
        for name, tensor in inputs.items():
            fixed[name][used] = tensor
        return {name: tensor[used] for name, tensor in replay().items()}

    def _add(self, key: Hashable, fixed: Tensors) -> None:
        try:
            self._graphs[key] = fixed, self._capture(fixed)
            self._captures_left -= 1
        except Exception as error:
            self._captures_left = 0
            _log.warning("model %r cannot be captured as a CUDA graph, and runs without: %r", self._name, error)


def _padded_copy(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Returns a copy with `shape`. Spare rows repeat real ones, because a zero could be an invalid index."""
    if tensor.shape == shape:
        return tensor.clone()
    return tensor[torch.arange(shape[0], device=tensor.device) % len(tensor)]
