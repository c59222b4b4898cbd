"""Keeps a generation to the JSON that its `response_format` asks for. The library llguidance knows the grammar."""

import functools
import json
import math
from typing import Any

import llguidance
import llguidance.hf
import torch

from shoal_cluster.core.errors import InvalidRequest, ModelError

_MAX_CHARACTERS = 2**18
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""A small model that may choose its white space can go on with it for ever."""


class Grammars:
    """Makes the constraints for one model."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        self._model = model

    @property
    def is_possible(self) -> bool:
        """A constraint follows one row of tokens, and must be able to end it."""
        config = self._model.generation_config
        return bool(self._tokenizer.is_fast and (config.num_beams or 1) == 1 and config.eos_token_id is not None)

    def constraint(self, response_format: str, prompt_length: int) -> "Constraint | None":
        if (schema := _schema_of(response_format)) is None:
            return None
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_COMPACT)
        except ValueError as error:
            raise InvalidRequest(f"the schema of response_format is not valid: {error!s:.300}") from None
        if (matcher := llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)).is_error():
            raise InvalidRequest(f"the schema of response_format cannot be used: {matcher.get_error()[:300]}")
        return Constraint(matcher, prompt_length)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        size = max(self._model.config.get_text_config(decoder=True).vocab_size, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, size, self._model.generation_config.eos_token_id)


class Constraint:
    """A logits processor, which rules out the tokens that the grammar does not allow next."""

    def __init__(self, matcher: Any, prompt_length: int) -> None:
        self._matcher = matcher
        self._consumed = prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._matcher.consume_tokens(input_ids[0, self._consumed :].tolist())
        self._consumed = input_ids.shape[1]
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(f"the schema of response_format cannot be followed: {self._matcher.get_error()[:300]}")
        scores = scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -math.inf)
        if scores.max() == -math.inf:
            raise ModelError("the generation config forbids every token that response_format allows")
        return scores


def _schema_of(response_format: str) -> Any:
    """Reads the field as OpenAI defines it. Returns None for plain text."""
    if len(response_format) > _MAX_CHARACTERS:
        raise InvalidRequest(f"response_format has more than {_MAX_CHARACTERS} characters; shorten its schema")
    try:
        asked = json.loads(response_format)
    except (ValueError, RecursionError):
        asked = None
    match asked:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise InvalidRequest("response_format needs the type text, json_object, or json_schema with its json_schema.schema")
