"""Writes a chat as a prompt, with the model's own template."""

import json
import re
from typing import Any

import jinja2

from shoal_cluster.core.errors import InvalidRequest

_Message = dict[str, Any]


def render(tokenizer: Any, messages_json: str) -> str:
    """Raises InvalidRequest if the template refuses a message, or would leave one out."""

    def apply(chat: list[_Message]) -> str:
        return str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    try:
        has_developer = bool(re.search("""['"]developer['"]""", tokenizer.get_chat_template()))
        messages = [_for_library(message, has_developer) for message in json.loads(messages_json)]
        parts: list[str] = []
        marked = [_marked(message, index, parts) for index, message in enumerate(messages)]
        shown = set(re.findall(r"shoal(\d+)mark", apply(marked)))
        if dropped := [part for number, part in enumerate(parts) if str(number) not in shown]:
            raise InvalidRequest(f"the model's chat template would drop {dropped[0]}; remove it")
        return apply(messages)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, jinja2.TemplateError) as error:
        raise InvalidRequest(f"the model's chat template refuses these messages: {error!s:.300}") from None


def _for_library(message: _Message, has_developer: bool) -> _Message:
    if message["role"] == "developer" and not has_developer:
        message["role"] = "system"
    if not isinstance(content := message.get("content") or "", str):
        content = "\n".join(part["text"] for part in content)
    message["content"] = content
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):  # Templates expect an object.
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return message


def _marked(message: _Message, index: int, parts: list[str]) -> _Message:
    """Replaces each thing that the message says by a mark that can be found in the prompt, and adds it to `parts`."""

    def mark(what: str) -> str:
        parts.append(f"message {index}, with its {what}")
        return f"shoal{len(parts) - 1}mark"

    marked = dict(message)
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [call | {"function": call["function"] | {"name": mark("tool_calls")}} for call in calls]
    if isinstance(content := message.get("content"), str) and content.strip():
        marked["content"] = mark("content beside tool_calls" if calls else f"role {message['role']!r:.40}")
    return marked
