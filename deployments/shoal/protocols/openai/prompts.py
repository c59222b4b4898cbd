"""Turns the body of a completion or a chat into a model's inputs, which it finds by their names."""

import json
import secrets
import zlib
from typing import Annotated, Any

import msgspec

from shoal.protocols.openai.calls import Body, column
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Tensor

NEUTRAL = {"n": 1, "best_of": 1, "echo": False, "logprobs": False, "logit_bias": {}, "suffix": "", "tools": []} | {
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
"""The values at which the parameters that Shoal lacks change nothing."""

_NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_SAMPLING = (*_NEUTRAL_SAMPLING, "max_tokens", "seed", "top_k", "repetition_penalty")
_DEFAULT_COMPLETION_TOKENS = 16
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _StreamOptions(msgspec.Struct):
    """The options of a streamed answer."""

    include_usage: bool = False


class GenerationBody(Body, kw_only=True):
    """The fields that completions and chats share."""

    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=16)] = msgspec.field(default_factory=list)
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionBody(GenerationBody, kw_only=True):
    """A request to continue one or several prompts."""

    prompt: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=128)]


class ChatBody(GenerationBody, kw_only=True):
    """A request for the next message of a chat."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_completion_tokens: _Count | None = None


def inputs_for(spec: ModelSpec, body: CompletionBody | ChatBody, key: str | None) -> list[dict[str, Tensor]]:
    """Returns the inputs for each prompt. `key` is the request's Idempotency-Key."""
    if isinstance(body, CompletionBody):
        name, prompts = "text_input", [body.prompt] if isinstance(body.prompt, str) else body.prompt
    elif "messages" in spec.inputs:
        name, prompts = "messages", [json.dumps(list(map(_plain, body.messages)))]
    else:
        name, prompts = "text_input", [_transcript(list(map(_plain, body.messages)))]
    if name not in spec.inputs or "text_output" not in spec.outputs:
        raise InvalidRequest(f"model {spec.name!r} does not generate text, which takes text_input and text_output")
    shared = {name: column(spec, name, values, as_rows=False) for name, values in _settings(spec, body, key).items()}
    return [shared | {name: column(spec, name, [prompt])} for prompt in prompts]


def _settings(spec: ModelSpec, body: CompletionBody | ChatBody, key: str | None) -> dict[str, list[Any]]:
    asked = {name: value for name in _SAMPLING if (value := getattr(body, name)) is not None}
    has_json = "sampling_parameters" in spec.inputs
    if isinstance(body, ChatBody) and body.max_completion_tokens:
        asked["max_tokens"] = body.max_completion_tokens
    elif isinstance(body, CompletionBody) and (has_json or "max_tokens" in spec.inputs):
        asked.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    if has_json and not spec.seed_input:
        asked.setdefault("seed", zlib.crc32(key.encode(errors="replace")) if key else secrets.randbits(31))
    if "random_seed" in spec.inputs and "seed" in asked:
        asked["random_seed"] = asked.pop("seed")
    settings = {name: [asked.pop(name)] for name in list(asked) if name in spec.inputs}
    if has_json:
        settings["sampling_parameters"] = [json.dumps(asked)]
    elif refused := [name for name, value in asked.items() if value != _NEUTRAL_SAMPLING.get(name)]:
        raise InvalidRequest(f"the parameter {refused[0]!r} is not supported, as model {spec.name!r} has no such input")
    for name in ("stop", "stop_words") if body.stops else ():
        if name in spec.inputs and spec.inputs[name].datatype == "BYTES" and spec.inputs[name].shape[-1] == -1:
            settings[name] = body.stops
    flags = {"stream": spec.decoupled, "exclude_input_in_output": True, "return_finish_reason": True}
    return settings | {name: [value] for name, value in flags.items() if name in spec.inputs}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Joins a message's parts, as chat templates expect one string."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not isinstance(message.get("role"), str):
        raise InvalidRequest("each of the 'messages' needs a role")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InvalidRequest("the content of the 'messages' can only be text")
    return message | {"content": "".join(part["text"] for part in parts)}


def _transcript(messages: list[dict[str, Any]]) -> str:
    if len(messages) == 1:
        return str(messages[0]["content"])
    return "".join(f"{message['role']}: {message['content']}\n" for message in messages) + "assistant:"
