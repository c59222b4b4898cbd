"""Embedding and reranking, through Sentence Transformers."""

from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.transformers.pretrained import MAX_CHARACTERS_PER_TOKEN, Pretrained, tensor, texts
from shoal_cluster.core.tensors import Array

# The library sorts a batch by length and runs it in parts. On a CPU, padding costs more than small parts do.
_ROWS_PER_PASS = {"cpu": 16, "cuda": 64}
_TOKENS = tensor("output", "prompt_tokens", "INT32")


class Embedder(Pretrained):
    """Gives a vector for each text."""

    def __init__(self, folder: str, device: str, trust_remote_code: bool) -> None:
        self._model = SentenceTransformer(folder, device=device, trust_remote_code=trust_remote_code)

    def tensors(self) -> str:
        size = self._model.encode(["a"], show_progress_bar=False).shape[1]
        return tensor("input", "text_input", "STRING") + tensor("output", "embedding", "FP32", size) + _TOKENS

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        sentences = _beginnings(self._model, inputs["text_input"])
        vectors = self._model.encode(sentences, **_options(self._model))
        return {"embedding": vectors.astype(np.float32), "prompt_tokens": _token_counts(self._model, sentences)}


class Reranker(Pretrained):
    """Gives a score for each pair of a query and a document."""

    def __init__(self, folder: str, device: str, trust_remote_code: bool) -> None:
        self._model = CrossEncoder(folder, device=device, trust_remote_code=trust_remote_code)

    def tensors(self) -> str:
        inputs = tensor("input", "query", "STRING") + tensor("input", "document", "STRING")
        return inputs + tensor("output", "score", "FP32") + _TOKENS

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        queries, documents = _beginnings(self._model, inputs["query"]), _beginnings(self._model, inputs["document"])
        scores = self._model.predict(list(zip(queries, documents, strict=True)), **_options(self._model))
        counts = _token_counts(self._model, queries, documents)
        return {"score": scores.astype(np.float32).reshape(-1, 1), "prompt_tokens": counts}


def _beginnings(model: Any, strings: Array) -> list[str]:
    """The library uses only the first tokens of a long text."""
    return [text[: MAX_CHARACTERS_PER_TOKEN * model.max_seq_length] for text in texts(strings)]


def _options(model: Any) -> dict[str, Any]:
    return {"batch_size": _ROWS_PER_PASS[model.device.type], "show_progress_bar": False}


def _token_counts(model: Any, *columns: list[str]) -> Array:
    tokens = model.tokenizer(*columns, truncation=True, max_length=model.max_seq_length)["input_ids"]
    return np.array([[len(row)] for row in tokens], np.int32)
