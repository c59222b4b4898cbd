"""Serves the routes for embeddings, completions, chats, transcriptions and reranking."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.openai import prompts, relay, speech, text, vectors
from shoal.protocols.openai.calls import Body, ModelCall, error_body, fail, read_body
from shoal.transports.api import Api
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route, parse_json
from shoal_cluster.core.errors import InvalidRequest, NotFound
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
        summary = "Writes down what is said in a sound file"
        routes.append(
            Route("POST", "/v1/audio/transcriptions", self._transcribe, error_body=error_body, summary=summary)
        )
        others = f"/v1/(?:{'|'.join(_OTHER_APIS)})(?:/.*)?"
        routes += [Route(m, others, _not_served, fallback=True, error_body=error_body) for m in ("GET", "POST")]
        return list(map(Route.open_to_pages, routes))

    def _handle(self, answer: _Answer, kind: type[Body], exchange: Exchange) -> None:
        data = exchange.body

        def decoded(body: Body) -> None:
            call = ModelCall(self._gateway, exchange, body)
            if issubclass(kind, prompts.GenerationBody) and relay.takes_whole_requests(call.spec):
                read = partial(_decode_for_relay, is_chat=kind is prompts.ChatBody)
                exchange.decode(len(data), partial(self._start, relay.generate, exchange, call), read, data)
            elif isinstance(body, _Unread):
                raise InvalidRequest(body.problem)
            else:
                self._start(answer, exchange, call, body)

        exchange.decode(len(data), decoded, _decode, data, kind)

    def _transcribe(self, exchange: Exchange) -> None:
        def decoded(body: Body) -> None:
            self._start(speech.transcribe, exchange, ModelCall(self._gateway, exchange, body), body)

        content_type = exchange.headers.get(b"content-type", b"")
        exchange.decode(len(exchange.body), decoded, speech.read, exchange.body, content_type)

    def _start(self, answer: _Answer, exchange: Exchange, call: ModelCall, body: Body) -> None:
        async def run() -> None:
            try:
                await answer(call, exchange, body)
            except Exception as error:
                fail(exchange, error)

        exchange.on_hangup = partial(self._hung_up, spawn(run()), call, exchange)

    def _hung_up(self, task: asyncio.Task[None], call: ModelCall, exchange: Exchange) -> None:
        """A client that leaves before any text has come is about to repeat its keyed turn, and will want all of it."""
        if call.is_keyed_turn and not exchange.streaming:
            timer = asyncio.get_running_loop().call_later(self._gateway.settings.retry_window_secs, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()


class _Unread(Body, kw_only=True):
    """A request that Shoal cannot serve itself, although an engine may."""

    problem: str


def _decode(data: bytes, kind: type[Body]) -> Any:
    fields = parse_json(data, _FIELDS)
    try:
        return read_body(fields, kind)
    except InvalidRequest as error:
        if not issubclass(kind, prompts.GenerationBody):
            raise
        common = read_body({name: fields.get(name) for name in Body.__struct_fields__}, Body)
        return _Unread(model=common.model, priority=common.priority, problem=str(error))


def _decode_for_relay(data: bytes, *, is_chat: bool) -> relay.RelayedBody:
    return relay.read(parse_json(data, _FIELDS), is_chat=is_chat)


def _not_served(exchange: Exchange) -> None:
    raise NotFound(
        "this part of OpenAI's API is not served; use /v1/chat/completions, /v1/completions, /v1/embeddings or "
        "/v1/audio/transcriptions"
    )
