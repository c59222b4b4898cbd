"""Text generation, one token for every open request in each step."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import jinja2
import numpy as np
import torch
import transformers
from tokenizers.decoders import DecodeStream

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.execution import failure_of
from shoal_cluster.backends.iterations import Stream
from shoal_cluster.backends.model import IterativeModel
from shoal_cluster.backends.transformers.constraints import Grammars
from shoal_cluster.backends.transformers.decoding import Generation
from shoal_cluster.backends.transformers.pretrained import (
    Pretrained,
    require_vocabulary,
    tensor,
    texts,
)
from shoal_cluster.backends.transformers.probe import choose_decoder
from shoal_cluster.backends.transformers.ruler import MAX_CHARACTERS_PER_TOKEN
from shoal_cluster.backends.transformers.sampling import SETTINGS, Sampling, refuse_settings_among, settings_in
from shoal_cluster.core.errors import ConfigError, InvalidRequest, context_exceeded

_DEFAULT_CONTEXT = 2048
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "context_length")
_Message = dict[str, Any]
_MAX_STOPS = 64


class Completion:
    """The text is that of all the tokens, less the prompt's, because a token's text can depend on those before it."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: list[str]) -> None:
        if len(stops) > _MAX_STOPS:
            raise InvalidRequest(f"stop has {len(stops)} strings; send at most {_MAX_STOPS}")
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._stops = list(filter(None, stops))
        self._tail = ""
        """As much of the text as a stop can reach back into."""
        self._stream = DecodeStream(skip_special_tokens=True) if tokenizer.is_fast else None
        self._fed = self._decoded = 0
        """How many tokens the stream has had, and how many characters it has given."""
        self._given = len(self._whole())
        """How many characters of the whole are the prompt's or have been returned."""

    def extend(self, tokens: list[int], *, is_last: bool) -> str:
        """Returns the text that the tokens add, without a character that may need more of them."""
        self.tokens += tokens
        text = self._whole()[self._given :] if is_last else self._next_text()
        self._given += len(text)
        if self._stops:
            recent = self._tail + text
            self.has_stopped = any(stop in recent for stop in self._stops)
            self._tail = recent[-max(map(len, self._stops)) :]
        return text

    def _next_text(self) -> str:
        if self._stream is not None:
            try:
                piece: str = self._stream.step(self._tokenizer.backend_tokenizer, self.tokens[self._fed :]) or ""
            except Exception:  # It gives up, with no class of its own, when a token changes the text before it.
                self._stream = None
            else:
                skipped = self._given - self._decoded
                self._fed = len(self.tokens)
                self._decoded += len(piece)
                return piece[skipped:]
        return self._whole().rstrip("\ufffd")[self._given :]

    def _whole(self) -> str:
        text: str = self._tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text


def _chat_prompt(tokenizer: Any, messages_json: str) -> str:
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


@dataclass
class _Progress:
    """The state of one stream."""

    generation: Generation
    completion: Completion
    is_streamed: bool
    unsent: list[str] = field(default_factory=list)


def open_decoder(folder: Path, dtype: Any, *, is_trusted: bool) -> tuple[Any, Any]:
    """Returns its tokenizer and the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted)
    require_vocabulary(tokenizer)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=is_trusted, output_loading_info=True, ignore_mismatched_sizes=True
    )
    # The library would fill these with random numbers.
    if missing := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise ConfigError(
            f"its files lack weights of the shapes that {type(model).__name__} needs, such as {missing[0]}"
        )
    return tokenizer, model


def adapt(model: Any, tokenizer: Any, max_tokens: int) -> Sampling:
    """Prepares a decoder's generation config, and raises whatever the library would for a request under it."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    sampling = Sampling(model.generation_config, tokenizer, next(filter(None, limits), _DEFAULT_CONTEXT), max_tokens)
    prompt = torch.ones((1, 1), dtype=torch.long, device=model.device)
    model.generate(prompt, attention_mask=prompt, **sampling.options({"max_tokens": 1}, 1))
    return sampling


class TextGenerator(Pretrained, IterativeModel):
    """Continues a prompt or a chat."""

    batch_size = 16
    max_wait_s = math.inf
    """How long it reads prompts between two steps. Its backend sets it."""

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        torch.set_grad_enabled(False)
        self._name = context.name
        self._tokenizer, model = open_decoder(folder, self.dtype, is_trusted=self.is_trusted)
        self._sampling = adapt(model.to(self.device), self._tokenizer, context.whole_number("max_tokens"))
        self._grammars = Grammars(self._tokenizer, model)
        self._context = self._sampling.context
        self._decoder = choose_decoder(model, self._tokenizer, self._context)
        if self._sampling.max_tokens:
            self.parameters = {"max_tokens": str(self._sampling.max_tokens)}

    def tensors(self) -> str:
        inputs = {"text_input": "STRING"}
        if self._tokenizer.chat_template:
            inputs["messages"] = "STRING"
        if self._grammars.is_possible:
            inputs["response_format"] = "STRING"
        inputs |= {name: datatype for name, (datatype, _, _) in SETTINGS.items()} | {"stream": "BOOL"}
        outputs = {"text_output": "STRING", "finish_reason": "STRING"}
        outputs |= {"prompt_tokens": "INT32", "completion_tokens": "INT32"}
        return "".join(
            [
                *(tensor("input", name, datatype, optional=True) for name, datatype in inputs.items()),
                tensor("input", "stop", "STRING", -1, optional=True),
                *(tensor("output", name, datatype) for name, datatype in outputs.items()),
            ]
        )

    def join(self, stream: Stream) -> None:
        inputs = stream.inputs
        refuse_settings_among(stream.parameters)
        prompt = self._prompt(inputs)
        asked = settings_in(inputs)
        options = self._sampling.options(asked, len(prompt))
        for response_format in texts(inputs["response_format"]) if "response_format" in inputs else ():
            if constraint := self._grammars.constraint(response_format, len(prompt)):
                options.setdefault("logits_processor", transformers.LogitsProcessorList()).append(constraint)
        generation = Generation(torch.tensor([prompt], device=self.device), options, int(asked.get("seed", 0)))
        completion = Completion(self._tokenizer, prompt, texts(inputs["stop"]) if "stop" in inputs else [])
        stream.state = _Progress(generation, completion, "stream" not in inputs or inputs["stream"].item())

    def step(self, streams: list[Stream]) -> None:
        """Gives a token to each stream that has begun, and then reads prompts for a while, the shortest first."""
        began = monotonic()
        if answering := [stream for stream in streams if stream.state.generation.is_read]:
            self._decoder.step([stream.state.generation for stream in answering])
            for stream in answering:
                self._send(stream)
        reading = [stream for stream in streams if not (stream.done or stream.state.generation.is_read)]
        reading.sort(key=lambda stream: (stream.level, stream.state.completion.prompt_length))
        # A slow step would leave the prompts little of the time, which is right only if they are less urgent.
        is_equal = reading and all(reading[0].level <= stream.level for stream in answering)
        until = monotonic() + max(self.max_wait_s, monotonic() - began if is_equal else 0)
        for stream in reading:
            self._decoder.read(stream.state.generation, until)
            self._send(stream)
            if monotonic() >= until:
                break

    def leave(self, stream: Stream) -> None:
        self._decoder.remove(stream.state.generation)

    def _prompt(self, inputs: dict[str, Any]) -> list[int]:
        given = [name for name in ("text_input", "messages") if name in inputs]
        if len(given) != 1 or any(len(array) != 1 for array in inputs.values()):
            raise InvalidRequest("send one row, with either text_input or messages")
        (text,) = texts(inputs[given[0]])
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._context:
            raise context_exceeded(self._context, f"the prompt has {len(text)} characters; shorten it")
        if given == ["messages"]:
            tokens = self._tokenizer(_chat_prompt(self._tokenizer, text), add_special_tokens=False)["input_ids"]
        else:
            tokens = self._tokenizer(text)["input_ids"]
        if not tokens:
            raise InvalidRequest("the prompt has no tokens; send some text")
        return list(tokens)

    def _send(self, stream: Stream) -> None:
        progress: _Progress = stream.state
        generation, completion = progress.generation, progress.completion
        if generation.error:
            stream.emit(failure_of(self._name, generation.error))
            return
        tokens = generation.tokens[0, len(completion.tokens) :].tolist()
        if not tokens and not generation.is_done:
            return
        progress.unsent.append(completion.extend(tokens, is_last=generation.is_done))
        is_last = generation.is_done or completion.has_stopped
        if not is_last and not progress.is_streamed:
            return
        outputs = {
            "text_output": np.array([["".join(progress.unsent)]], object),
            "prompt_tokens": np.array([[completion.prompt_length]], np.int32),
            "completion_tokens": np.array([[len(completion.tokens) - completion.prompt_length]], np.int32),
        }
        if is_last:
            has_ended = completion.has_stopped or self._sampling.has_ended(generation.tokens)
            outputs["finish_reason"] = np.array([["stop" if has_ended else "length"]], object)
        progress.unsent.clear()
        stream.send(outputs, final=is_last)
