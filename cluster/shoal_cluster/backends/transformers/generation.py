"""Text generation, one token for every open request in each step."""

import inspect
import json
from typing import Any

import jinja2
import numpy as np
import torch
import transformers

from shoal_cluster.backends.iterations import Stream
from shoal_cluster.backends.model import IterativeModel
from shoal_cluster.backends.transformers.caches import Caches
from shoal_cluster.backends.transformers.completion import PARAMETERS, Completion
from shoal_cluster.backends.transformers.few_rows import speed_up
from shoal_cluster.backends.transformers.pretrained import MAX_CHARACTERS_PER_TOKEN, Pretrained, tensor, texts
from shoal_cluster.core.errors import InvalidRequest

_DEFAULT_CONTEXT = 2048


class TextGenerator(Pretrained, IterativeModel):
    """Continues a prompt or a chat."""

    batch_size = 16

    def __init__(self, folder: str, device: str, trust_remote_code: bool) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        dtype = torch.float32 if device == "cpu" else "auto"
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model = load(folder, dtype=dtype, trust_remote_code=trust_remote_code).to(device)
        self._context = getattr(self._model.config, "max_position_embeddings", _DEFAULT_CONTEXT)
        takes = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"  # The library has renamed it.
        if not {self._cache_name, "position_ids"} <= takes.keys():
            raise ValueError("its architecture has no cache of keys and values that requests could share")
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._caches = Caches()
        torch.set_grad_enabled(False)
        if device == "cpu":
            speed_up(self._model)
        self._model(torch.zeros((1, 1), dtype=torch.long, device=device))  # The first pass is slow.

    def tensors(self) -> str:
        prompts = ["text_input", "messages"] if self._tokenizer.chat_template else ["text_input"]
        inputs = dict.fromkeys(prompts, "STRING") | PARAMETERS
        outputs = {"text_output": "STRING", "finish_reason": "STRING"}
        outputs |= {"prompt_tokens": "INT32", "completion_tokens": "INT32"}
        return "".join(
            [
                *(tensor("input", n, kind, -1 if n == "stop" else 1, optional=True) for n, kind in inputs.items()),
                *(tensor("output", name, kind) for name, kind in outputs.items()),
            ]
        )

    def join(self, stream: Stream) -> None:
        prompt = self._prompt(stream.inputs)
        if not 0 < len(prompt) < self._context:
            raise InvalidRequest(f"the prompt has {len(prompt)} tokens; send from 1 to {self._context - 1}")
        asked = {name: array[0] for name, array in stream.inputs.items() if name in PARAMETERS}
        stream.state = Completion(prompt, asked, self._tokenizer, self._model.generation_config, self._context)
        tokens, cache = torch.tensor([prompt], device=self._model.device), transformers.DynamicCache()
        logits = self._forward(tokens, cache)
        _send_next(stream, logits[0])
        self._caches.add(stream, cache)

    def step(self, streams: list[Stream]) -> None:
        cache, mask = self._caches.for_batch(streams)
        tokens = torch.tensor([stream.state.tokens[-1:] for stream in streams], device=mask.device)
        positions = mask.sum(1, keepdim=True) - 1
        rows = self._forward(tokens, cache, attention_mask=mask, position_ids=positions)
        for stream, logits in zip(streams, rows, strict=True):
            _send_next(stream, logits)

    def leave(self, stream: Stream) -> None:
        self._caches.remove(stream)

    def _forward(self, tokens: Any, cache: Any, **more: Any) -> Any:
        """Returns the logits of each row's next token."""
        return self._model(tokens, use_cache=True, **{self._cache_name: cache}, **self._last_only, **more).logits[:, -1]

    def _prompt(self, inputs: dict[str, Any]) -> list[int]:
        given = [name for name in ("text_input", "messages") if name in inputs]
        if len(given) != 1 or any(len(array) != 1 for array in inputs.values()):
            raise InvalidRequest("send one row, with either text_input or messages")
        (text,) = texts(inputs[given[0]])
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._context:
            raise InvalidRequest(f"the prompt has {len(text)} characters; send fewer than {self._context} tokens")
        if given == ["text_input"]:
            return list(self._tokenizer(text)["input_ids"])
        try:
            chat = self._tokenizer.apply_chat_template(json.loads(text), add_generation_prompt=True, tokenize=False)
            return list(self._tokenizer(chat, add_special_tokens=False)["input_ids"])
        except (ValueError, TypeError, LookupError, jinja2.TemplateError) as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None


def _send_next(stream: Stream, logits: Any) -> None:
    completion: Completion = stream.state
    text, reason = completion.extend(logits)
    outputs = {
        "text_output": np.array([[text]], object),
        "prompt_tokens": np.array([[completion.prompt_length]], np.int32),
        "completion_tokens": np.array([[len(completion.tokens) - completion.prompt_length]], np.int32),
    }
    stream.send(outputs | ({"finish_reason": np.array([[reason]], object)} if reason else {}), final=bool(reason))
