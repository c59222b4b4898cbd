"""Reads TensorFlow Serving's model config file and batching parameters file."""

import logging
import os
import posixpath
from typing import TypeVar

from google.protobuf.message import Message

from shoal_cluster.config.backends import backend_names
from shoal_cluster.config.document import Document
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import absolute, is_url, read_file
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.serving_pb2 import BatchingParameters, ListedModel, ServerConfig

M = TypeVar("M", bound=Message)

_DEFAULT_MAX_BATCH_SIZE = 1000
_DEFAULT_ENQUEUED_BATCHES = 10
_ONLY_TUNING = ("num_batch_threads", "thread_pool_name", "allowed_batch_sizes", "pad_variable_length_inputs")
_log = logging.getLogger(__name__)


def read_list(settings: Settings) -> list[ListedModel]:
    """Returns the listed models, or raises ConfigError. A config file overrides --model-base-path."""
    if settings.model_config_file:
        return checked_models(_read(settings.model_config_file, ServerConfig()))
    if not settings.model_base_path:
        return []
    model = ListedModel(name=settings.model_name, base_path=absolute(settings.model_base_path), model_type="TENSORFLOW")
    return checked_models(ServerConfig(model_config_list={"config": [model]}))


def checked_models(config: ServerConfig) -> list[ListedModel]:
    if not config.HasField("model_config_list"):
        raise ConfigError("the config has no model_config_list; add one, which may be empty")
    models: dict[str, ListedModel] = {}
    for model in config.model_config_list.config:
        what = f"model {model.name!r}"
        if model.model_type == ListedModel.TENSORFLOW:
            model.model_platform = model.model_platform or "tensorflow"
        if not model.name or "/" in model.name or model.name.startswith(".") or not model.name.isprintable():
            raise ConfigError(f"{model.name!r} cannot name a model; give it a name without slashes or a leading dot")
        if model.name in models:
            raise ConfigError(f"{what} is listed twice; remove one")
        if not os.path.isabs(model.base_path) and not is_url(model.base_path):
            raise ConfigError(f"{what} has the base_path {model.base_path!r}; use an absolute path or a URL")
        if model.model_platform not in backend_names():
            raise ConfigError(f'{what} needs model_platform: "tensorflow", or another of {backend_names()}')
        model.base_path = absolute(model.base_path)
        models[model.name] = model
    for model in models.values():
        if model.HasField("logging_config"):
            _log.warning("model %r: logging_config has no effect in Shoal", model.name)
    return list(models.values())


def copy_version_policy(model: ListedModel, config: ModelConfig) -> None:
    """Copies TensorFlow Serving's version policy to Triton's, which differs only in its field numbers."""
    ((choice, policy),) = model.model_version_policy.ListFields()
    config.ClearField("version_policy")
    getattr(config.version_policy, choice.name).SetInParent()
    getattr(config.version_policy, choice.name).MergeFromString(policy.SerializeToString())


def read_batching(path: str) -> ModelConfig:
    """Returns the config fields for a --batching-parameters-file, or for its defaults if `path` is empty."""
    parameters = _read(path, BatchingParameters()) if path else BatchingParameters()
    for field, _ in parameters.ListFields():
        if field.name in _ONLY_TUNING:
            _log.warning("%s: %s has no effect in Shoal", path, field.name)
    rows = parameters.max_batch_size.value or _DEFAULT_MAX_BATCH_SIZE
    queued = rows * (parameters.max_enqueued_batches.value or _DEFAULT_ENQUEUED_BATCHES)
    if parameters.enable_large_batch_splitting.value:
        rows = parameters.max_execution_batch_size.value or rows
    try:
        batching = {
            "max_queue_delay_microseconds": parameters.batch_timeout_micros.value,
            "default_queue_policy": {"max_queue_size": min(queued, 2**31)},
        }
        return ModelConfig(max_batch_size=rows, dynamic_batching=batching)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}; use sizes and times above 0") from None


def _read(path: str, message: M) -> M:
    return Document.from_file("", path, read_file(*posixpath.split(absolute(path)))).parse_into(message)
