"""Finds out what a model is for, from its config and its small files. `shoal check` does the same."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import context_for_check
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import hub
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision

TASKS = ("embedding", "reranking", "generation")
_BY_MODEL_TYPE = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}
_DECODERS = ("ForCausalLM", "LMHeadModel")
_FILES = {
    "weights": ("*.safetensors", "*.bin"),
    "tokenizer": ("tokenizer*", "vocab*", "*.model", "*.tiktoken"),
}


def is_trusted(parameters: Mapping[str, str]) -> bool:
    return parameters.get("trust_remote_code", "").strip().lower() == "true"


def folder_of(context: ModelContext) -> Path:
    source = context.parameters.get("model", "").strip()
    return hub.fetch(source, with_code=is_trusted(context.parameters)) if source else context.directory


def task_of(folder: Path, context: ModelContext) -> str:
    """Raises ConfigError for a model that the libraries would open but run wrongly."""
    _require_files(folder)
    config = _read(folder / "config.json")
    architecture: str = (config.get("architectures") or ["Model"])[0]
    model_type = _read(folder / "config_sentence_transformers.json").get("model_type")
    if model_type and model_type not in _BY_MODEL_TYPE:
        raise ConfigError(f"it is a {model_type}, which gives no dense vector for a text; serve it as a Python model")
    has_one_score = architecture.endswith("ForSequenceClassification") and len(config.get("id2label", ())) == 1
    if task := _named_task(context):
        if task == "reranking" and not (
            has_one_score or model_type == "CrossEncoder" or architecture.endswith(_DECODERS)
        ):
            raise ConfigError(f"it is a {architecture} with no head that gives one score, so it cannot rerank")
        return task
    if model_type:
        return _BY_MODEL_TYPE[model_type]
    if has_one_score:
        return "reranking"
    if (folder / "modules.json").exists():
        return "embedding"
    if architecture.endswith(_DECODERS):
        return "generation"
    if architecture.endswith(("Model", "ForMaskedLM")):
        return "embedding"
    raise ConfigError(
        f"cannot serve a {architecture}; set the parameter 'task' to one of {', '.join(TASKS)} if it is one"
    )


def check_revision(revision: Revision) -> list[str]:
    """Downloads nothing, so it reads the model's own files only if they are on this machine."""
    context = context_for_check(revision)
    with revision.document.blamed():
        _named_task(context)
        context.switch("truncate")
        context.whole_number("max_tokens")
        source = context.parameters.get("model", "").strip()
        if source.startswith(("/", ".", "~")) if source else not is_url(revision.location):
            task_of(folder_of(context), context)
    return []


def _require_files(folder: Path) -> None:
    for what, patterns in _FILES.items():
        if not any(path for pattern in patterns for path in folder.rglob(pattern)):
            raise ConfigError(f"its folder has no {what}; save both the model and its tokenizer there")
    if _read(folder / "generation_config.json").get("token_healing"):
        raise ConfigError("token_healing changes the prompt, which a stream cannot; remove it from the config")


def _named_task(context: ModelContext) -> str:
    if (task := context.parameters.get("task", "").strip()) and task not in TASKS:
        raise ConfigError(f"parameter 'task' is {task!r}; use one of {', '.join(TASKS)}")
    return task


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path.name} is not a JSON object: {error}") from None
