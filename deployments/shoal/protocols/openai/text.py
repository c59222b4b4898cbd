"""Completions and chats, whole or streamed."""

import codecs
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec

from shoal.protocols.openai.calls import ModelCall, error_body, total
from shoal.protocols.openai.prompts import ChatBody, CompletionBody, inputs_for
from shoal.transports.http import EVENTS, Exchange, applied_field, status_of
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.tensors import unpack_strings

_OUTPUTS = ("text_output", "finish_reason", "prompt_tokens", "completion_tokens")
_MAX_WHOLE_CHARACTERS = 2**24


class Choice:
    """Follows the responses to one prompt. It ends the text before a stop, and holds back what may begin one."""

    def __init__(self, stops: list[str]) -> None:
        self.reason = ""
        self.prompt_tokens = self.completion_tokens = 0
        self._stops, self._held = stops, ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._models_reason = "stop"

    def take(self, response: Response) -> str:
        """Returns the text that the client may have now. A model that counts no tokens sends one in each response."""
        outputs = response.outputs
        piece = b"".join(unpack_strings(outputs["text_output"].data)) if "text_output" in outputs else b""
        self.prompt_tokens = total(response, "prompt_tokens") or self.prompt_tokens
        self.completion_tokens = total(response, "completion_tokens") or self.completion_tokens + bool(piece)
        if "finish_reason" in outputs and b"length" in bytes(outputs["finish_reason"].data):
            self._models_reason = "length"
        text = self._held + self._decode(piece, response.final)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.reason = "stop"
            return text[: min(found)]
        if response.final:
            self.reason = self._models_reason
            return text
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        safe = len(text) - max(begun, default=0)
        self._held = text[safe:]
        return text[:safe]


def head_of(model: str, *, is_chat: bool, is_streamed: bool) -> dict[str, Any]:
    """Returns the fields that an answer and each of its events begin with."""
    kind = "text_completion" if not is_chat else "chat.completion.chunk" if is_streamed else "chat.completion"
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


async def send_events(exchange: Exchange, events: AsyncIterator[object]) -> None:
    """An error comes as an event too, unless nothing has been sent yet."""

    def send(event: object) -> None:
        exchange.stream(EVENTS, b"data: %b\n\n" % msgspec.json.encode(event))

    exchange.expect_events()
    try:
        async for event in events:
            send(event)
        exchange.stream(EVENTS, b"data: [DONE]\n\n")
    except Exception as error:
        if not exchange.streaming:
            raise
        failure = Failure.of(error).in_place_of(exchange.applied)
        send(error_body(status_of(failure), failure.message) | applied_field(failure))
    exchange.stream(EVENTS, None)


async def generate(call: ModelCall, exchange: Exchange, body: CompletionBody | ChatBody) -> None:
    is_chat = isinstance(body, ChatBody)
    head = head_of(body.model, is_chat=is_chat, is_streamed=body.stream)
    choices: list[Choice] = []
    async with contextlib.aclosing(_pieces(call, exchange, body, choices)) as pieces:
        if body.stream:
            await send_events(exchange, _events(body, head, pieces, choices))
            return
        texts: dict[int, list[str]] = {}
        room = _MAX_WHOLE_CHARACTERS
        async for text in pieces:
            texts.setdefault(len(choices) - 1, []).extend(filter(None, [text]))
            if (room := room - len(text)) < 0:
                raise InvalidRequest("the answer is too long to send whole; set 'stream' or 'max_tokens'")
    entries = [
        _entry(index, choice, "message" if is_chat else "", "".join(texts[index]), role=True)
        for index, choice in enumerate(choices)
    ]
    exchange.respond(200, [msgspec.json.encode(head | {"choices": entries, "usage": _usage(choices)})])


async def _pieces(
    call: ModelCall, exchange: Exchange, body: CompletionBody | ChatBody, choices: list[Choice]
) -> AsyncGenerator[str, None]:
    """Yields the pieces of text of the last of `choices`, to which it adds one for each prompt."""
    prompts = inputs_for(call.spec, body, exchange.metadata("idempotency-key"))
    outputs = [name for name in _OUTPUTS if name in call.spec.outputs]
    for index, inputs in enumerate(prompts):
        choices.append(choice := Choice(body.stops))
        async with contextlib.aclosing(call.responses(inputs, outputs, index, len(prompts))) as responses:
            while not choice.reason:
                yield choice.take(response := await anext(responses))
                if response.on_acknowledge:
                    exchange.when_writable(response.acknowledge)
            while call.spec.stateful and not response.final:  # A cancelled turn could not be replayed.
                (response := await anext(responses)).acknowledge()


async def _events(
    body: CompletionBody | ChatBody, head: dict[str, Any], pieces: AsyncIterator[str], choices: list[Choice]
) -> AsyncIterator[object]:
    field = "delta" if isinstance(body, ChatBody) else ""
    is_first = True
    async for text in pieces:
        if text or choices[-1].reason or is_first:
            yield head | {"choices": [_entry(len(choices) - 1, choices[-1], field, text, role=is_first)]}
            is_first = False
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(choices)}


def _entry(index: int, choice: Choice, field: str, text: str, *, role: bool) -> dict[str, object]:
    said = {field: ({"role": "assistant"} if role else {}) | {"content": text}} if field else {"text": text}
    return {"index": index, **said, "logprobs": None, "finish_reason": choice.reason or None}


def _usage(choices: list[Choice]) -> dict[str, int]:
    prompt, completion = sum(c.prompt_tokens for c in choices), sum(c.completion_tokens for c in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
