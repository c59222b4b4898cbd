"""`shoal.Model`, the base class of a model written in Python."""

import abc
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from typing import ClassVar, TypeAlias

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.iterations import Stream
from shoal_cluster.config.signatures import Signature
from shoal_cluster.core.tensors import Array

Outputs: TypeAlias = Mapping[str, Array]

REFUSED_ROWS = "_shoal_refused_rows"


class Model(abc.ABC):
    """A model that takes a whole batch as numpy arrays. Subclass it in `<version>/model.py`.

    The server makes it without arguments and calls it from one thread. A test can do the same, with no
    server: `MyModel().infer({"x": x})`.
    """

    signatures: ClassVar[Mapping[str, Signature]] = {}
    """The signatures, by name, for TensorFlow Serving's Classify, Regress and MultiInference calls."""

    def load(self, context: ModelContext) -> None:  # noqa: B027
        """The server calls this once, before the first batch. Raising fails the load."""

    @abc.abstractmethod
    def infer(
        self, inputs: dict[str, Array]
    ) -> Outputs | Awaitable[Outputs] | Iterator[Outputs] | AsyncIterator[Outputs]:
        """Returns every output of the config, with one row for each input row. Raising fails the request at fault.

        A batch may run again after a crash or an exception, so it must have no effect outside the model.

        If it is a generator, plain or async, it is called for each request and yields that request's responses.
        """

    def refuse(self, row: int, message: str) -> None:
        """Call this from `infer` to answer a row's request with InvalidRequest. The row's outputs are discarded."""
        vars(self).setdefault(REFUSED_ROWS, {})[int(row)] = str(message)

    def unload(self) -> None:  # noqa: B027
        """The server calls this once when it stops the instance gracefully."""

    def sequence_ended(self, sequence_id: int | str, reason: str) -> None:  # noqa: B027
        """Drops what the model keeps about a sequence.

        `reason` is "ended", "closed", "expired", "restarted", "cancelled", "moved", "lost" or "unloaded".
        """

    def snapshot(self, sequence_id: int | str) -> bytes:
        """Returns what the model keeps about a sequence. With `restore`, this lets the sequence survive a crash."""
        raise NotImplementedError

    def restore(self, sequence_id: int | str, snapshot: bytes) -> None:
        """Replaces what the model keeps about a sequence with an earlier `snapshot`."""
        raise NotImplementedError


class IterativeModel(Model):
    """A streaming model that advances many requests in each step, as a language model does with each token."""

    def join(self, stream: Stream) -> None:
        """The server calls this before a request's first step. Raising fails that request alone."""

    @abc.abstractmethod
    def step(self, streams: list[Stream]) -> None:
        """Advances each of the most urgent requests, up to `max_batch_size` rows. Raising fails them all."""

    def leave(self, stream: Stream) -> None:
        """The server calls this once a request that has joined is finished or cancelled."""

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        raise NotImplementedError("an IterativeModel runs through join and step")
