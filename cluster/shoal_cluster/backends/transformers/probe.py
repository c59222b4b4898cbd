"""Chooses a model's decoder, by comparing each with the library's `generate` when the model loads."""

import logging
import math
import random
from typing import Any

import torch
import transformers

from shoal_cluster.backends.transformers.batched import BatchedDecoder, obstacle
from shoal_cluster.backends.transformers.decoding import Decoder, Generation, LoneDecoder
from shoal_cluster.backends.transformers.few_rows import speed_up
from shoal_cluster.core.errors import ConfigError

_PROMPT_LENGTHS = (9, 2, 19)
_STEPS = 4
_PAUSES = 12
_TOLERANCES = {4: 2e-4, 2: 0.05}
"""By the bytes of a float: the norm of the logits' error, as a share of their spread."""
_log = logging.getLogger(__name__)


class _Script:
    """A logits processor that records what it sees, and forces fixed tokens so that two runs cannot drift apart."""

    def __init__(self, tokens: list[int]) -> None:
        self.seen: list[Any] = []
        self._tokens = tokens

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, self._tokens[len(self.seen)]] = 0
        self.seen.append(scores[0].clone())
        return forced


def choose_decoder(model: Any, tokenizer: Any, context: int) -> Decoder:
    """Raises ConfigError if no decoder gives the library's answer."""
    special = set(tokenizer.all_special_ids)
    size = min(len(tokenizer), model.config.get_text_config(decoder=True).vocab_size)
    words = [token for token in range(min(size, 1000)) if token not in special]
    draw = random.Random(0)
    texts = [draw.choices(words, k=min(length + _STEPS, context)) for length in _PROMPT_LENGTHS]
    expected = []
    for generation, script in _probes(model, texts):
        generation.call(model)
        expected += script.seen
    if model.device.type == "cpu":
        speed_up(model)
    reason = obstacle(model) or _difference(BatchedDecoder(model), model, texts, expected)
    if not reason:
        return BatchedDecoder(model)
    name = type(model).__name__
    if difference := _difference(LoneDecoder(model), model, texts, expected):
        raise ConfigError(f"{name} cannot serve several requests at once, because {difference}; use a Python model")
    _log.warning("%s runs each request alone, which is slower under load, because %s", name, reason)
    return LoneDecoder(model)


def _probes(model: Any, texts: list[list[int]]) -> list[tuple[Generation, _Script]]:
    probes = []
    for text in texts:
        script = _Script(text[-_STEPS:])
        options = {"max_new_tokens": _STEPS, "do_sample": False, "num_beams": 1, "eos_token_id": None, "max_time": None}
        options |= {"forced_eos_token_id": None, "exponential_decay_length_penalty": None}
        options["logits_processor"] = transformers.LogitsProcessorList([script])
        probes.append((Generation(torch.tensor([text[:-_STEPS]], device=model.device), options), script))
    return probes


def _difference(decoder: Decoder, model: Any, texts: list[list[int]], expected: list[Any]) -> str:
    """Returns how the decoder differs from the library, or "" if it does not."""
    probes = _probes(model, texts)
    try:
        _run_staggered(decoder, [generation for generation, _ in probes])
        got = torch.stack([logits for _, script in probes for logits in script.seen])
    except Exception as error:
        return f"a trial with several requests raised {error!r:.200}"
    wanted = torch.stack(expected)
    allowed = wanted > torch.finfo(torch.float16).min  # The generation config may have ruled tokens out.
    if (got - wanted)[allowed].square().mean().sqrt() <= _TOLERANCES[model.dtype.itemsize] * wanted[allowed].std():
        return ""
    return "a trial with several requests gave other logits than the library"


def _run_staggered(decoder: Decoder, waiting: list[Generation]) -> None:
    """One prompt is read at a time, so requests leave at different times. Steps come between the layers of a read."""
    running: list[Generation] = []
    while waiting or running:
        for _ in range(_PAUSES):
            if waiting and not (waiting[0].is_read or waiting[0].error):
                decoder.read(waiting[0], 0)
        if running:
            decoder.step(running)
        if waiting and not (waiting[0].is_read or waiting[0].error):
            decoder.read(waiting[0], math.inf)
        running += waiting[:1]
        del waiting[:1]
        for generation in list(running):
            if generation.error:
                raise generation.error
            if generation.is_done:
                running.remove(generation)
                decoder.remove(generation)
