"""One request's text as it grows: the choice of each token, and the reason to stop."""

import math
from typing import Any

import torch
import transformers

from shoal_cluster.backends.transformers.pretrained import texts
from shoal_cluster.core.errors import InvalidRequest

PARAMETERS = {
    "max_tokens": "INT32",
    "temperature": "FP32",
    "top_p": "FP32",
    "top_k": "INT32",
    "repetition_penalty": "FP32",
    "seed": "INT64",
    "stop": "STRING",
}
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, math.inf),
    "repetition_penalty": (0.01, 100),
}
_GREEDY_BELOW = 1e-4
_MAX_STOPS = 64


class Completion:
    """What a request leaves out comes from the model's generation config."""

    def __init__(self, prompt: list[int], asked: dict[str, Any], tokenizer: Any, defaults: Any, context: int) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self._tokenizer = tokenizer
        self._stops = list(filter(None, texts(asked.pop("stop")))) if "stop" in asked else []
        numbers = {name: array.item() for name, array in asked.items()}
        if len(self._stops) > _MAX_STOPS:
            raise InvalidRequest(f"stop has {len(self._stops)} strings; send at most {_MAX_STOPS}")
        for name, (low, high) in _RANGES.items():
            if not low <= numbers.get(name, low) <= high:
                raise InvalidRequest(f"{name} is {numbers[name]:g}; use a value from {low} to {high}")
        self._limit = min(context, len(prompt) + numbers.get("max_tokens", context))
        ends = defaults.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._processors, samples = _processors(numbers, defaults)
        self._random = torch.Generator().manual_seed(numbers.get("seed", 0)) if samples else None
        self._sent = 0

    def extend(self, logits: Any) -> tuple[str, str]:
        """Adds a token. Returns the new text, and "stop" or "length" if that was the last."""
        if self._processors:
            logits = self._processors(torch.tensor([self.tokens]), logits[None].float().cpu())[0]
        token = torch.multinomial(logits.softmax(0), 1, generator=self._random) if self._random else logits.argmax()
        self.tokens.append(int(token))
        text = self._tokenizer.decode(
            self.tokens[self.prompt_length :], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        stops = self.tokens[-1] in self._ends or any(stop in text for stop in self._stops)
        reason = "stop" if stops else "length" if len(self.tokens) >= self._limit else ""
        text = text if reason else text.rstrip("\ufffd")  # A character may take several tokens.
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        return new, reason


def _processors(numbers: dict[str, Any], defaults: Any) -> tuple[Any, bool]:
    """Also returns whether tokens are sampled."""

    def setting(name: str, neutral: float) -> Any:
        return numbers.get(name, getattr(defaults, name) or neutral)

    found = transformers.LogitsProcessorList()
    if (penalty := float(setting("repetition_penalty", 1))) != 1:
        found.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
    wants_sampling = defaults.do_sample or numbers.keys() & {"temperature", "top_p", "top_k"}
    if not wants_sampling or (temperature := float(setting("temperature", 1))) < _GREEDY_BELOW:
        return found, False
    found.append(transformers.TemperatureLogitsWarper(temperature))
    if top_k := setting("top_k", 0):
        found.append(transformers.TopKLogitsWarper(top_k))
    if (top_p := setting("top_p", 1)) < 1:
        found.append(transformers.TopPLogitsWarper(top_p))
    return found, True
