"""One request's text as it grows."""

from typing import Any

from tokenizers.decoders import DecodeStream

from shoal_cluster.core.errors import InvalidRequest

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
