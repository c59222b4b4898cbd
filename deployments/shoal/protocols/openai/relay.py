"""Completions and chats for a model whose engine speaks OpenAI's protocol itself, and so decides what a field means."""

import contextlib
import zlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from shoal.protocols.openai import text
from shoal.protocols.openai.calls import Body, ModelCall, column
from shoal.transports.http import Exchange
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest, ModelError
from shoal_cluster.core.tensors import unpack_strings

_PREFIX_CHARACTERS = 256


class RelayedBody(Body, kw_only=True):
    """What Shoal reads of a request, and all of it for the engine."""

    stream: bool = False
    stream_options: dict[str, Any] | None = None
    is_chat: bool = False
    affinity: int = 0
    whole: str = ""


def takes_whole_requests(spec: ModelSpec) -> bool:
    return "openai_request" in spec.inputs and "openai_response" in spec.outputs


def read(fields: dict[str, Any], *, is_chat: bool) -> RelayedBody:
    own, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if other in fields:
        raise InvalidRequest(f"this route takes {own!r}, and not {other!r}")
    if not fields.get(own):
        raise InvalidRequest(f"the request needs {own!r}")
    known = {name: value for name in ("model", "stream", "stream_options") if (value := fields.get(name))}
    try:
        body = msgspec.convert(known, RelayedBody)
        body.whole = msgspec.json.encode({name: fields[name] for name in fields if name != "priority"}).decode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"the request is not valid: {error}") from None
    body.is_chat, body.affinity = is_chat, zlib.crc32(msgspec.json.encode(_beginning(fields[own])))
    return body


def _beginning(prompt: Any) -> Any:
    """Returns what all the turns of a conversation have in common: its messages up to the user's first."""
    if not isinstance(prompt, list):
        return str(prompt)[:_PREFIX_CHARACTERS]
    users = (
        index for index, message in enumerate(prompt) if isinstance(message, dict) and message.get("role") == "user"
    )
    return prompt[: next(users, 0) + 1]


async def generate(call: ModelCall, exchange: Exchange, body: RelayedBody) -> None:
    head = text.head_of(body.model, is_chat=body.is_chat, is_streamed=body.stream)
    async with contextlib.aclosing(_events(call, exchange, body, head)) as events:
        if body.stream:
            await text.send_events(exchange, events)
        elif answers := [event async for event in events]:
            exchange.respond(200, [msgspec.json.encode(answers[-1])])
        else:
            raise ModelError(f"model {call.spec.name!r} sent no answer")


async def _events(
    call: ModelCall, exchange: Exchange, body: RelayedBody, head: dict[str, Any]
) -> AsyncGenerator[dict[str, Any], None]:
    inputs = {"openai_request": column(call.spec, "openai_request", [body.whole])}
    wants_usage = not body.stream or (body.stream_options or {}).get("include_usage")
    begun: set[int] = set()
    async with contextlib.aclosing(
        call.responses(inputs, ["openai_response"], 0, 1, affinity=body.affinity)
    ) as responses:
        async for response in responses:
            if tensor := response.outputs.get("openai_response"):
                event = head | msgspec.json.decode(b"".join(unpack_strings(tensor.data)))
                for choice in event.get("choices", ()):
                    # llama.cpp leaves the role out if the first token is only a part of a character.
                    if "delta" in choice and (index := choice.get("index", 0)) not in begun:
                        begun.add(index)
                        choice["delta"].setdefault("role", "assistant")
                if not wants_usage:
                    event.pop("usage", None)
                if wants_usage or event.get("choices"):
                    yield event
            if response.on_acknowledge:
                exchange.when_writable(response.acknowledge)
