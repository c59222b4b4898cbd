"""Runs an encoder's network on OpenVINO, in place of PyTorch. The library still does all that comes before and after.

The network is traced on one call, so it may be wrong for others. It is used only if it gives PyTorch's outputs for the
calls of a probe, and only for calls like those.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.core.tensors import Array

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Importing it reports usage to its makers.

_TOLERANCE = 1e-4
_LEAST_COSINE = 0.95
_INT8_GROUP = 64  # So many activations share a scale. Larger groups are faster, and less exact.


class Unfit(Exception):
    """Says why a network cannot run on OpenVINO."""


class NetworkCall(NamedTuple):
    """One call of a network, with PyTorch's output."""

    tensors: dict[str, Any]
    options: dict[str, Any]
    output: Any

    @classmethod
    def of(cls, arguments: dict[str, Any], output: Any = None) -> "NetworkCall":
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        return cls(tensors, {name: value for name, value in arguments.items() if name not in tensors}, output)


class Converted:
    """Stands in for a network's `forward`."""

    def __init__(
        self, network: Any, calls: Sequence[NetworkCall], precision: str, identity: object, context: ModelContext
    ) -> None:
        """The first of `calls` is traced. `identity` differs for other weights. Raises Unfit or a library's error."""
        import openvino

        core = openvino.Core()
        if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise Unfit("this processor has no instructions for bf16")
        self._example = example = calls[0]
        self._outputs = [name for name in example.output if name != "past_key_values"]
        if not all(torch.is_tensor(example.output[name]) for name in self._outputs):
            raise Unfit("it gives more than tensors")
        self._original = network.forward
        self._threads = context.threads
        self._vocabulary = getattr(network.config, "vocab_size", 0)
        self._longest = max(call.tensors["input_ids"].shape[1] if "input_ids" in call.tensors else 0 for call in calls)
        is_int8 = precision == "int8"
        if context.cache:
            versions = [metadata.version(name) for name in ("openvino", "torch", "transformers")]
            key = identity, versions, type(network).__name__, [*example.tensors], repr(example.options), is_int8
            self._files = context.cache.derived(key, lambda folder: _save(self._convert(network, is_int8), folder))
            model = core.read_model(self._files.folder / "model.xml")
        else:
            model = self._convert(network, is_int8)
        properties = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP * is_int8,
            "INFERENCE_NUM_THREADS": context.threads,
            "ENABLE_CPU_PINNING": False,  # Several instances would all take the first cores.
        }
        self._request = core.compile_model(model, "CPU", properties).create_infer_request()
        self.cosine = self._compare(list(filter(self._is_like_the_probe, calls)), is_exact=precision == "fp32")
        """How well its outputs agree with PyTorch's in 32 bits."""

    def __call__(self, *positional: Any, **arguments: Any) -> Any:
        if not positional and self._is_like_the_probe(call := NetworkCall.of(arguments)):
            outputs = zip(self._outputs, map(torch.from_numpy, self._run(call)), strict=True)
            return type(self._example.output)(**dict(outputs))
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            return self._original(*positional, **arguments)
        finally:
            torch.set_num_threads(threads)

    def _is_like_the_probe(self, call: NetworkCall) -> bool:
        example = self._example
        if call.tensors.keys() != example.tensors.keys() or call.options != example.options:
            return False
        if (tokens := call.tensors.get("input_ids")) is None:
            return all(tensor.shape[1:] == example.tensors[name].shape[1:] for name, tensor in call.tensors.items())
        # For a token that has no embedding, OpenVINO would take zeros where PyTorch raises.
        return bool(0 < tokens.shape[1] <= self._longest and tokens.max() < self._vocabulary)

    def _run(self, call: NetworkCall) -> tuple[Array, ...]:
        arrays = [call.tensors[name].numpy() for name in self._example.tensors]
        return tuple(self._request.infer(arrays).to_tuple())

    def _convert(self, network: Any, is_int8: bool) -> Any:
        import openvino

        def forward(*tensors: Any) -> tuple[Any, ...]:
            output = self._original(**dict(zip(self._example.tensors, tensors, strict=True)), **self._example.options)
            return tuple(output[name] for name in self._outputs)

        example = tuple(tensor.clone() for tensor in self._example.tensors.values())
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # The comparison shows what tracing has missed.
            model = openvino.convert_model(_Positional(network, forward).eval(), example_input=example)
        if is_int8:
            import nncf

            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
        return model

    def _compare(self, calls: Sequence[NetworkCall], *, is_exact: bool) -> float:
        ours, theirs = [], []
        for call in calls:
            pairs = zip(self._outputs, self._run(call), strict=True)
            for index, (name, array) in enumerate(pairs):
                actual, expected = _unpadded(array, call), _unpadded(call.output[name].detach().numpy(), call)
                if not np.isfinite(expected).all():  # It comes of weights that the files lack, so nothing reads it.
                    continue
                if is_exact and not np.allclose(actual, expected, _TOLERANCE, _TOLERANCE * np.abs(expected).max()):
                    raise Unfit(f"its {name} differs from PyTorch's by up to {np.abs(actual - expected).max():.2g}")
                if not index:
                    ours.append(actual)
                    theirs.append(expected)
        first, second = (np.concatenate(arrays).astype(np.float64) for arrays in (ours, theirs))
        cosine = float(first @ second / np.linalg.norm(first) / np.linalg.norm(second))
        if not cosine >= _LEAST_COSINE:
            raise Unfit(f"its outputs have a cosine of only {cosine:.3f} with those in 32 bits")
        return cosine


class _Positional(torch.nn.Module):  # type: ignore[misc]
    """A network in the form that can be traced, with tensors alone as its arguments and its results."""

    def __init__(self, network: Any, forward: Callable[..., tuple[Any, ...]]) -> None:
        super().__init__()
        self.network = network
        self._forward = forward

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return self._forward(*tensors)


def _save(model: Any, folder: Path) -> None:
    import openvino

    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _unpadded(array: Array, call: NetworkCall) -> Array:
    """Returns an output's values, flat, without those of padding."""
    mask = call.tensors.get("attention_mask")
    is_by_token = mask is not None and array.ndim == 3 and array.shape[:2] == mask.shape
    return (array[mask.numpy() > 0] if mask is not None and is_by_token else array).ravel()
