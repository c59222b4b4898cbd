"""Turns a request's settings into arguments for the library's `generate`, which fills in the rest."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from shoal_cluster.core.errors import InvalidRequest, context_exceeded

SETTINGS = {
    "max_tokens": ("INT32", 1, math.inf),
    "temperature": ("FP32", 0, 100),
    "top_p": ("FP32", 0, 1),
    "top_k": ("INT32", -1, math.inf),
    "repetition_penalty": ("FP32", 0.01, 100),
    "frequency_penalty": ("FP32", -2, 2),
    "presence_penalty": ("FP32", -2, 2),
    "seed": ("INT64", -math.inf, math.inf),
}
"""The datatype, the lowest value and the highest of each."""

_GREEDY_BELOW = 1e-4
_NOT_FOR_A_SERVER = (
    *("assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("cache_implementation", "cache_config", "prefill_chunk_size"),
    *("num_return_sequences", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
)
"""The fields of a generation config that change only the library's speed, or what else it returns."""
_OTHER_SETTINGS = {*vars(transformers.GenerationConfig()), "sampling_parameters", "min_tokens", "ignore_eos"}


def settings_in(inputs: Mapping[str, Any]) -> dict[str, int | float]:
    """Returns the settings among one row's inputs."""
    return {name: _number(array) for name, array in inputs.items() if name in SETTINGS}


def _number(array: Any) -> int | float:
    """A float has the value that its sender wrote: 0.01 in 32 bits is slightly less than 0.01."""
    (value,) = array.flat
    return float(str(value)) if array.dtype.kind == "f" else int(value)


def refuse_settings_among(parameters: Iterable[str]) -> None:
    """A request's other parameters may be meant for another step of an ensemble."""
    for name in parameters:
        if name in SETTINGS or name in ("stop", "response_format"):
            raise InvalidRequest(
                f"send {name!r} as an input and not as a parameter; an ensemble must pass that input on"
            )
        if name in _OTHER_SETTINGS:
            raise InvalidRequest(f"the parameter {name!r} is not supported; use the inputs {', '.join(SETTINGS)}, stop")


class Sampling:
    """Adapts a model's generation config in place, and keeps the parts that each request must be given."""

    def __init__(self, config: Any, tokenizer: Any, context: int, max_tokens: int) -> None:
        self.max_tokens: int = max_tokens or config.max_new_tokens or 0
        """The limit for a request that gives none, if there is one."""
        self.context = context
        self._max_length = min(config.max_length or context, context)
        self._samples = bool(config.do_sample)
        self._stop_strings = transformers.StoppingCriteriaList()
        if config.stop_strings:  # Making this reads the whole vocabulary.
            self._stop_strings.append(transformers.StopStringCriteria(tokenizer, config.stop_strings))
        self._ends = transformers.StoppingCriteriaList(self._stop_strings)
        if config.eos_token_id is not None:
            self._ends.append(transformers.EosTokenCriteria(config.eos_token_id))
        for name in ("max_length", "stop_strings", *_NOT_FOR_A_SERVER):
            setattr(config, name, None)

    def has_ended(self, tokens: Any) -> bool:
        """Says whether the model has ended its text, as opposed to being cut off."""
        return bool(self._ends(tokens, None))

    def options(self, asked: dict[str, Any], prompt_length: int) -> dict[str, Any]:
        for name, value in asked.items():
            _, low, high = SETTINGS[name]
            if not low <= value <= high:
                raise InvalidRequest(f"{name} is {value:g}; use a value from {low} to {high}")
        options = {
            "max_new_tokens": self._max_new_tokens(asked, prompt_length),
            "stopping_criteria": self._stop_strings,
        }
        if "repetition_penalty" in asked:
            options["repetition_penalty"] = float(asked["repetition_penalty"])
        frequency, presence = asked.get("frequency_penalty", 0), asked.get("presence_penalty", 0)
        if frequency or presence:
            penalties = _Penalties(prompt_length, frequency, presence)
            options["logits_processor"] = transformers.LogitsProcessorList([penalties])
        return options | self._choice(asked)

    def _max_new_tokens(self, asked: dict[str, Any], prompt_length: int) -> int:
        if prompt_length >= self.context:
            raise context_exceeded(self.context, f"the prompt has {prompt_length}; shorten it")
        wanted: int = asked.get("max_tokens") or self.max_tokens or self._max_length - prompt_length
        if wanted <= 0:
            raise InvalidRequest(
                f"the prompt fills the generation config's max_length of {self._max_length}; set max_tokens"
            )
        return min(wanted, self.context - prompt_length)

    def _choice(self, asked: dict[str, Any]) -> dict[str, Any]:
        asks_to_sample = "temperature" in asked or asked.get("top_p", 1) < 1 or asked.get("top_k", 0) > 0
        if not (self._samples or asks_to_sample) or asked.get("temperature", 1) < _GREEDY_BELOW:
            return {"do_sample": False}
        options: dict[str, Any] = {name: float(asked[name]) for name in ("temperature", "top_p") if name in asked}
        if "top_k" in asked:
            options["top_k"] = max(asked["top_k"], 0)
        return {"do_sample": True, **options}


class _Penalties:
    """OpenAI's two penalties, which the library lacks. They count only the tokens that have been generated."""

    def __init__(self, prompt_length: int, frequency: float, presence: float) -> None:
        self._prompt_length = prompt_length
        self._frequency = frequency
        self._presence = presence

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        generated = input_ids[:, self._prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, generated, torch.ones_like(generated, dtype=scores.dtype))
        return scores - self._frequency * counts - self._presence * (counts > 0)
