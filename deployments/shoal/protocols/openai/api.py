"""Serves the routes for embeddings, completions, chats and reranking."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.openai import prompts, text, vectors
from shoal.protocols.openai.calls import Body, Call, error_body, fail, read_body
from shoal.transports.api import Api
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route, parse_json
from shoal_cluster.runtime.process import spawn

_FIELDS = msgspec.json.Decoder(dict[str, Any])
_Answer = Callable[[Call, Exchange, Any], Awaitable[None]]


class OpenAiApi(Api):
    """The routes that take text. `GET /v1/models` is TensorFlow Serving's too, and is answered there for both."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway

    def routes(self) -> list[Route]:
        table: list[tuple[str, _Answer, type[Body], Mapping[str, object]]] = [
            ("/v1/embeddings", vectors.embed, vectors.EmbeddingBody, {}),
            ("/v1/completions", text.generate, prompts.CompletionBody, prompts.NEUTRAL),
            ("/v1/chat/completions", text.generate, prompts.ChatBody, prompts.NEUTRAL),
            ("/(?:v1|v2)/rerank", vectors.rerank, vectors.RerankBody, {}),
        ]
        return [
            Route("POST", path, partial(self._handle, answer, kind, neutral), error_body=error_body, body=kind)
            for path, answer, kind, neutral in table
        ]

    def _handle(self, answer: _Answer, kind: type[Body], neutral: Mapping[str, object], exchange: Exchange) -> None:
        async def run(call: Call, body: Body) -> None:
            try:
                await answer(call, exchange, body)
            except Exception as error:
                fail(exchange, error)

        def start(body: Body) -> None:
            call = Call(self._gateway, exchange, body)
            exchange.on_hangup = partial(self._hung_up, spawn(run(call, body)), call, exchange)

        exchange.decode(len(exchange.body), start, _decode, exchange.body, kind, neutral)

    def _hung_up(self, task: asyncio.Task[None], call: Call, exchange: Exchange) -> None:
        """A client that leaves before any text has come is about to repeat its keyed turn, and will want all of it."""
        if call.is_keyed_turn and not exchange.streaming:
            timer = asyncio.get_running_loop().call_later(self._gateway.settings.retry_window_secs, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()


def _decode(data: bytes, kind: type[Body], neutral: Mapping[str, object]) -> Any:
    return read_body(parse_json(data, _FIELDS), kind, neutral)
