"""Embeddings and reranking, in which each text is one row of a batch."""

import asyncio
import base64
import contextlib
import uuid
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from shoal.protocols.openai.calls import Body, Call, column, total
from shoal.transports.http import JSON, Encoded, Exchange
from shoal_cluster.core.errors import InvalidRequest, ModelError, Unavailable
from shoal_cluster.core.tensors import FLOAT_TYPES, Array

_MAX_TEXTS = 2048
_MAX_QUERY_CHARACTERS = 2**23
_PARTS_AT_ONCE = 8
_Limit = msgspec.Meta(min_length=1, max_length=_MAX_TEXTS)


class EmbeddingBody(Body):
    """A request for embeddings."""

    input: str | Annotated[list[str], _Limit]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int = 0


class _Document(msgspec.Struct):
    """A document in the form of an object."""

    text: str


class RerankBody(Body):
    """A request to order documents by their relevance to a query."""

    query: str
    documents: Annotated[list[str | _Document], _Limit]
    top_n: Annotated[int, msgspec.Meta(ge=1)] = _MAX_TEXTS
    return_documents: bool = False


async def embed(call: Call, exchange: Exchange, body: EmbeddingBody) -> None:
    vectors, tokens = await _run(call, [[body.input] if isinstance(body.input, str) else body.input], "embeddings")
    if body.dimensions not in (0, vectors.shape[1]):
        raise InvalidRequest(f"the parameter 'dimensions' can only be {vectors.shape[1]} for this model")
    exchange.respond_with(vectors.nbytes, _encode, body.model, body.encoding_format, vectors, tokens)


async def rerank(call: Call, exchange: Exchange, body: RerankBody) -> None:
    documents = [document if isinstance(document, str) else document.text for document in body.documents]
    if len(body.query) * len(documents) > _MAX_QUERY_CHARACTERS:  # The model gets a copy with each document.
        raise InvalidRequest(f"the query's length times the number of documents must be under {_MAX_QUERY_CHARACTERS}")
    scores, tokens = await _run(call, [[body.query] * len(documents), documents], "reranking")
    if scores.shape[1] != 1:
        raise InvalidRequest(f"model {call.spec.name!r} gives {scores.shape[1]} scores for a document, and not one")
    results = [
        {"index": index, "relevance_score": float(scores[index, 0])}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n].tolist()
    ]
    answer = {"id": uuid.uuid4().hex, "model": body.model, "results": results, "usage": {"total_tokens": tokens}}
    exchange.respond(200, [msgspec.json.encode(answer)])


async def _run(call: Call, columns: list[list[str]], task: str) -> tuple[Array, int]:
    """Returns a row of floats for each row of texts, and the number of tokens if the model tells it."""
    spec, count = call.spec, len(columns[0])
    inputs = [name for name, tensor in spec.inputs.items() if tensor.datatype == "BYTES" and not tensor.optional]
    floats = [name for name, tensor in spec.outputs.items() if tensor.datatype in FLOAT_TYPES]
    if len(inputs) != len(columns) or len(floats) != 1 or spec.decoupled:
        raise InvalidRequest(
            f"model {spec.name!r} is not for {task}, which takes {len(columns)} string inputs and one float output"
        )
    outputs = floats + [name for name in ["prompt_tokens"] if name in spec.outputs]
    size = 1 if spec.stateful else max(spec.max_batch_size, 1)
    starts, versions = range(0, count, size), set()

    async def run_part(part: int) -> tuple[Array, int]:
        pieces = [texts[starts[part] :][:size] for texts in columns]
        tensors = {name: column(spec, name, piece) for name, piece in zip(inputs, pieces, strict=True)}
        async with contextlib.aclosing(call.responses(tensors, outputs, part, len(starts))) as responses:
            response = await anext(responses)
        versions.add(response.version)
        if len(versions) > 1:
            raise Unavailable(f"model {spec.name!r} changed its version in the middle of this request; try again")
        if floats[0] not in response.outputs:
            raise ModelError(f"model {spec.name!r} did not return {floats[0]!r}")
        return response.outputs[floats[0]].to_array().reshape(len(pieces[0]), -1), total(response, "prompt_tokens")

    done = [await run_part(0)] if len(starts) == 1 else []
    while len(done) < len(starts):
        tasks = [asyncio.ensure_future(run_part(part)) for part in range(len(done), len(starts))[:_PARTS_AT_ONCE]]
        try:
            done += await asyncio.gather(*tasks)
        finally:
            for task_left in tasks:
                task_left.cancel()
    return np.concatenate([rows for rows, _ in done]).astype("<f4"), sum(tokens for _, tokens in done)


def _encode(model: str, encoding: str, vectors: Array, tokens: int) -> Encoded:
    rows: list[Any] = [base64.b64encode(row).decode() for row in vectors] if encoding == "base64" else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return [msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})], JSON
