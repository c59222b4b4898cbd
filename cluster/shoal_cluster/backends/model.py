"""`shoal.Model`, the base class of a model written in Python."""

import abc
from collections.abc import Mapping
from typing import ClassVar

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.config.signatures import Signature
from shoal_cluster.core.tensors import Array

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
    def infer(self, inputs: dict[str, Array]) -> Mapping[str, Array]:
        """Returns every output of the config, with one row for each input row. Raising fails the request at fault.

        A batch may run again after a crash or an exception, so it must have no effect outside the model.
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
