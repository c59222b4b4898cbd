"""Embedding and reranking, through Sentence Transformers."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.transformers.passes import can_be_divided, run_in_passes
from shoal_cluster.backends.transformers.pretrained import (
    Pretrained,
    require_vocabulary,
    require_weights,
    tensor,
    texts,
)
from shoal_cluster.backends.transformers.ruler import NO_REAL_LIMIT, REMEDY, SHORT_CHARACTERS, Ruler
from shoal_cluster.backends.transformers.runtimes import choose_runtime, probe_texts
from shoal_cluster.core.errors import ConfigError, InvalidRequest, context_exceeded
from shoal_cluster.core.tensors import Array

_SHARED = tensor("input", "truncate", "BOOL", optional=True) + tensor("output", "prompt_tokens", "INT32")
_INPUT_TYPES = {"": "", "query": "query", "search_query": "query"}
_INPUT_TYPES |= dict.fromkeys(["document", "passage", "search_document"], "document")
_UNCUT = {"text": {"truncation": False, "verbose": False}}
_QUIET = {"batch_size": 16, "show_progress_bar": False}


class _Encoder(Pretrained):
    """A model of Sentence Transformers."""

    library_class: Any

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._model = self.library_class(
            str(folder),
            device=self.device,
            trust_remote_code=self.is_trusted,
            model_kwargs={"dtype": self.dtype, "ignore_mismatched_sizes": True},
        )
        if self.device == "cpu":
            self._model.float()  # The modules after the first load in the type of their own files.
        self._model.eval()
        if isinstance(self._model.tokenizer, transformers.PreTrainedTokenizerBase):
            require_vocabulary(self._model.tokenizer)

    def _note_padding(self, run: Callable[[list[str]], Array]) -> None:
        """Some networks, such as FNet, have no mask for padding, so that a text would depend on its batch."""
        batch = probe_texts(NO_REAL_LIMIT)[0]
        alone, padded = run(batch[:1])[0], run(batch)[0]
        tolerance = 1e-4 if next(self._model.parameters()).dtype == torch.float32 else 5e-2
        self._can_pad = bool(np.abs(alone - padded).max() <= tolerance * max(np.abs(alone).max(), 1))
        self._quiet = _QUIET if self._can_pad else _QUIET | {"batch_size": 1}

    def _count(self, rows: list[Any], **options: Any) -> list[int]:
        """Returns the number of tokens that the library makes of each text or pair."""
        return self._counts_in(self._model.preprocess(rows, **options), rows, **options)

    def _counts_in(self, features: dict[str, Any], rows: list[Any], **options: Any) -> list[int]:
        if "attention_mask" in features:
            return list(features["attention_mask"].sum(1).tolist())
        return [self._model.preprocess([row], **options)["input_ids"].numel() for row in rows]

    def _ruler(self, count: Callable[[list[str]], list[int]], limit: float) -> Ruler:
        return Ruler(count, limit, getattr(self._model.tokenizer, "truncation_side", "right") == "left")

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
        self._options: dict[str, dict[str, Any]] = {
            "": {"prompt": self._prompt()},
            "query": {"prompt": self._prompt("query"), "task": "query"},
            "document": {"prompt": self._prompt("document", "passage", "corpus"), "task": "document"},
        }
        self._rulers = {kind: self._ruler_for(**options) for kind, options in self._options.items()}
        require_weights(model, lambda: [encode("a", **_QUIET) for encode in self._encoders.values()])
        self.size = model.encode(["a"], **_QUIET).shape[1]
        self._note_padding(lambda batch: model.encode(batch, **_QUIET))

    def speed_up(self, folder: Path, context: ModelContext) -> str:
        def probe() -> Array:
            *short, (longest,) = probe_texts(max(ruler.limit for ruler in self._rulers.values()))
            vectors = [encode(batch, **_QUIET) for encode in self._encoders.values() for batch in short]
            return np.concatenate([*vectors, self._encoders["document"]([longest], **_QUIET)])

        return choose_runtime(self._model, probe, folder, context)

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
            accepted, features, own_counts = self._tokenize(_INPUT_TYPES[kind], {r: sentences[r] for r in rows}, inputs)
            if accepted:
                vectors[list(accepted)] = self._encode(_INPUT_TYPES[kind], list(accepted.values()), features)
                counts[list(accepted), 0] = own_counts
        return {"embedding": vectors, "prompt_tokens": counts}

    def _tokenize(
        self, kind: str, by_row: dict[int, str], inputs: dict[str, Array]
    ) -> tuple[dict[int, str], dict[str, Any], list[int]]:
        """Returns the texts that fit, with their features and numbers of tokens. It refuses the others.

        A text is measured apart only if it is huge, or if it has filled the limit and must not be cut.
        """
        ruler, options = self._rulers[kind], self._options[kind]
        self.keep_fitting(by_row, [row for row, text in by_row.items() if len(text) > SHORT_CHARACTERS], ruler, inputs)
        while rows := list(by_row.values()):
            counts = self._counts_in(features := self._model.preprocess(rows, **options), rows, **options)
            full = (row for row, count in zip(by_row, counts, strict=True) if count >= ruler.limit)
            self.keep_fitting(by_row, [row for row in full if not self.may_cut(inputs, row)], ruler, inputs)
            if len(by_row) == len(rows):
                return by_row, features, counts
        return {}, {}, []

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _encode(self, kind: str, rows: list[str], features: dict[str, Any]) -> Any:
        if not (self._can_pad and can_be_divided(features)):
            return self._encoders[kind](rows, **self._quiet)
        model, task = self._model, {"task": kind} if kind else {}
        vectors = run_in_passes(lambda part: model(part, **task)["sentence_embedding"], features, model.device)
        return vectors[:, : model.truncate_dim].numpy()

    def _ruler_for(self, **options: Any) -> Ruler:
        """The limit is found by trial, because queries and documents may have their own."""
        longest = self._model.max_seq_length or math.inf
        limit = self._count(["a " * 2 * int(longest)], **options)[0] if longest < NO_REAL_LIMIT else math.inf
        return self._ruler(partial(self._count, **options, processing_kwargs=_UNCUT), limit)


class Reranker(_Encoder):
    """Gives a score for each pair of a query and a document. It cuts a long document, but not a long query."""

    library_class = CrossEncoder

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        if self._model.num_labels != 1:
            raise ConfigError(f"it gives {self._model.num_labels} scores for a document; a reranker gives one")
        require_weights(self._model, lambda: self._model.predict([("a", "a")], **_QUIET))
        self._note_padding(lambda batch: self._model.predict([("a", text) for text in batch], **_QUIET))
        self._tokenize = partial(self._model.tokenizer, add_special_tokens=False, verbose=False)
        self._texts = self._ruler(
            lambda rows: list(map(len, self._tokenize(rows)["input_ids"])), self._model.max_seq_length
        )
        self._room = self._texts.limit - self._count([("a", "a")], prompt=self._prompt())[0] + 2
        """The tokens that the query and the document share."""

    def speed_up(self, folder: Path, context: ModelContext) -> str:
        def probe() -> Array:
            batches = ([("a query", text) for text in batch] for batch in probe_texts(self._texts.limit))
            return np.concatenate([self._model.predict(batch, **_QUIET) for batch in batches])

        return choose_runtime(self._model, probe, folder, context)

    def tensors(self) -> str:
        inputs = tensor("input", "query", "STRING") + tensor("input", "document", "STRING")
        inputs += tensor("input", "max_tokens_per_doc", "INT32", optional=True)
        return inputs + tensor("output", "score", "FP32") + tensor("output", "relevance_score", "FP32") + _SHARED

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        pairs = dict(enumerate(zip(texts(inputs["query"]), texts(inputs["document"]), strict=True)))
        logits, counts = torch.zeros(len(pairs)), np.zeros((len(pairs), 1), np.int32)
        features = self._features_if_short(list(pairs.values()), inputs)
        if not features and (pairs := self._fitted(inputs)):
            features = self._model.preprocess(list(pairs.values()), prompt=self._prompt())
        if rows := list(pairs.values()):
            logits[list(pairs)] = self._score(rows, features)
            counts[list(pairs), 0] = self._counts_in(features, rows, prompt=self._prompt())
        scores = {"score": self._model.activation_fn(logits[:, None]), "relevance_score": logits[:, None].sigmoid()}
        return {name: values.numpy() for name, values in scores.items()} | {"prompt_tokens": counts}

    def _features_if_short(self, pairs: list[tuple[str, str]], inputs: dict[str, Array]) -> dict[str, Any]:
        """Returns nothing if a pair may have to be cut or refused, which takes measuring its texts."""
        if any(len(text) > SHORT_CHARACTERS for pair in pairs for text in pair):
            return {}
        features: dict[str, Any] = self._model.preprocess(pairs, prompt=self._prompt())
        most = inputs["max_tokens_per_doc"].min() if "max_tokens_per_doc" in inputs else math.inf
        longest = max(self._counts_in(features, pairs, prompt=self._prompt()))
        return features if longest < min(self._texts.limit, most) else {}

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _score(self, pairs: list[tuple[str, str]], features: dict[str, Any]) -> Any:
        model = self._model
        if self._can_pad and can_be_divided(features):
            return run_in_passes(lambda part: model(part)["scores"].flatten(), features, model.device)
        return model.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True, **self._quiet).cpu()

    def _fitted(self, inputs: dict[str, Array]) -> dict[int, tuple[str, str]]:
        """Returns the pairs that fit, by their rows, and refuses the others."""
        queries, documents = (self._texts.measure(texts(inputs[name])) for name in ("query", "document"))
        pairs = {}
        for row, (query, document) in enumerate(zip(queries, documents, strict=True)):
            most = inputs["max_tokens_per_doc"][row].item() if "max_tokens_per_doc" in inputs else math.inf
            if isinstance(query, InvalidRequest) or isinstance(document, InvalidRequest):
                self.refuse(row, str(query if isinstance(query, InvalidRequest) else document))
            elif most < 1:
                self.refuse(row, f"max_tokens_per_doc is {most}; use 1 or more")
            elif self._cuts_query(query.count, min(document.count, most)) and not self.may_cut(inputs, row):
                problem = f"the query has {query}, which leaves a document too few; {REMEDY}"
                self.refuse(row, str(context_exceeded(int(self._texts.limit), problem)))
            else:
                pairs[row] = query.text, self._first(most, document.text) if document.count > most else document.text
        return pairs

    def _cuts_query(self, query: int, document: float) -> bool:
        """The library takes tokens from the longer of the two until they fit."""
        return query + document > self._room and query > self._room // 2

    def _first(self, count: float, text: str) -> str:
        return text[: self._tokenize(text, return_offsets_mapping=True)["offset_mapping"][int(count) - 1][1]]
