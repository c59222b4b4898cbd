"""Models with an encoder and a decoder, such as T5 and BART. Transformers has no pipeline for them."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.transformers.pretrained import (
    TEXT_INPUTS,
    Pretrained,
    require_vocabulary,
    require_weights,
    tensor,
    texts,
)
from shoal_cluster.backends.transformers.ruler import ruler_of
from shoal_cluster.backends.transformers.sampling import SETTINGS, Sampling, settings_in
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Array

_DEFAULT_CONTEXT = 512


class TextToText(Pretrained):
    """Answers each text whole. Rows with equal settings share a call of `generate`, unless they sample."""

    batch_size = 16

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        options = {"trust_remote_code": self.is_trusted}
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        require_vocabulary(self._tokenizer)
        self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=self.dtype, **options)
        require_weights(self._model)
        self._model.to(self.device)
        self._ruler = ruler_of(self._tokenizer, self._model)
        longest = getattr(self._model.config, "max_position_embeddings", _DEFAULT_CONTEXT)
        config = self._model.generation_config
        self._ends = set(np.ravel(config.eos_token_id).tolist())
        self._sampling = Sampling(config, self._tokenizer, longest, context.whole_number("max_tokens"))
        if self._sampling.max_tokens:
            self.parameters = {"max_tokens": str(self._sampling.max_tokens)}

    def tensors(self) -> str:
        settings = (tensor("input", name, datatype, optional=True) for name, (datatype, _, _) in SETTINGS.items())
        strings = (tensor("output", name, "STRING") for name in ("text_output", "finish_reason"))
        counts = (tensor("output", name, "INT32") for name in ("prompt_tokens", "completion_tokens"))
        return "".join([TEXT_INPUTS, *settings, *strings, *counts])

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        by_row = dict(enumerate(texts(inputs["text_input"])))
        outputs = {name: np.full((len(by_row), 1), "", object) for name in ("text_output", "finish_reason")}
        outputs |= {name: np.zeros((len(by_row), 1), np.int32) for name in ("prompt_tokens", "completion_tokens")}
        self.keep_fitting(by_row, list(by_row), self._ruler, inputs)
        for rows, options, seed in self._groups(list(by_row), inputs):
            given = self._tokenizer([by_row[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
            torch.manual_seed(seed)
            given = {name: given[name].to(self.device) for name in ("input_ids", "attention_mask")}
            answers = self._model.generate(**given, **options)[:, 1:].tolist()
            outputs["prompt_tokens"][rows, 0] = given["attention_mask"].sum(1).tolist()
            for row, tokens in zip(rows, answers, strict=True):
                count = next((index + 1 for index, token in enumerate(tokens) if token in self._ends), 0)
                outputs["text_output"][row] = self._tokenizer.decode(tokens[: count or None], skip_special_tokens=True)
                outputs["finish_reason"][row] = "stop" if 0 < count < options["max_new_tokens"] else "length"
                outputs["completion_tokens"][row] = count or len(tokens)
        return outputs

    def _groups(self, rows: list[int], inputs: dict[str, Array]) -> list[tuple[list[int], dict[str, Any], int]]:
        """Returns the rows, the options and the seed of each call."""
        groups: dict[object, tuple[list[int], dict[str, Any], int]] = {}
        for row in rows:
            asked = settings_in({name: array[row] for name, array in inputs.items()})
            seed = int(asked.pop("seed", secrets.randbits(31)))
            try:
                options = self._sampling.options(asked, 1)  # The decoder begins with one token.
            except InvalidRequest as error:
                self.refuse(row, str(error))
            else:
                kind = row if options["do_sample"] else tuple(asked.items())
                groups.setdefault(kind, ([], options, seed))[0].append(row)
        return list(groups.values())
