"""Asks an engine for a request's choices one after another, because each would take a slot and the request has one."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec

from shoal_cluster.backends.hosted.client import MAX_ANSWER_BYTES, TOO_LARGE
from shoal_cluster.core.errors import InvalidRequest

Events = AsyncGenerator[dict[str, Any], None]
_MAX_CHOICES = 128


async def ask_in_turn(ask: Callable[[dict[str, Any]], Events], body: dict[str, Any]) -> Events:
    """Yields what the engine would for the whole request."""
    prompts, count = _prompts_of(body), _count_of(body)
    if len(prompts) * count > _MAX_CHOICES:
        raise InvalidRequest(f"the prompts times n must be at most {_MAX_CHOICES}")
    is_alone, is_streamed = len(prompts) * count == 1, body.get("stream")
    whole: dict[str, Any] = {}
    choices: list[dict[str, Any]] = []
    prompt_tokens = completion_tokens = size_bytes = 0
    for index, (prompt, repeat) in enumerate(itertools.product(prompts, range(count))):
        part = body | prompt | {"n": 1}
        if type(seed := body.get("seed")) is int and seed >= 0:
            part["seed"] = seed + repeat
        async with contextlib.aclosing(ask(part)) as events:
            async for event in events:
                if is_alone:
                    yield event
                    continue
                if usage := event.pop("usage", None):
                    prompt_tokens += 0 if repeat else usage["prompt_tokens"]
                    completion_tokens += usage["completion_tokens"]
                whole, own = event, [choice | {"index": index} for choice in event.get("choices", ())]
                if not is_streamed:
                    choices += own
                    if (size_bytes := size_bytes + len(msgspec.json.encode(own))) > MAX_ANSWER_BYTES:
                        raise InvalidRequest(TOO_LARGE)
                elif own:
                    yield event | {"choices": own}
    if not is_alone:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        yield whole | {"choices": choices, "usage": usage | {"total_tokens": prompt_tokens + completion_tokens}}


def _prompts_of(body: dict[str, Any]) -> list[dict[str, Any]]:
    """A list with a number in it is one prompt, of tokens."""
    prompts = body.get("prompt")
    if isinstance(prompts, list) and prompts and int not in map(type, prompts):
        if any(isinstance(prompt, list) and int not in map(type, prompt) for prompt in prompts):
            raise InvalidRequest("each prompt must be a text or a list of tokens")
        return [{"prompt": prompt} for prompt in prompts]
    return [{}]


def _count_of(body: dict[str, Any]) -> int:
    if type(count := body.get("n", 1)) is not int or count < 1:
        raise InvalidRequest("n must be a whole number above 0")
    for name in ("n_cmpl", "best_of"):
        if body.get(name, 1) != 1:
            raise InvalidRequest(f"{name} is not supported; use n")
    return count
