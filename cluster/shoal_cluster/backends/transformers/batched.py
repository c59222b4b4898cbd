"""The decoder whose requests share each pass through the model. The library still chooses their tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shoal_cluster.backends.transformers.decoding import Decoder, Generation


def obstacle(model: Any) -> str:
    """Returns a reason not to batch that no short probe could show, or "" if there is none."""
    config = model.config.get_text_config(decoder=True)
    if (model.generation_config.num_beams or 1) > 1:
        return "its generation config asks for beam search"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "LongRoPE encodes every position by the longest row of a batch"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature would count a row's padding"
    if type(model).prepare_inputs_for_generation is not transformers.GenerationMixin.prepare_inputs_for_generation:
        return "its architecture prepares each step in a way of its own"
    if set(map(type, transformers.DynamicCache(config=config).layers)) - {DynamicLayer, DynamicSlidingWindowLayer}:
        return "its layers keep other state than keys and values"
    return ""


class BatchedDecoder(Decoder):
    """Keeps the batch's cache, padded on the left, and rebuilds it only when a request joins or leaves."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._choosers: dict[Generation, _Chooser] = {}
        self._apart: dict[Generation, list[tuple[Any, Any]]] = {}
        """The keys and values of each layer, for the requests that are not in the batch."""
        self._rows: list[Generation] = []
        self._cache: Any = None
        self._mask: Any = None

    def _begin(self, generation: Generation) -> None:
        chooser = generation.call(self._model, custom_generate=_Chooser)
        chooser.random.manual_seed(generation.seed)
        cache = transformers.DynamicCache()  # Without the config, sliding layers keep every position as the others do.
        (logits,) = self._forward(generation.tokens, cache)
        self._apart[generation] = [(layer.keys, layer.values) for layer in cache.layers]
        self._choosers[generation] = chooser
        chooser.extend(generation, logits)
        generation.is_read = True

    def step(self, generations: Sequence[Generation]) -> None:
        if list(generations) != self._rows:
            self._take_apart()
            self._join([self._apart.pop(generation) for generation in generations])
            self._rows = list(generations)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        tokens = torch.cat([generation.tokens[:, -1:] for generation in generations])
        positions = self._mask.sum(1, keepdim=True) - 1
        rows = self._forward(tokens, self._cache, attention_mask=self._mask, position_ids=positions)
        for generation, logits in zip(generations, rows, strict=True):
            self._choosers[generation].extend(generation, logits)

    def remove(self, generation: Generation) -> None:
        super().remove(generation)
        self._choosers.pop(generation, None)
        if generation in self._rows:
            self._take_apart()
        self._apart.pop(generation, None)

    def _forward(self, tokens: Any, cache: Any, **more: Any) -> Any:
        """Returns the logits of each row's next token."""
        return self._model(tokens, cache=cache, use_cache=True, logits_to_keep=1, **more).logits[:, -1]

    def _take_apart(self) -> None:
        for row, generation in enumerate(self._rows):
            own = (slice(row, row + 1), slice(None), slice(-int(self._mask[row].sum()), None))
            self._apart[generation] = [(layer.keys[own], layer.values[own]) for layer in self._cache.layers]
        self._rows = []
        self._cache = self._mask = None

    def _join(self, caches: list[list[tuple[Any, Any]]]) -> None:
        first_keys = [cache[0][0] for cache in caches]
        longest = max(keys.shape[2] for keys in first_keys)

        def stacked(tensors: Sequence[Any]) -> Any:
            return torch.cat([torch.nn.functional.pad(t, (0, 0, longest - t.shape[2], 0)) for t in tensors])

        self._cache = transformers.DynamicCache()
        for index, layer in enumerate(zip(*caches, strict=True)):
            self._cache.update(*map(stacked, zip(*layer, strict=True)), index)
        rows = [[0] * (longest - keys.shape[2]) + [1] * keys.shape[2] for keys in first_keys]
        self._mask = torch.tensor(rows, device=first_keys[0].device)


class _Chooser:
    """Takes the place of the library's loop in `generate`, to get the rules that it has prepared for one request."""

    def __init__(
        self,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_: Any,
    ) -> None:
        self.random = torch.Generator(input_ids.device)
        self._processors = logits_processor
        self._criteria = stopping_criteria
        self._samples = generation_config.do_sample

    def extend(self, generation: Generation, logits: Any) -> None:
        try:
            scores = self._processors(generation.tokens, logits[None].float())
            if self._samples:
                token = torch.multinomial(scores.softmax(1), 1, generator=self.random)
            else:
                token = scores.argmax(1, keepdim=True)
            generation.tokens = torch.cat([generation.tokens, token], 1)
            generation.is_done = bool(self._criteria(generation.tokens, None))
        except Exception as error:  # Its own settings can leave it no token to sample.
            generation.error = error
