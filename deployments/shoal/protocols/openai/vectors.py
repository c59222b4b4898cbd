"""Embeddings and reranking, in which each text is one row of a batch."""

import asyncio
import base64
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from shoal.protocols.openai.calls import Body, ModelCall, column, no_such_input, total
from shoal.transports.http import JSON, Encoded, Exchange
from shoal_cluster.core.errors import InvalidRequest, ModelError, Unavailable
from shoal_cluster.core.reply import Lot
from shoal_cluster.core.tensors import FLOAT_TYPES, Array

_MAX_TEXTS = 2048
_MAX_QUERY_CHARACTERS = 2**23
_PARTS_AT_ONCE = 8
_DEFAULT_TOKENS_PER_DOC = 4096
_Part = tuple[Array, int]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class EmbeddingBody(Body):
    """A request for embeddings."""

    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=_MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count = 0
    input_type: str | None = None
    truncate: bool | None = None


class RerankBody(Body):
    """A request to order documents by their relevance to a query."""

    query: str
    documents: Annotated[list[str | dict[str, Any]], msgspec.Meta(max_length=_MAX_TEXTS)]
    rank_fields: tuple[str, ...] = ()
    top_n: _Count = 0
    return_documents: bool = False
    max_tokens_per_doc: _Count | None = None
    truncate: bool | None = None
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        "max_chunks_per_doc": [1],
        "relevant_spans": [{"type": "disabled"}],
    }


async def embed(call: ModelCall, exchange: Exchange, body: EmbeddingBody) -> None:
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors, tokens = await _run(
        call, [texts], {"input_type": body.input_type, "truncate": body.truncate}, "embeddings"
    )
    if body.dimensions > vectors.shape[1]:
        raise InvalidRequest(f"the parameter 'dimensions' can be at most {vectors.shape[1]} for this model")
    if 0 < body.dimensions < vectors.shape[1]:
        vectors = _shortened(vectors, body.dimensions)
    exchange.respond_with(vectors.nbytes, _encode, body.model, body.encoding_format, vectors, tokens)


def _shortened(vectors: Array, dimensions: int) -> Array:
    """A vector of unit length gets that length back, as OpenAI's do."""
    short = vectors[:, :dimensions]
    full_lengths, lengths = (np.linalg.norm(rows, axis=1, keepdims=True) for rows in (vectors, short))
    result: Array = short / np.where(np.isclose(full_lengths, 1, atol=0.01) & (lengths > 0), lengths, np.float32(1))
    return result


async def rerank(call: ModelCall, exchange: Exchange, body: RerankBody) -> None:
    objects = [{"text": document} if isinstance(document, str) else document for document in body.documents]
    documents = [_text_of(document, body.rank_fields or ["text"]) for document in body.documents]
    if len(body.query) * len(documents) > _MAX_QUERY_CHARACTERS:  # The model gets a copy with each document.
        raise InvalidRequest(f"the query's length times the number of documents must be under {_MAX_QUERY_CHARACTERS}")
    settings = {"max_tokens_per_doc": body.max_tokens_per_doc, "truncate": body.truncate}
    if body.max_tokens_per_doc is None and "max_tokens_per_doc" in call.spec.inputs:
        settings["max_tokens_per_doc"] = _DEFAULT_TOKENS_PER_DOC
    scores, tokens = await _run(call, [[body.query] * len(documents), documents], settings, "reranking")
    if scores.shape[1] != 1:
        raise InvalidRequest(f"model {call.spec.name!r} gives {scores.shape[1]} scores for a document, and not one")
    results = [
        {"index": index, "relevance_score": float(scores[index, 0])}
        | ({"document": objects[index]} if body.return_documents else {})
        for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n or None].tolist()
    ]
    answer = {"id": uuid.uuid4().hex, "model": body.model, "results": results, "usage": {"total_tokens": tokens}}
    exchange.respond(200, [msgspec.json.encode(answer)])


def _text_of(document: str | dict[str, Any], fields: Sequence[str]) -> str:
    if isinstance(document, str):
        return document
    if missing := [name for name in fields if not isinstance(document.get(name), str)]:
        raise InvalidRequest(f"a document has no string {missing[0][:80]!r}; name its fields in 'rank_fields'")
    return "\n".join(document[name] for name in dict.fromkeys(fields))


async def _run(
    call: ModelCall, columns: list[list[str]], settings: Mapping[str, object], task: str
) -> tuple[Array, int]:
    """Returns a row of floats for each row of texts, and the number of tokens if the model tells it."""
    spec, count = call.spec, len(columns[0])
    inputs = [name for name, tensor in spec.inputs.items() if tensor.datatype == "BYTES" and not tensor.optional]
    floats = [name for name, tensor in spec.outputs.items() if tensor.datatype in FLOAT_TYPES]
    if "relevance_score" in floats:
        floats = ["relevance_score"]
    if len(inputs) != len(columns) or len(floats) != 1 or spec.decoupled:
        raise InvalidRequest(
            f"model {spec.name!r} is not for {task}, which takes {len(columns)} string inputs and one float output"
        )
    if refused := [name for name, value in settings.items() if value and name not in spec.inputs]:
        raise no_such_input(spec, refused[0])
    if not count:
        return np.zeros((0, 1), np.float32), 0
    given = {name: value for name, value in settings.items() if value is not None and name in spec.inputs}
    outputs = floats + [name for name in ["prompt_tokens"] if name in spec.outputs]
    size = 1 if spec.stateful else max(spec.max_batch_size, 1)
    starts, versions = range(0, count, size), set[int]()
    lot = Lot() if len(starts) > 1 else None

    async def run_part(part: int) -> _Part:
        pieces = [texts[starts[part] :][:size] for texts in columns]
        tensors = {name: column(spec, name, piece) for name, piece in zip(inputs, pieces, strict=True)}
        tensors |= {name: column(spec, name, [value] * len(pieces[0])) for name, value in given.items()}
        async with contextlib.aclosing(call.responses(tensors, outputs, part, len(starts), lot)) as responses:
            response = await anext(responses)
        versions.add(response.version)
        if floats[0] not in response.outputs:
            raise ModelError(f"model {spec.name!r} did not return {floats[0]!r}")
        return response.outputs[floats[0]].to_array().reshape(len(pieces[0]), -1), total(response, "prompt_tokens")

    done = await _in_parts(run_part, len(starts))
    if lot and lot.is_mixed and call.begin_again():
        lot = Lot(lot.revisions)
        versions.clear()
        done = await _in_parts(run_part, len(starts))
    if len(versions) > 1 or (lot and lot.is_mixed):
        raise Unavailable(f"model {spec.name!r} changed in the middle of this request; send it again, with a new key")
    return np.concatenate([rows for rows, _ in done]).astype("<f4"), sum(tokens for _, tokens in done)


async def _in_parts(run: Callable[[int], Awaitable[_Part]], count: int) -> list[_Part]:
    done = [await run(0)] if count == 1 else []
    while len(done) < count:
        tasks = [asyncio.ensure_future(run(part)) for part in range(len(done), count)[:_PARTS_AT_ONCE]]
        try:
            done += await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return done


def _encode(model: str, encoding: str, vectors: Array, tokens: int) -> Encoded:
    rows: list[Any] = [base64.b64encode(row).decode() for row in vectors] if encoding == "base64" else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return [msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})], JSON
