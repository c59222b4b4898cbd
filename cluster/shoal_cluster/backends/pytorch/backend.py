"""Runs TorchScript and `torch.export` files with PyTorch."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from shoal_cluster.backends.base import ArrayBackend, ModelContext, OwnState
from shoal_cluster.backends.buckets import Buckets
from shoal_cluster.backends.completion import complete_config, keeps_rows_in_trial
from shoal_cluster.backends.device import Device, Gpu, Tensors
from shoal_cluster.backends.pytorch.files import Exported, TorchScript
from shoal_cluster.backends.pytorch.signature import NEEDS_TENSORS, input_names, require_shapes
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import Array
from shoal_protos.model_config_pb2 import ModelConfig

_log = logging.getLogger(__name__)


class TorchBackend(ArrayBackend):
    """The backend that runs a PyTorch model file on the CPU or on one GPU."""

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        torch.set_num_threads(context.whole_number("INTRA_OP_THREAD_COUNT") or context.threads)
        self.stages_ahead = self.has_readiness_check = context.kind == "GPU"
        self._device = Gpu(context) if context.kind == "GPU" else Device(context)
        path = context.directory / config.default_model_filename
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch's warnings concern the export, not serving.
                # Under KIND_MODEL, the file says where its weights go.
                where = None if context.kind == "MODEL" else self._device.torch_device
                self._model = Exported(path, where or {}) if path.suffix == ".pt2" else TorchScript(path, where)
        except Exception as error:  # PyTorch's exceptions have no common base class.
            raise ConfigError(
                f"PyTorch cannot open {path}; write model.pt with torch.jit.save, "
                f"or model.pt2 with torch.export.save: {error}"
            ) from None

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        if isinstance(model := self._model, Exported):
            complete_config(
                config, model.inputs, model.outputs, default_max_batch_size, partial(self._keeps_rows, model)
            )

    def _keeps_rows(self, model: Exported) -> bool:
        def run(arrays: dict[str, Array]) -> list[Array]:
            tensors = {name: torch.from_numpy(array).to(self._device.torch_device) for name, array in arrays.items()}
            with torch.inference_mode():
                return [output.cpu().numpy() for output in model(tensors).values()]

        if not model.has_one_symbol or model.find_own_state() is OwnState.CERTAIN:  # A trial would change its buffers.
            return False
        model.bind(list(model.inputs), list(model.outputs))
        # On a GPU, an index that is out of range ends all use of the device in this process.
        return keeps_rows_in_trial(model.inputs, run, if_unknown=True, checks_indices=not isinstance(self._device, Gpu))

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        if not spec.inputs or not spec.outputs:
            raise ConfigError(NEEDS_TENSORS)
        self._model.bind(input_names(spec.config), list(spec.outputs | spec.state_outputs))
        if isinstance(self._model, Exported):
            require_shapes(spec.config, {name: tensor.shape for name, tensor in self._model.inputs.items()})
        self._run: Callable[[Tensors], Tensors] = self._model
        if spec.stateful:
            self.own_state = self._model.find_own_state()
        if isinstance(self._device, Gpu) and spec.config.optimization.cuda.graphs:
            if spec.stateful and self.own_state is not OwnState.NONE:
                # A capture runs its batch several times, and a bucket repeats rows.
                _log.warning("model %r may keep state inside itself, so it runs without CUDA graphs", spec.name)
            else:
                self._run = Buckets(spec, self._model, partial(self._device.capture, self._model))

    def stage(self, requests: Sequence[Request]) -> Tensors:
        return self._device.upload(self.spec, requests)

    def compute(self, inputs: Tensors, outputs: list[str]) -> Mapping[str, Array]:
        with torch.inference_mode():
            produced = self._run(inputs)
            return self._device.download({name: produced[name] for name in outputs})

    def is_healthy(self) -> bool:
        return self._device.is_healthy()
