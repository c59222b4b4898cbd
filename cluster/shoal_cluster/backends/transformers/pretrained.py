"""What the three kinds of pretrained model have in common."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Model
from shoal_cluster.backends.transformers.tasks import is_trusted
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.tensors import Array

MAX_CHARACTERS_PER_TOKEN = 100
"""Text is measured by this before it is tokenised, which would hold up the other requests if it were huge."""


class Pretrained(Model):
    """A model that one of Hugging Face's libraries loads."""

    batch_size = 64

    def __init__(self, folder: Path, context: ModelContext) -> None:
        self.device = f"cuda:{context.device_id}" if context.kind == "GPU" else "cpu"
        self.dtype = torch.float32 if self.device == "cpu" else "auto"
        self.is_trusted = is_trusted(context.parameters)
        self.parameters: Mapping[str, str] = {}
        """What its files add to the parameters of its config."""

    @abc.abstractmethod
    def tensors(self) -> str:
        """Returns the inputs and outputs of its config."""


def require_vocabulary(tokenizer: Any) -> None:
    """The library makes up an empty one for files that lack it, and every word is then the unknown token."""
    if len(tokenizer) <= len(set(tokenizer.all_special_ids) | tokenizer.added_tokens_decoder.keys()):
        raise ConfigError("its tokenizer has no vocabulary; save the tokenizer into the model's folder")


def tensor(kind: str, name: str, datatype: str, size: int = 1, *, optional: bool = False) -> str:
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {size} {"optional: true" * optional} }}\n'


def texts(strings: Array) -> list[str]:
    try:
        return [string.decode() for string in strings.flat]
    except UnicodeDecodeError:
        raise InvalidRequest("the text is not UTF-8") from None
