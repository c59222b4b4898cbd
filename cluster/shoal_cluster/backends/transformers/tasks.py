"""Finds out what a model is for, from its config and its small files."""

import json
import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import msgspec

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Precision
from shoal_cluster.repository import hub
from shoal_protos.model_config_pb2 import ModelConfig

_GENERATED = dict.fromkeys(["text_output", "finish_reason", "prompt_tokens", "completion_tokens"], 1)
TASKS: dict[str, dict[str, int | None]] = {
    "embedding": {"embedding": None, "prompt_tokens": 1},
    "reranking": {"score": 1, "relevance_score": 1, "prompt_tokens": 1},
    "generation": {**_GENERATED},
    "text2text-generation": {**_GENERATED},
    "text-classification": {"label": None, "score": None},
    "token-classification": {"entities": 1},
    "image-classification": {"label": None, "score": None},
    "automatic-speech-recognition": {"text_output": 1, "duration": 1, "segments": 1},
}
"""The outputs of each task, with their sizes where every model has the same."""
_BY_HEAD = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForCTC": "automatic-speech-recognition",
}
_BY_MODEL_TYPE = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}
_DECODERS = ("ForCausalLM", "LMHeadModel")
WEIGHTS = ("*.safetensors", "*.bin")
_VOCABULARIES = ("tokenizer.json", "*vocab*", "*.model", "*.tiktoken", "tekken.json")
_BYTE_TOKENIZERS = ("ByT5", "Canine", "Perceiver")
_LFS_POINTER = b"version https://git-lfs"


def is_trusted(parameters: Mapping[str, str]) -> bool:
    return parameters.get("trust_remote_code", "").strip().lower() == "true"


def precision_of(context: ModelContext) -> str:
    if (precision := context.parameters.get("precision", "fp32").strip().lower()) not in get_args(Precision):
        raise ConfigError(f"parameter 'precision' is {precision!r}; use one of {', '.join(get_args(Precision))}")
    return precision


def folder_of(context: ModelContext) -> Path:
    source = context.parameters.get("model", "").strip()
    return hub.fetch(source, with_code=is_trusted(context.parameters)) if source else context.directory


def task_of(folder: Path, context: ModelContext) -> str:
    """Raises ConfigError for a model that the libraries would open but run wrongly."""
    _require_files(folder)
    if (task := _task_in(folder, context)) != "image-classification":
        _require_tokenizer(folder)
    return task


def _task_in(folder: Path, context: ModelContext) -> str:
    config = read_json(folder / "config.json")
    architecture: str = (config.get("architectures") or ["Model"])[0]
    model_type = read_json(folder / "config_sentence_transformers.json").get("model_type")
    if model_type and model_type not in _BY_MODEL_TYPE:
        raise ConfigError(f"it is a {model_type}, which gives no dense vector for a text; serve it as a Python model")
    has_one_score = architecture.endswith("ForSequenceClassification") and len(config.get("id2label", ())) == 1
    if task := named_task(context):
        if task == "reranking" and not (
            has_one_score or model_type == "CrossEncoder" or architecture.endswith(_DECODERS)
        ):
            raise ConfigError(f"it is a {architecture} with no head that gives one score, so it cannot rerank")
        if task == "generation" and not architecture.endswith(_DECODERS) and not _may_decode(config):
            raise ConfigError(f"it is a {architecture} and no decoder, so it cannot generate")
        return task
    if model_type:
        return _BY_MODEL_TYPE[model_type]
    if has_one_score:
        return "reranking"
    if (folder / "modules.json").exists():
        return "embedding"
    if architecture.endswith(_DECODERS):
        return "generation"
    if by_head := next((task for head, task in _BY_HEAD.items() if architecture.endswith(head)), ""):
        return by_head
    if architecture.endswith("ForConditionalGeneration") and config.get("is_encoder_decoder"):
        takes_sound = "sampling_rate" in read_json(folder / "preprocessor_config.json") or "num_mel_bins" in config
        return "automatic-speech-recognition" if takes_sound else "text2text-generation"
    if architecture in ("MarianMTModel", "EncoderDecoderModel"):
        return "text2text-generation"
    if architecture.endswith(("Model", "ForMaskedLM")):
        return "embedding"
    raise ConfigError(
        f"cannot serve a {architecture}; set the parameter 'task' to one of {', '.join(TASKS)} if it is one"
    )


def require_outputs(config: ModelConfig, sizes: Mapping[str, int | None]) -> None:
    """`sizes` has the model's outputs, each with its number of values if that is known."""
    for tensor in config.output:
        if tensor.name not in sizes:
            raise ConfigError(f"it has no output {tensor.name!r}; use {', '.join(sizes)}")
        if (size := sizes[tensor.name]) and math.prod(tensor.dims) not in (-1, size):
            raise ConfigError(f"its output {tensor.name!r} has {size} values; correct the dims")


def _may_decode(config: Mapping[str, Any]) -> bool:
    """A bare decoder can generate if its head is tied to its embeddings, which only its weights show."""
    if not find_spec("transformers"):  # Only the nodes that serve the model need it.
        return True
    from transformers.models.auto import modeling_auto as known  # It takes seconds, and few configs need it.

    kind = config.get("model_type")
    is_encoder = kind in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    return "auto_map" in config or (kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder)


def _require_files(folder: Path) -> None:
    weights = [path for pattern in WEIGHTS for path in folder.rglob(pattern)]
    if not weights:
        raise ConfigError("its folder has no weights; save both the model and its tokenizer there")
    if all(map(_is_lfs_pointer, weights)):
        raise ConfigError(f"{weights[0].name} is only a Git LFS pointer; run git lfs pull")
    for module in read_json(folder / "modules.json", list[dict[str, Any]]):
        config = Path(module.get("path", ""), "config.json")
        if module.get("type", "").endswith(("Pooling", "Dense")) and not (folder / config).exists():
            raise ConfigError(f"its folder lacks {config}, which modules.json calls for; copy the whole model")
    if read_json(folder / "generation_config.json").get("token_healing"):
        raise ConfigError("token_healing changes the prompt, which a stream cannot; remove it from the config")


def _require_tokenizer(folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer_config.json")
    is_bytewise = str(tokenizer.get("tokenizer_class")).startswith(_BYTE_TOKENIZERS)
    has_vocabulary = any(path for pattern in _VOCABULARIES for path in folder.rglob(pattern))
    if not (has_vocabulary or is_bytewise or "auto_map" in tokenizer):
        raise ConfigError("its folder has no tokenizer with a vocabulary; save both the model and its tokenizer there")


def named_task(context: ModelContext) -> str:
    if (task := context.parameters.get("task", "").strip()) and task not in TASKS:
        raise ConfigError(f"parameter 'task' is {task!r}; use one of {', '.join(TASKS)}")
    return task


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def read_json(path: Path, kind: Any = dict[str, Any]) -> Any:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind) if path.exists() else kind()
    except ValueError as error:
        raise ConfigError(f"{path.name} is not the JSON that the library writes: {error}") from None
