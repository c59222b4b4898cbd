"""Embedding and reranking, through Sentence Transformers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.transformers.packed import pack_weights
from shoal_cluster.backends.transformers.pretrained import (
    MAX_CHARACTERS_PER_TOKEN,
    Pretrained,
    require_vocabulary,
    tensor,
    texts,
)
from shoal_cluster.core.errors import ConfigError, InvalidRequest, context_exceeded
from shoal_cluster.core.tensors import Array

# The library sorts a batch by length and runs it in parts. On a CPU, padding costs more than small parts do.
_ROWS_PER_PASS = {"cpu": 16, "cuda": 64}
_SHARED = tensor("input", "truncate", "BOOL", optional=True) + tensor("output", "prompt_tokens", "INT32")
_INPUT_TYPES = {"": "", "query": "query", "search_query": "query"}
_INPUT_TYPES |= dict.fromkeys(["document", "passage", "search_document"], "document")
_UNCUT = {"text": {"truncation": False, "verbose": False}}
_NO_REAL_LIMIT = 2**20
"""A tokenizer that has no limit gives a huge number for it."""
_REMEDY = "shorten it, or set truncate to true in the request or in the model's parameters"
_SHORT_CHARACTERS = 4096
_PROBE_TEXTS = ["a", "The texts of a trial differ in length, so that one of them is padded."]
_LEAST_READ_CHARACTERS = 2**18


@dataclass
class Measured:
    """A text, or so much of it that the library keeps the same tokens, with its number of tokens."""

    text: str
    count: int
    is_whole: bool = True

    def __str__(self) -> str:
        return str(self.count) if self.is_whole else f"more than {self.count}"


class _Ruler:
    """Measures texts against a model's limit. Tokenising all of a huge one would hold up the other requests."""

    def __init__(self, count: Callable[[list[str]], list[int]], limit: float, keeps_end: bool) -> None:
        self.limit = limit
        self._count = count
        self._keeps_end = keeps_end
        self._max_characters = max(_LEAST_READ_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * limit)

    def measure(self, texts: list[str]) -> list[Measured | InvalidRequest]:
        short = [text for text in dict.fromkeys(texts) if len(text) <= _SHORT_CHARACTERS]
        found: dict[str, Measured | InvalidRequest] = {}
        if short:
            found |= {text: Measured(text, count) for text, count in zip(short, self._count(short), strict=True)}
        found |= {text: self._measure_long(text) for text in dict.fromkeys(texts) if text not in found}
        return [found[text] for text in texts]

    def _measure_long(self, text: str) -> Measured | InvalidRequest:
        size = _SHORT_CHARACTERS
        while size < self._max_characters:
            size = int(min(4 * size, self._max_characters))
            part = text[-size:] if self._keeps_end else text[:size]
            (count,) = self._count([part])
            if size >= len(text) or count > 2 * self.limit:  # The cut can change the tokens that are near it.
                return Measured(part, count, size >= len(text))
        return InvalidRequest(f"a text has only {count} tokens in {size} characters, and goes on; remove its padding")


class _Encoder(Pretrained):
    """A model of Sentence Transformers."""

    library_class: Any

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._truncates = context.switch("truncate")
        self._model = self.library_class(
            str(folder),
            device=self.device,
            trust_remote_code=self.is_trusted,
            model_kwargs={"dtype": self.dtype, "ignore_mismatched_sizes": True},
        )
        if self.device == "cpu":
            self._model.float()  # The modules after the first load in the type of their own files.
        self._options = {"batch_size": _ROWS_PER_PASS[self._model.device.type], "show_progress_bar": False}
        if isinstance(self._model.tokenizer, transformers.PreTrainedTokenizerBase):
            require_vocabulary(self._model.tokenizer)

    def _require_weights(self, run: Callable[[], Any]) -> None:
        """The library gives random numbers for missing and misshapen weights, so no output may depend on those."""
        parts = (part for part in self._model.modules() if isinstance(part, transformers.PreTrainedModel))
        weights = {name: weight for part in parts for name, weight in part.named_parameters()}
        missing = [name for name, weight in weights.items() if not getattr(weight, "_is_hf_initialized", False)]
        for name in missing:
            weights[name].data.fill_(math.nan)
        if missing and np.isnan(run()).any():
            raise ConfigError(f"its files lack weights of the shapes that it needs, such as {missing[0]}")

    def _may_cut(self, inputs: dict[str, Array], row: int) -> bool:
        return bool(inputs["truncate"][row].item()) if "truncate" in inputs else self._truncates

    def _count(self, rows: list[Any], **options: Any) -> list[int]:
        """Returns the number of tokens that the library makes of each text or pair."""
        features = self._model.preprocess(rows, **options)
        if "attention_mask" in features:
            return list(features["attention_mask"].sum(1).tolist())
        return [self._model.preprocess([row], **options)["input_ids"].numel() for row in rows]

    def _ruler(self, count: Callable[[list[str]], list[int]], limit: float) -> _Ruler:
        return _Ruler(count, limit, getattr(self._model.tokenizer, "truncation_side", "right") == "left")

    def _prompt(self, *names: str) -> str:
        """Returns the first of these prompts that the model has, as the library picks it, or else the default."""
        prompts = self._model.prompts
        return str(next((prompts[name] for name in (*names, self._model.default_prompt_name) if name in prompts), ""))


class Embedder(_Encoder):
    """Gives a vector for each text."""

    library_class = SentenceTransformer

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        model = self._model
        self._encoders = {"": model.encode, "query": model.encode_query, "document": model.encode_document}
        self._rulers = {
            "": self._ruler_for(prompt=self._prompt()),
            "query": self._ruler_for(prompt=self._prompt("query"), task="query"),
            "document": self._ruler_for(prompt=self._prompt("document", "passage", "corpus"), task="document"),
        }
        self._require_weights(lambda: [encode("a", **self._options) for encode in self._encoders.values()])
        pack_weights(model, partial(model.encode, _PROBE_TEXTS, **self._options))
        self.size = model.encode(["a"], **self._options).shape[1]

    def tensors(self) -> str:
        inputs = tensor("input", "text_input", "STRING") + tensor("input", "input_type", "STRING", optional=True)
        return inputs + tensor("output", "embedding", "FP32", self.size) + _SHARED

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        sentences = texts(inputs["text_input"])
        kinds = texts(inputs["input_type"]) if "input_type" in inputs else [""] * len(sentences)
        vectors = np.zeros((len(sentences), self.size), np.float32)
        counts = np.zeros((len(sentences), 1), np.int32)
        for kind in set(kinds):
            rows = [row for row, own in enumerate(kinds) if own == kind]
            if kind not in _INPUT_TYPES:
                for row in rows:
                    self.refuse(row, f"input_type is {kind!r:.40}; use query or document")
                continue
            ruler, accepted = self._rulers[_INPUT_TYPES[kind]], {}
            for row, measured in zip(rows, ruler.measure([sentences[row] for row in rows]), strict=True):
                if isinstance(measured, InvalidRequest):
                    self.refuse(row, str(measured))
                elif measured.count > ruler.limit and not self._may_cut(inputs, row):
                    problem = f"the text that begins {sentences[row][:40]!r} has {measured}; {_REMEDY}"
                    self.refuse(row, str(context_exceeded(int(ruler.limit), problem)))
                else:
                    accepted[row] = measured.text
                    counts[row] = min(measured.count, ruler.limit)
            if accepted:
                vectors[list(accepted)] = self._encoders[_INPUT_TYPES[kind]](list(accepted.values()), **self._options)
        return {"embedding": vectors, "prompt_tokens": counts}

    def _ruler_for(self, **options: Any) -> _Ruler:
        """The limit is found by trial, because queries and documents may have their own."""
        longest = self._model.max_seq_length or math.inf
        limit = self._count(["a " * 2 * int(longest)], **options)[0] if longest < _NO_REAL_LIMIT else math.inf
        return self._ruler(partial(self._count, **options, processing_kwargs=_UNCUT), limit)


class Reranker(_Encoder):
    """Gives a score for each pair of a query and a document. It cuts a long document, but not a long query."""

    library_class = CrossEncoder

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        if self._model.num_labels != 1:
            raise ConfigError(f"it gives {self._model.num_labels} scores for a document; a reranker gives one")
        self._require_weights(lambda: self._model.predict([("a", "a")], **self._options))
        pack_weights(self._model, partial(self._model.predict, [_PROBE_TEXTS, _PROBE_TEXTS[::-1]], **self._options))
        self._tokenize = partial(self._model.tokenizer, add_special_tokens=False, verbose=False)
        self._texts = self._ruler(
            lambda rows: list(map(len, self._tokenize(rows)["input_ids"])), self._model.max_seq_length
        )
        self._room = self._texts.limit - self._count([("a", "a")], prompt=self._prompt())[0] + 2
        """The tokens that the query and the document share."""

    def tensors(self) -> str:
        inputs = tensor("input", "query", "STRING") + tensor("input", "document", "STRING")
        inputs += tensor("input", "max_tokens_per_doc", "INT32", optional=True)
        return inputs + tensor("output", "score", "FP32") + tensor("output", "relevance_score", "FP32") + _SHARED

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        queries, documents = (self._texts.measure(texts(inputs[name])) for name in ("query", "document"))
        logits = torch.zeros(len(queries))
        counts = np.zeros((len(queries), 1), np.int32)
        pairs = {}
        for row, (query, document) in enumerate(zip(queries, documents, strict=True)):
            most = inputs["max_tokens_per_doc"][row].item() if "max_tokens_per_doc" in inputs else math.inf
            if isinstance(query, InvalidRequest) or isinstance(document, InvalidRequest):
                self.refuse(row, str(query if isinstance(query, InvalidRequest) else document))
            elif most < 1:
                self.refuse(row, f"max_tokens_per_doc is {most}; use 1 or more")
            elif self._cuts_query(query.count, min(document.count, most)) and not self._may_cut(inputs, row):
                problem = f"the query has {query}, which leaves a document too few; {_REMEDY}"
                self.refuse(row, str(context_exceeded(int(self._texts.limit), problem)))
            else:
                pairs[row] = query.text, self._first(most, document.text) if document.count > most else document.text
                counts[row] = self._texts.limit - max(self._room - query.count - min(document.count, most), 0)
        if pairs:
            options = self._options | {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True}
            logits[list(pairs)] = self._model.predict(list(pairs.values()), **options).cpu()
        scores = {"score": self._model.activation_fn(logits[:, None]), "relevance_score": logits[:, None].sigmoid()}
        return {name: values.numpy() for name, values in scores.items()} | {"prompt_tokens": counts}

    def _cuts_query(self, query: int, document: float) -> bool:
        """The library takes tokens from the longer of the two until they fit."""
        return query + document > self._room and query > self._room // 2

    def _first(self, count: float, text: str) -> str:
        return text[: self._tokenize(text, return_offsets_mapping=True)["offset_mapping"][int(count) - 1][1]]
