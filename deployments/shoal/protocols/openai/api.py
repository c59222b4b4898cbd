"""Serves the routes for embeddings, completions, chats and reranking."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.openai import prompts, text, vectors
from shoal.protocols.openai.calls import Body, ModelCall, error_body, fail, read_body
from shoal.transports.api import Api
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route, parse_json
from shoal_cluster.core.errors import NotFound
from shoal_cluster.runtime.process import spawn

_FIELDS = msgspec.json.Decoder(dict[str, Any])
_OTHER_APIS = (
    *("assistants", "audio", "batches", "containers", "conversations", "evals", "files", "fine_tuning", "images"),
    *("moderations", "realtime", "responses", "threads", "uploads", "vector_stores", "videos"),
)
_Answer = Callable[[ModelCall, Exchange, Any], Awaitable[None]]


class OpenAiApi(Api):
    """The routes that take text. `GET /v1/models` is TensorFlow Serving's too, and is answered there for both."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway

    def routes(self) -> list[Route]:
        table: list[tuple[str, str, _Answer, type[Body]]] = [
            ("/v1/embeddings", "Gives a vector for each text", vectors.embed, vectors.EmbeddingBody),
            ("/v1/completions", "Continues a prompt", text.generate, prompts.CompletionBody),
            ("/v1/chat/completions", "Gives the next message of a chat", text.generate, prompts.ChatBody),
            (
                "(?:/v1|/v2)?/rerank",
                "Orders documents by their relevance to a query",
                vectors.rerank,
                vectors.RerankBody,
            ),
        ]
        routes = [
            Route("POST", path, partial(self._handle, answer, kind), error_body=error_body, body=kind, summary=summary)
            for path, summary, answer, kind in table
        ]
        others = f"/v1/(?:{'|'.join(_OTHER_APIS)})(?:/.*)?"
        return routes + [Route(m, others, _not_served, fallback=True, error_body=error_body) for m in ("GET", "POST")]

    def _handle(self, answer: _Answer, kind: type[Body], exchange: Exchange) -> None:
        async def run(call: ModelCall, body: Body) -> None:
            try:
                await answer(call, exchange, body)
            except Exception as error:
                fail(exchange, error)

        def start(body: Body) -> None:
            call = ModelCall(self._gateway, exchange, body)
            exchange.on_hangup = partial(self._hung_up, spawn(run(call, body)), call, exchange)

        exchange.decode(len(exchange.body), start, _decode, exchange.body, kind)

    def _hung_up(self, task: asyncio.Task[None], call: ModelCall, exchange: Exchange) -> None:
        """A client that leaves before any text has come is about to repeat its keyed turn, and will want all of it."""
        if call.is_keyed_turn and not exchange.streaming:
            timer = asyncio.get_running_loop().call_later(self._gateway.settings.retry_window_secs, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()


def _decode(data: bytes, kind: type[Body]) -> Any:
    return read_body(parse_json(data, _FIELDS), kind)


def _not_served(exchange: Exchange) -> None:
    raise NotFound(
        "this part of OpenAI's API is not served; use /v1/chat/completions, /v1/completions or /v1/embeddings"
    )
