"""What a decoder does, and the decoder that runs each request through the library's own loop."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import greenlet
import torch
import transformers

_SHORT_PROMPT = 256


@dataclass(eq=False)
class Generation:
    """What one call of the library's `generate` would do after `torch.manual_seed(seed)`, a step at a time."""

    tokens: Any
    """One row, with the prompt and what has been chosen so far."""
    options: dict[str, Any]
    seed: int = 0
    is_done: bool = False
    is_read: bool = False
    """Whether the model has been through the prompt."""
    error: Exception | None = None
    """Set if this request failed alone."""

    def call(self, model: Any, **more: Any) -> Any:
        # Without a mask, the library would hide every token of the prompt that equals the padding token.
        return model.generate(self.tokens, attention_mask=torch.ones_like(self.tokens), **self.options | more)


class Decoder(abc.ABC):
    """Advances the open generations of one model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._calls: dict[Generation, greenlet.greenlet] = {}
        """The calls of the model that are suspended."""

    def read(self, generation: Generation, until: float) -> None:
        """Goes on through the prompt, and at its end takes the first step. After `until` it stops at the next layer.

        The pass is only suspended, so it computes exactly what an unbroken one would.
        """
        has_advanced = False

        def pause_if_due(module: Any, inputs: Any) -> None:
            nonlocal has_advanced
            if waits_for_gpu:  # Its kernels would otherwise only have been queued.
                torch.cuda.synchronize(self._model.device)
            if has_advanced and monotonic() >= until and greenlet.getcurrent() is call:
                self._suspend()
            has_advanced = True

        waits_for_gpu = generation.tokens.is_cuda and generation.tokens.shape[1] > _SHORT_PROMPT
        if (call := self._calls.get(generation)) is None:
            call = self._calls[generation] = greenlet.greenlet(lambda: self._begin(generation))
        with torch.nn.modules.module.register_module_forward_pre_hook(pause_if_due):
            self._resume(generation)

    def remove(self, generation: Generation) -> None:
        if (call := self._calls.pop(generation, None)) is not None:
            call.throw()

    @abc.abstractmethod
    def _begin(self, generation: Generation) -> None:
        """Reads the prompt, takes the first step and sets `is_read`."""

    @abc.abstractmethod
    def step(self, generations: Sequence[Generation]) -> None: ...

    def _resume(self, generation: Generation) -> None:
        try:
            self._calls[generation].switch()
        except Exception as error:
            generation.error = error

    def _suspend(self) -> None:
        server = greenlet.getcurrent().parent
        assert server is not None
        server.switch()


class LoneDecoder(Decoder):
    """Runs `generate` itself for each request, and suspends it after every step so that the requests take turns."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        device = model.device
        self._random = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]

    def step(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            self._resume(generation)

    def _suspend(self) -> None:
        state = self._random.get_state()
        super()._suspend()
        self._random.set_state(state)

    def _begin(self, generation: Generation) -> None:
        has_beams = generation.options.get("num_beams", self._model.generation_config.num_beams or 1) > 1

        def suspend(tokens: Any, scores: Any, **_: Any) -> bool:
            if not has_beams:  # No beam is the answer until the search has ended.
                generation.tokens = tokens
            generation.is_read = True
            self._suspend()
            return False

        self._random.manual_seed(generation.seed)
        criteria = transformers.StoppingCriteriaList([*generation.options.get("stopping_criteria", ()), suspend])
        generation.tokens = generation.call(self._model, stopping_criteria=criteria)
        generation.is_read = generation.is_done = True
