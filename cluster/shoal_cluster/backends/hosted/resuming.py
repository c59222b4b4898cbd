"""Lets a stream of plain text go on after a kill, although an engine rarely gives the same tokens twice.

The router keeps the text that the reader has. The next engine is made to begin with it, and it is left out again.
"""

import contextlib
from typing import Any

from shoal_cluster.backends.hosted.choices import Events
from shoal_cluster.core.errors import ModelError

_NOT_PLAIN = ("tools", "functions", "response_format", "grammar", "json_schema", "echo", "grammar_lazy")


def can_resume(body: dict[str, Any]) -> bool:
    """Says whether a request streams one choice of free text, which begins with the engine's first token."""
    prompt, messages = body.get("prompt", ""), body.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else {}
    is_new_text = isinstance(prompt, str) and isinstance(last, dict) and last.get("role") != "assistant"
    return bool(body.get("stream")) and body.get("n", 1) == 1 and is_new_text and not any(map(body.get, _NOT_PLAIN))


def text_of(event: dict[str, Any]) -> str | None:
    """Returns None if the event says anything but more text, such as a call of a tool or why the text has ended."""
    match event.get("choices"):
        case [{"finish_reason": str()}]:
            return None
        case [{"text": str(text)}]:
            return text
        case [{"delta": dict(delta)}] if delta.keys() <= {"role", "content"}:
            return delta.get("content") or ""
    return None


async def beyond(sent: str, events: Events) -> Events:
    """Yields what comes after a text with which the events begin."""
    at, has_caught_up = 0, False
    async with contextlib.aclosing(events):
        async for event in events:
            choice = event["choices"][0] if event.get("choices") else {}
            holder, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
            if has_caught_up or not choice:
                yield event
                continue
            text = holder.get(name) or ""
            if not text.startswith(again := sent[at : at + len(text)]):
                raise ModelError("the instance died, and another could not go on with the same text")
            at += len(again)
            if again:
                holder[name] = text.removeprefix(again)
            if has_caught_up := text_of(event) != "":
                yield event
