"""Works out what a request has done to sequences from what became of its calls, in an ensemble or in a model."""

import enum
from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, Result


class Reach(enum.Flag):
    """What a gateway has seen of a model's way to sequences. An ensemble has that of all its members."""

    NONE = 0
    CALLS = enum.auto()
    """A request that it has been sent may have reached a sequence."""
    STEPS = enum.auto()
    """It is stateful, or has called a sequence."""
    UNTRIED = enum.auto()
    """It could call one, and has not answered yet."""


@dataclass(slots=True)
class Effects:
    """The outcomes of one request's calls so far."""

    stepped: bool = False
    """Whether one has advanced a sequence."""
    missed: bool = False
    """Whether one that should have has not."""
    doubted: bool = False
    needs_start: bool = False
    retry_after_s: float = 0

    def add(self, result: Result, *, was_step: bool) -> None:
        """Takes a call's final result."""
        self.stepped |= result.applied is Applied.YES
        self.doubted |= result.applied is Applied.UNKNOWN
        if isinstance(result, Failure):
            self.needs_start |= result.needs_start
            self.retry_after_s = max(self.retry_after_s, result.retry_after_s)
            self.missed |= (was_step or result.needs_start or result.missed) and result.applied is Applied.NO

    def explain(self, failure: Failure, applied: Applied) -> Failure:
        """Returns the request's own failure, with what its caller must know of these calls."""
        if failure.code is Code.RESOURCE_EXHAUSTED and not applied:  # A model can pass on only a code and a text.
            failure = msgspec.structs.replace(failure, retry_after_s=self.retry_after_s)
        return msgspec.structs.replace(failure.marked(applied), needs_start=self.needs_start, missed=self.missed)

    @property
    def applied(self) -> Applied:
        """What a failure of the request must say. One that is applied in part must be repeated to become whole."""
        if self.doubted or (self.stepped and self.missed):
            return Applied.UNKNOWN
        return Applied.YES if self.stepped else Applied.NO
