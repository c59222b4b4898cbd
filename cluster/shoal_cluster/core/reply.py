"""The way back from a model to whoever sent a request."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import msgspec

from shoal_cluster.core.request import Failure, Result

_MIXED = {"": ""}
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Lot:
    """The requests that make up one answer, all of which must be served by the same revisions."""

    revisions: dict[str, str] = field(default_factory=dict)
    """The revision for each model, and for each version of it that a request names."""
    is_mixed: bool = False
    """Whether one of them has gone to another revision, which the rest now go to."""
    _answered: dict[str, str] = field(default_factory=dict)

    def serve(self, model: str, pin: int, revision: str) -> None:
        """Has the rest go to a revision."""
        self.is_mixed |= self.revisions.get(key := f"{model}/{pin}", revision) != revision
        self.revisions[key] = revision

    def revision_of(self, model: str, pin: int) -> str:
        return self.revisions.get(f"{model}/{pin}", "")

    def origin(self) -> dict[str, str]:
        """Returns what to store with the answer of one that has a key."""
        return _MIXED if self.is_mixed else dict(self.revisions)

    def answered_by(self, origin: dict[str, str]) -> None:
        """Takes the `origin` of an answer, which may have been stored by an earlier attempt."""
        differs = [self._answered.setdefault(key, revision) != revision for key, revision in origin.items()]
        self.is_mixed |= origin == _MIXED or any(differs)


class Reply(msgspec.Struct, kw_only=True, eq=False):
    """Carries one request's results to its sender, and the sender's cancellation to the scheduler.

    A protocol subclasses it and implements `write`. That gets any number of responses that are not final, then one
    final response or one failure, and nothing once the request is cancelled. An ordinary request is a stream of one.
    """

    done: bool = False
    """Whether the request has had its final result or has been cancelled."""
    on_cancel: Callable[[], object] | None = None
    """Withdraws the request. Whoever holds the request sets it."""
    on_final: Callable[[Result], object] | None = None
    """Sees the final result before it is written."""

    ask_to_stop: Callable[[], object] | None = None
    """Tells a streaming model of a cancellation, and goes on reading. Its holder returns False if it cannot."""

    on_started: Callable[[], object] | None = None
    """Hears that a sequence has taken a streaming step, and may need the next before it can end this one."""

    sender: Hashable = None
    """The connection that the request came on. A full queue is shared fairly among connections."""

    outer: "Reply | None" = None
    """The reply of the request that this one's request is a part of, or that it stands in for."""

    lot: Lot | None = None

    is_fresh: Callable[[float], bool] | None = None
    """Says whether the process has been awake since the request came."""

    meter: Callable[[Result], Result] | None = None
    """Counts each result for the request's tenant, and returns what is to be written."""

    def find_lot(self) -> Lot | None:
        return (self.outer and self.outer.find_lot()) or self.lot

    def linger(self) -> Callable[[], object]:
        """Says that a cancelled request may yet reach a sequence. Returns what to call once it no longer can."""
        return self.outer.linger() if self.outer else lambda: None

    def note_effect(self) -> None:
        """Tells the pipelines around its request that it has changed a sequence, whatever its result will be."""
        if self.outer:
            self.outer.note_effect()

    def is_current(self, now: float) -> bool:
        """Says whether the request may still reach a sequence, which it may not if it could have run elsewhere."""
        return (self.is_fresh is None or self.is_fresh(now)) and (self.outer is None or self.outer.is_current(now))

    def write(self, result: Result) -> None:
        """Hands a result to the sender. Call `acknowledge` on a response that is not final once there is room."""
        raise NotImplementedError

    def send(self, result: Result) -> None:
        """Delivers a result. It never raises, so a reply that cannot be written harms no other request."""
        if self.done:
            return
        if result.final:
            self.done, self.on_cancel, self.ask_to_stop = True, None, None
            if on_final := self.on_final:
                self.on_final = None
                _call_safely(on_final, result)
        try:
            self.write(self.meter(result) if self.meter else result)
        except Exception as error:
            failure = Failure.of(error)
            if not isinstance(result, Failure):
                _call_safely(self.cancel)
                self.done = False
                self.send(failure.in_place_of(result.applied))

    def cancel(self) -> None:
        """Gives the request up. Calling it twice, or after the final result, does nothing."""
        withdraw, self.on_cancel, self.done = self.on_cancel, None, True
        self.ask_to_stop = None
        if withdraw:
            withdraw()


class CallbackReply(Reply):
    """A reply that passes each result to a function, such as a queue's `put`."""

    callback: Callable[[Result], object]

    def write(self, result: Result) -> None:
        self.callback(result)


def _call_safely(function: Callable[..., object], *arguments: object) -> None:
    try:
        function(*arguments)
    except Exception:
        _log.exception("a request's callback failed")
