"""Measures texts against a model's limit of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal_cluster.core.errors import InvalidRequest, context_exceeded

MAX_CHARACTERS_PER_TOKEN = 100
"""Text is measured by this before it is tokenised, which would hold up the other requests if it were huge."""
SHORT_CHARACTERS = 4096
NO_REAL_LIMIT = 2**20
"""A tokenizer that has no limit gives a huge number for it."""
REMEDY = "shorten it, or set truncate to true in the request or in the model's parameters"
_LEAST_READ_CHARACTERS = 2**18
_DEFAULT_LIMIT = 1024  # Attention's memory grows with the square of the length.


@dataclass
class Measured:
    """A text, or so much of it that the library keeps the same tokens, with its number of tokens."""

    text: str
    count: int
    is_whole: bool = True

    def __str__(self) -> str:
        return str(self.count) if self.is_whole else f"more than {self.count}"


class Ruler:
    """Measures texts against a model's limit. Tokenising all of a huge one would hold up the other requests."""

    def __init__(self, count: Callable[[list[str]], list[int]], limit: float, keeps_end: bool) -> None:
        self.limit = limit
        self._count = count
        self._keeps_end = keeps_end
        self._max_characters = max(_LEAST_READ_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * limit)

    def fit(self, texts: list[str], may_cut: list[bool]) -> list[Measured | InvalidRequest]:
        """Measures texts, and refuses those that are too long and must not be cut."""
        fitted = self.measure(texts)
        for index, measured in enumerate(fitted):
            if isinstance(measured, Measured) and measured.count > self.limit and not may_cut[index]:
                problem = f"the text that begins {texts[index][:40]!r} has {measured}; {REMEDY}"
                fitted[index] = context_exceeded(int(self.limit), problem)
        return fitted

    def measure(self, texts: list[str]) -> list[Measured | InvalidRequest]:
        short = [text for text in dict.fromkeys(texts) if len(text) <= SHORT_CHARACTERS]
        found: dict[str, Measured | InvalidRequest] = {}
        if short:
            found |= {text: Measured(text, count) for text, count in zip(short, self._count(short), strict=True)}
        found |= {text: self._measure_long(text) for text in dict.fromkeys(texts) if text not in found}
        return [found[text] for text in texts]

    def _measure_long(self, text: str) -> Measured | InvalidRequest:
        size = SHORT_CHARACTERS
        while size < self._max_characters:
            size = int(min(4 * size, self._max_characters))
            part = text[-size:] if self._keeps_end else text[:size]
            (count,) = self._count([part])
            if size >= len(text) or count > 2 * self.limit:  # The cut can change the tokens that are near it.
                return Measured(part, count, size >= len(text))
        return InvalidRequest(f"a text has only {count} tokens in {size} characters, and goes on; remove its padding")


def ruler_of(tokenizer: Any, network: Any) -> Ruler:
    """Also has the tokenizer cut at the network's limit, if it states none of its own."""
    if tokenizer.model_max_length >= NO_REAL_LIMIT:
        positions = getattr(network.config, "max_position_embeddings", None) or 0
        # RoBERTa's positions begin after that of the padding token.
        first = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", -1) + 1
        tokenizer.model_max_length = positions - first if positions > 0 else _DEFAULT_LIMIT
    return Ruler(
        lambda rows: list(map(len, tokenizer(rows, verbose=False)["input_ids"])),
        tokenizer.model_max_length,
        tokenizer.truncation_side == "left",
    )
