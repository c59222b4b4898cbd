"""What a decoder does, and the decoder that runs each request through the library's own loop."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import greenlet
import torch
import transformers


@dataclass(eq=False)
class Generation:
    """What one call of the library's `generate` would do after `torch.manual_seed(seed)`, a step at a time."""

    tokens: Any
    """One row, with the prompt and what has been chosen so far."""
    options: dict[str, Any]
    seed: int = 0
    is_done: bool = False
    error: Exception | None = None
    """Set if this request failed alone."""

    def call(self, model: Any, **more: Any) -> Any:
        # Without a mask, the library would hide every token of the prompt that equals the padding token.
        return model.generate(self.tokens, attention_mask=torch.ones_like(self.tokens), **self.options | more)


class Decoder(abc.ABC):
    """Advances the open generations of one model."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @abc.abstractmethod
    def start(self, generation: Generation) -> None:
        """Reads the prompt and takes the first step."""

    @abc.abstractmethod
    def step(self, generations: Sequence[Generation]) -> None: ...

    @abc.abstractmethod
    def remove(self, generation: Generation) -> None: ...


class LoneDecoder(Decoder):
    """Runs `generate` itself for each request, and suspends it after every step so that the requests take turns."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        device = model.device
        self._random = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        self._calls: dict[Generation, greenlet.greenlet] = {}

    def start(self, generation: Generation) -> None:
        self._calls[generation] = greenlet.greenlet(lambda: self._generate(generation))
        self.step([generation])

    def step(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            try:
                self._calls[generation].switch()
            except Exception as error:
                generation.error = error

    def remove(self, generation: Generation) -> None:
        self._calls.pop(generation).throw()

    def _generate(self, generation: Generation) -> None:
        server = greenlet.getcurrent().parent
        assert server is not None
        has_beams = generation.options.get("num_beams", self._model.generation_config.num_beams or 1) > 1

        def suspend(tokens: Any, scores: Any, **_: Any) -> bool:
            if not has_beams:  # No beam is the answer until the search has ended.
                generation.tokens = tokens
            state = self._random.get_state()
            server.switch()
            self._random.set_state(state)
            return False

        self._random.manual_seed(generation.seed)
        criteria = transformers.StoppingCriteriaList([*generation.options.get("stopping_criteria", ()), suspend])
        generation.tokens = generation.call(self._model, stopping_criteria=criteria)
        generation.is_done = True
