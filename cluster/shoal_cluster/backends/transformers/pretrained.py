"""What all kinds of pretrained model have in common."""

import abc
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Model
from shoal_cluster.backends.transformers.ruler import Ruler
from shoal_cluster.backends.transformers.tasks import is_trusted
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.tensors import Array


class Pretrained(Model):
    """A model that one of Hugging Face's libraries loads."""

    batch_size = 64

    def __init__(self, folder: Path, context: ModelContext) -> None:
        self.device = f"cuda:{context.device_id}" if context.kind == "GPU" else "cpu"
        self.dtype = torch.float32 if self.device == "cpu" else "auto"
        self.is_trusted = is_trusted(context.parameters)
        self._truncates = context.switch("truncate")
        self.parameters: Mapping[str, str] = {}
        """What its files add to the parameters of its config."""

    @abc.abstractmethod
    def tensors(self) -> str:
        """Returns the inputs and outputs of its config."""

    def speed_up(self, folder: Path, context: ModelContext) -> str:
        """Moves it to a faster runtime, if it has one that gives the same answers. Returns what it runs on."""
        return ""

    def may_cut(self, inputs: dict[str, Array], row: int) -> bool:
        return bool(inputs["truncate"][row].item()) if "truncate" in inputs else self._truncates

    def keep_fitting(
        self, by_row: dict[int, str], rows: list[int], ruler: Ruler, inputs: dict[str, Array]
    ) -> list[int]:
        """Measures the texts of some rows, and returns the numbers of tokens of those that it keeps.

        It shortens a huge one, and refuses and removes one that does not fit.
        """
        may_cut, counts = [self.may_cut(inputs, row) for row in rows], []
        for row, fitted in zip(rows, ruler.fit([by_row[row] for row in rows], may_cut), strict=True):
            if isinstance(fitted, InvalidRequest):
                self.refuse(row, str(fitted))
                del by_row[row]
            else:
                by_row[row] = fitted.text
                counts.append(int(min(fitted.count, ruler.limit)))
        return counts


def require_weights(model: Any, run: Callable[[], Any] | None = None) -> None:
    """The library gives random numbers for missing and misshapen weights, so what `run` gives must not need those."""
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    weights = {name: weight for part in parts for name, weight in part.named_parameters()}
    missing = [name for name, weight in weights.items() if not getattr(weight, "_is_hf_initialized", False)]
    for name in missing:
        weights[name].data.fill_(math.nan)
    if missing and (run is None or np.isnan(run()).any()):
        raise ConfigError(f"its files lack weights of the shapes that it needs, such as {missing[0]}")


def require_vocabulary(tokenizer: Any) -> None:
    """The library makes up an empty one for files that lack it, and every word is then the unknown token."""
    if len(tokenizer) <= len(set(tokenizer.all_special_ids) | tokenizer.added_tokens_decoder.keys()):
        raise ConfigError("its tokenizer has no vocabulary; save the tokenizer into the model's folder")


def tensor(kind: str, name: str, datatype: str, size: int = 1, *, optional: bool = False) -> str:
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {size} {"optional: true" * optional} }}\n'


TEXT_INPUTS = tensor("input", "text_input", "STRING") + tensor("input", "truncate", "BOOL", optional=True)


def texts(strings: Array) -> list[str]:
    try:
        return [string.decode() for string in strings.flat]
    except UnicodeDecodeError:
        raise InvalidRequest("the text is not UTF-8") from None
