"""Opens a model of one of Hugging Face's libraries, and completes its config."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from google.protobuf import text_format

from shoal_cluster.backends.base import Backend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.python.backend import ModelBackend
from shoal_cluster.backends.python.streaming import StreamingBackend
from shoal_cluster.backends.transformers.encoders import Embedder, Reranker
from shoal_cluster.backends.transformers.generation import TextGenerator, adapt, open_decoder
from shoal_cluster.backends.transformers.pipelines import ImageClassifier, TextClassifier, TokenClassifier, Transcriber
from shoal_cluster.backends.transformers.pretrained import Pretrained
from shoal_cluster.backends.transformers.sampling import refuse_settings_among
from shoal_cluster.backends.transformers.tasks import folder_of, precision_of, require_outputs, task_of
from shoal_cluster.backends.transformers.text_to_text import TextToText
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.repository.listing import list_files
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_protos.model_config_pb2 import ModelConfig

_MODELS: dict[str, type[Pretrained]] = {
    "embedding": Embedder,
    "reranking": Reranker,
    "generation": TextGenerator,
    "text2text-generation": TextToText,
    **{kind.task: kind for kind in (TextClassifier, TokenClassifier, ImageClassifier, Transcriber)},
}
_BATCHING = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
_log = logging.getLogger(__name__)


class _PretrainedBackend(ModelBackend):
    """Runs a model that is loaded already, as its config depends on what it holds."""

    own_state = OwnState.NONE

    def __init__(self, config: ModelConfig, context: ModelContext, model: Pretrained) -> None:
        super().__init__(config, context, type(model))
        self._pretrained = model

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        super().complete(config, default_max_batch_size)
        own = text_format.Parse(self._pretrained.tensors(), ModelConfig())
        listed = {tensor.name for tensor in config.input} | {tensor.name for tensor in config.output}
        config.input.extend(tensor for tensor in own.input if tensor.name not in listed)
        config.output.extend(tensor for tensor in own.output if tensor.name not in listed)
        for name, value in self._pretrained.parameters.items():
            config.parameters[name].string_value = value
        config.max_batch_size = config.max_batch_size or self._pretrained.batch_size
        if not config.WhichOneof("scheduling_choice"):
            text_format.Merge(_BATCHING, config)

    def make_model(self) -> Pretrained:
        return self._pretrained


class _GeneratingBackend(_PretrainedBackend, StreamingBackend):
    """The same for a model that streams."""

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        assert isinstance(self._pretrained, TextGenerator)
        self._pretrained.max_wait_s = BatchPolicy.of(spec).max_wait_s


class _TextToTextBackend(_PretrainedBackend):
    """The same for a model that has settings, and would not see those among a request's parameters."""

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        results = list(super().run(requests, execution))
        for index, request in enumerate(requests):
            try:
                refuse_settings_among(request.parameters or ())
            except InvalidRequest as error:
                results[index] = Failure.of(error)
        return results


_BACKENDS = {"generation": _GeneratingBackend, "text2text-generation": _TextToTextBackend}


def open_backend(config: ModelConfig, context: ModelContext) -> Backend:
    if context.kind == "GPU" and not torch.cuda.is_available():
        raise NoGpu("this build of PyTorch cannot use the GPU; install one with CUDA")
    torch.set_num_threads(context.threads)
    folder = folder_of(context)
    task = task_of(folder, context)
    files = list_files(str(folder))
    model = _open_model(config, task, folder, context)
    # What is converted is cached under the files' identity, which is that of other weights if they have just changed.
    if runtime := model.speed_up(folder, context if list_files(str(folder)) == files else replace(context, cache=None)):
        model.parameters = {**model.parameters, "runs_on": runtime}
    if precision_of(context) != "fp32" and (context.kind == "GPU" or not runtime):
        _log.warning("model %r ignores its precision, which is for encoders on the CPU", context.name)
    return _BACKENDS.get(task, _PretrainedBackend)(config, context, model)


def try_opening(config: ModelConfig, task: str, folder: Path, context: ModelContext) -> None:
    """Raises what a load would. A decoder keeps its files' type, so that they are only mapped."""
    transformers.utils.logging.set_verbosity_error()
    if task == "generation":
        with _opening():
            tokenizer, model = open_decoder(folder, "auto", is_trusted=False)
            adapt(model, tokenizer, 0)
    else:
        _open_model(config, task, folder, context)


def _open_model(config: ModelConfig, task: str, folder: Path, context: ModelContext) -> Pretrained:
    with _opening():
        model = _MODELS[task](folder, context)
    own = text_format.Parse(model.tensors(), ModelConfig())
    require_outputs(config, {tensor.name: tensor.dims[0] for tensor in own.output})
    return model


@contextlib.contextmanager
def _opening() -> Iterator[None]:
    for library in ("httpx", "httpx2", "sentence_transformers"):
        logging.getLogger(library).setLevel(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except (ConfigError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The libraries have no common class for a file that they cannot use.
        hint = "; if you trust its code, set the parameter trust_remote_code" * ("trust_remote_code" in str(error))
        raise ConfigError(f"the model cannot be opened{hint}: {' '.join(str(error).split())[:400]}") from error
