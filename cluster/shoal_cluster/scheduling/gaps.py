"""The steps that each gRPC stream must send again before any later step of their sequences may run."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, SequenceId

MAX_GAPS = 16_384
"""A stream with this many steps that were not applied takes no more."""

_TOO_MANY = Failure(Code.FAILED_PRECONDITION, "too many steps of this stream were not applied; open another")


class Place(NamedTuple):
    """Where a step stands among those of its stream."""

    sequence_id: SequenceId
    stream: Hashable
    """It is None for a step that came as a call of its own."""
    identity: Hashable
    """What a repeat has in common with it, or None if it cannot be repeated."""
    starts: bool
    is_numbered: bool

    @classmethod
    def of(cls, request: Request, stream: Hashable) -> "Place":
        is_numbered = request.number is not None
        identity: Hashable = (request.number, request.start) if is_numbered else None
        if request.is_repeatable:
            identity = request.request_id
        return cls(request.sequence_id, stream, identity, request.start, is_numbered)

    @property
    def is_keyed(self) -> bool:
        """Whether its identity is its own. Every sequence under an ID has the same numbers."""
        return isinstance(self.identity, int | str)

    @property
    def is_counted(self) -> bool:
        """Whether the numbers of later steps keep them from running without it. They do not show a missing START."""
        return self.is_numbered and not self.starts


class Gaps:
    """The gaps of one model's streams."""

    def __init__(self) -> None:
        self._gaps: dict[SequenceId, dict[Hashable, OrderedDict[Hashable, tuple[Place, Failure]]]] = {}
        """They are in order and by identity, each with what the steps behind it get."""
        self._counts: dict[Hashable, int] = {}
        self._overflowed: set[Hashable] = set()

    def add(self, place: Place, refusal: Failure, *, is_first: bool = False) -> None:
        stream = place.stream
        if self._counts.get(stream, 0) >= MAX_GAPS:
            self._overflowed.add(stream)
        elif stream is not None:
            gaps = self._gaps.setdefault(place.sequence_id, {}).setdefault(stream, OrderedDict())
            if place.identity not in gaps:
                gaps[place.identity] = place, refusal
                self._counts[stream] = self._counts.get(stream, 0) + 1
            if is_first:
                gaps.move_to_end(place.identity, last=False)

    def admit(self, place: Place) -> Failure | None:
        """Fills the gap that a step repeats. Returns its refusal if another must be filled first."""
        if place.stream in self._overflowed:
            return _TOO_MANY
        if not (gaps := self._gaps.get(place.sequence_id, {}).get(place.stream)):
            return None
        first, refusal = next(iter(gaps.values()))
        is_due = first.identity is not None and first.identity == place.identity
        if place.starts:
            self._fill(place.sequence_id, place.stream)
        elif is_due or (place.is_numbered and all(missed.is_counted for missed, _ in gaps.values())):
            self._fill(place.sequence_id, place.stream, place.identity)
        else:
            return refusal
        return None

    def note_applied(self, place: Place) -> None:
        """The step may be a repeat that has come another way. A START with a key may be a late copy."""
        for stream in list(self._gaps.get(place.sequence_id, ())):
            if place.is_keyed or place.is_counted or (place.starts and stream != place.stream):
                self._fill(place.sequence_id, stream, place.identity)

    def forget(self, stream: Hashable) -> None:
        self._overflowed.discard(stream)
        if stream in self._counts:
            for sequence_id in list(self._gaps):
                self._fill(sequence_id, stream)

    def _fill(self, sequence_id: SequenceId, stream: Hashable, identity: Hashable = None) -> None:
        """Removes one of a stream's gaps in a sequence, or without `identity` all of them."""
        streams = self._gaps.get(sequence_id, {})
        if (gaps := streams.get(stream)) is None:
            return
        for filled in list(gaps) if identity is None else gaps.keys() & {identity}:
            del gaps[filled]
            self._counts[stream] -= 1
        if not gaps:
            del streams[stream]
        if not streams:
            del self._gaps[sequence_id]
        if not self._counts[stream]:
            del self._counts[stream]
