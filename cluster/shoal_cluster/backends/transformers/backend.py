"""Finds out what kind of model a folder holds, and describes its tensors."""

import json
import logging
from pathlib import Path

import torch
import transformers
from google.protobuf import text_format

from shoal_cluster.backends.base import Backend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.python.backend import ModelBackend
from shoal_cluster.backends.python.streaming import StreamingBackend
from shoal_cluster.backends.transformers.encoders import Embedder, Reranker
from shoal_cluster.backends.transformers.generation import TextGenerator
from shoal_cluster.backends.transformers.pretrained import Pretrained
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import hub
from shoal_protos.model_config_pb2 import ModelConfig

_TASKS: dict[str, type[Pretrained]] = {"embedding": Embedder, "reranking": Reranker, "generation": TextGenerator}
_BATCHING = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"


class _PretrainedBackend(ModelBackend):
    """Runs a model that is loaded already, as its config depends on what it holds."""

    own_state = OwnState.NONE

    def __init__(self, config: ModelConfig, context: ModelContext, model: Pretrained) -> None:
        super().__init__(config, context, type(model))
        self._pretrained = model

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        super().complete(config, default_max_batch_size)
        if not config.input and not config.output:
            text_format.Merge(self._pretrained.tensors(), config)
        config.max_batch_size = config.max_batch_size or self._pretrained.batch_size
        if not config.WhichOneof("scheduling_choice"):
            text_format.Merge(_BATCHING, config)

    def make_model(self) -> Pretrained:
        return self._pretrained


class _GeneratingBackend(_PretrainedBackend, StreamingBackend):
    """The same for a model that streams."""


def open_backend(config: ModelConfig, context: ModelContext) -> Backend:
    if context.kind == "GPU" and not torch.cuda.is_available():
        raise NoGpu("this build of PyTorch cannot use the GPU; install one with CUDA")
    torch.set_num_threads(context.threads)
    for library in ("httpx", "httpx2", "sentence_transformers"):
        logging.getLogger(library).setLevel(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    trusted = context.parameters.get("trust_remote_code", "").strip().lower() == "true"
    source = context.parameters.get("model", "").strip()
    folder = hub.fetch(source, with_code=trusted) if source else context.directory
    if (task := context.parameters.get("task", "").strip() or _task_of(folder)) not in _TASKS:
        raise ConfigError(f"cannot serve {task!r}; set the parameter 'task' to one of {', '.join(_TASKS)} if it is one")
    device = f"cuda:{context.device_id}" if context.kind == "GPU" else "cpu"
    try:
        model = _TASKS[task](str(folder), device, trusted)
    except (OSError, ValueError) as error:
        hint = "; if you trust its code, set the parameter trust_remote_code" * ("trust_remote_code" in str(error))
        raise ConfigError(f"the model cannot be opened{hint}: {' '.join(str(error).split())[:400]}") from None
    return (_GeneratingBackend if task == "generation" else _PretrainedBackend)(config, context, model)


def _task_of(folder: Path) -> str:
    """Returns the name of the architecture if it is for another task."""
    described = json.loads((folder / "config.json").read_bytes())
    architecture: str = (described.get("architectures") or ["Model"])[0]
    if architecture.endswith("ForSequenceClassification") and len(described.get("id2label", ())) == 1:
        return "reranking"
    if (folder / "modules.json").exists():
        return "embedding"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "generation"
    return "embedding" if architecture.endswith(("Model", "ForMaskedLM")) else architecture
