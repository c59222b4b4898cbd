"""Turns the body of a completion or a chat into a model's inputs, which it finds by their names."""

import json
import secrets
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import msgspec

from shoal.protocols.openai.calls import Body, column, no_such_input
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Tensor

_NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
_NEUTRAL_SAMPLING |= {"frequency_penalty": 0, "presence_penalty": 0}
_SAMPLING = (*_NEUTRAL_SAMPLING, "max_tokens", "seed")
_DEFAULT_COMPLETION_TOKENS = 16
_Stop = Annotated[str, msgspec.Meta(max_length=256)]
_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _StreamOptions(msgspec.Struct):
    """The options of a streamed answer."""

    include_usage: bool | None = None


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
    response_format: dict[str, Any] | None = None
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        **dict.fromkeys(["n", "best_of"], (1,)),
        **dict.fromkeys(["echo", "logprobs"], (False,)),
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "logit_bias": [{}],
        "modalities": [["text"]],
        "suffix": [""],
        "top_logprobs": [0],
        "verbosity": ["medium"],
    }

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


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
    has_own_limit = "max_tokens" in spec.config.parameters
    if isinstance(body, ChatBody) and body.max_completion_tokens:
        asked["max_tokens"] = body.max_completion_tokens
    elif isinstance(body, CompletionBody) and (has_json or "max_tokens" in spec.inputs) and not has_own_limit:
        asked.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    if asked.get("top_k") == -1 and ("top_k" in spec.inputs or not has_json):  # Both -1 and 0 mean no limit.
        asked["top_k"] = 0
    if has_json and not spec.seed_input:
        asked.setdefault("seed", zlib.crc32(key.encode(errors="replace")) if key else secrets.randbits(31))
    if "random_seed" in spec.inputs and "seed" in asked:
        asked["random_seed"] = asked.pop("seed")
    settings = {name: [asked.pop(name)] for name in list(asked) if name in spec.inputs}
    if has_json:
        settings["sampling_parameters"] = [json.dumps(asked)]
    elif refused := [name for name, value in asked.items() if value != _NEUTRAL_SAMPLING.get(name)]:
        neutral = _NEUTRAL_SAMPLING.get(refused[0])
        raise no_such_input(spec, refused[0], "leave it out" if neutral is None else f"leave it out or send {neutral}")
    if body.response_format not in (None, {"type": "text"}):
        if "response_format" not in spec.inputs:
            raise no_such_input(spec, "response_format")
        settings["response_format"] = [json.dumps(body.response_format)]
    if body.stops:
        for name in ("stop", "stop_words"):
            if name in spec.inputs and spec.inputs[name].datatype == "BYTES" and spec.inputs[name].shape[-1] == -1:
                settings[name] = body.stops
    flags = {"stream": spec.decoupled, "exclude_input_in_output": True, "return_finish_reason": True}
    return settings | {name: [value] for name, value in flags.items() if name in spec.inputs}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Joins a message's parts, as chat templates expect one string. They also take an empty field for a given one."""
    has_content = isinstance(message.get("content"), str | list)
    message = {name: value for name, value in message.items() if value}
    if not isinstance(message.get("role"), str):
        raise InvalidRequest("each of the 'messages' needs a role")
    if unsupported := message.keys() & {"audio", "function_call"}:
        raise InvalidRequest(f"the field {min(unsupported)!r} of the 'messages' is not supported; leave it out")
    if not (has_content or message.keys() & {"content", "tool_calls", "refusal"} or message["role"] == "assistant"):
        raise InvalidRequest("each of the 'messages' needs text as its content")
    content = message.get("content") or message.pop("refusal", "")
    parts = content if isinstance(content, list) else [{"text": content}]
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest("the content of the 'messages' can only be text")
    return message | {"content": "\n".join(texts)}


def _transcript(messages: list[dict[str, Any]]) -> str:
    if any("tool_calls" in message for message in messages):
        raise InvalidRequest(
            "the field 'tool_calls' of the 'messages' needs a model with a chat template; leave it out"
        )
    if len(messages) == 1:
        return str(messages[0]["content"])
    roles = ["system" if message["role"] == "developer" else message["role"] for message in messages]
    return (
        "".join(f"{role}: {message['content']}\n" for role, message in zip(roles, messages, strict=True)) + "assistant:"
    )
