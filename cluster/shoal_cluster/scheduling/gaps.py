"""The steps that each gRPC stream must send again before any later step of their sequences may run."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, SequenceId

MAX_GAPS = 16_384
"""A stream with this many steps that were not applied takes no more."""

_TOO_MANY = Failure(Code.FAILED_PRECONDITION, "too many steps of this stream were not applied; open another")


Lane: TypeAlias = tuple[SequenceId, str]
"""A correlation ID, and the version that a step names. Each may lead to another sequence."""


class Place(NamedTuple):
    """Where a step stands among those of its stream."""

    sequence_id: SequenceId
    version: str
    stream: Hashable
    """It is None for a step that came as a call of its own."""
    identity: Hashable
    """What a repeat has in common with it, or None if it cannot be repeated."""
    starts: bool
    is_numbered: bool
    is_again: bool = False
    """Whether it is a START that its stream has sent before, which leaves the steps behind it in their sequence."""
    is_taken: bool = False
    """Whether another step has had its number, so that the next number may be due although this one is missing."""

    @property
    def lane(self) -> Lane:
        return self.sequence_id, self.version

    @property
    def begins(self) -> bool:
        return self.starts and not self.is_again

    @property
    def is_keyed(self) -> bool:
        """Whether its identity is its own. Every sequence under an ID has the same numbers."""
        return isinstance(self.identity, int | str)

    @property
    def is_counted(self) -> bool:
        """Whether the numbers of later steps keep them from running without it. They do not show a missing START."""
        return self.is_numbered and not (self.starts or self.is_taken)


class Gaps:
    """The gaps of one model's streams."""

    def __init__(self) -> None:
        self._gaps: dict[Lane, dict[Hashable, OrderedDict[Hashable, tuple[Place, Failure]]]] = {}
        """They are in order and by identity, each with what the steps behind it get."""
        self._counts: dict[Hashable, int] = {}
        self._overflowed: set[Hashable] = set()
        self._starts: dict[Hashable, OrderedDict[Lane, Hashable]] = {}
        """The key of each stream's latest START in each lane."""

    def place_of(self, request: Request, version: str, stream: Hashable) -> Place:
        """Call it once for each step that arrives."""
        is_numbered = request.number is not None
        identity: Hashable = (request.number, request.start) if is_numbered else None
        if request.is_repeatable:
            identity = request.request_id
        is_again = False
        if request.start and stream is not None:
            starts = self._starts.setdefault(stream, OrderedDict())
            is_again = starts.pop(lane := (request.sequence_id, version), None) == identity and request.is_repeatable
            starts[lane] = identity
            if len(starts) > MAX_GAPS:
                starts.popitem(last=False)
        return Place(request.sequence_id, version, stream, identity, request.start, is_numbered, is_again)

    def add(self, place: Place, refusal: Failure, *, is_first: bool = False) -> None:
        stream = place.stream
        if self._counts.get(stream, 0) >= MAX_GAPS:
            self._overflowed.add(stream)
        elif stream is not None:
            gaps = self._gaps.setdefault(place.lane, {}).setdefault(stream, OrderedDict())
            if place.identity not in gaps:
                gaps[place.identity] = place, refusal
                self._counts[stream] = self._counts.get(stream, 0) + 1
            if is_first:
                gaps.move_to_end(place.identity, last=False)

    def admit(self, place: Place) -> Failure | None:
        """Fills the gap that a step repeats. Returns its refusal if another must be filled first."""
        if place.stream in self._overflowed:
            return _TOO_MANY
        if not (gaps := self._gaps.get(place.lane, {}).get(place.stream)):
            return None
        first, refusal = next(iter(gaps.values()))
        is_due = (place.is_keyed or first.is_taken) and first.identity == place.identity
        if place.begins:
            self._fill(place.lane, place.stream)
        elif place.identity in gaps and place.starts and gaps[place.identity][0].begins:
            # The gaps before it are an earlier sequence's.
            order = list(gaps)
            self._fill(place.lane, place.stream, set(order[: order.index(place.identity) + 1]))
        elif is_due or (place.is_numbered and all(missed.is_counted for missed, _ in gaps.values())):
            self._fill(place.lane, place.stream, {place.identity})
        else:
            return refusal
        return None

    def note_applied(self, place: Place) -> None:
        """The step may be a repeat that has come another way. A START with a key may be a late copy."""
        for stream in list(self._gaps.get(place.lane, ())):
            if place.is_keyed or place.is_counted or (place.starts and stream != place.stream):
                self._fill(place.lane, stream, None if place.identity is None else {place.identity})

    def forget(self, stream: Hashable) -> None:
        self._overflowed.discard(stream)
        self._starts.pop(stream, None)
        if stream in self._counts:
            for lane in list(self._gaps):
                self._fill(lane, stream)

    def _fill(self, lane: Lane, stream: Hashable, identities: set[Hashable] | None = None) -> None:
        """Removes some of a stream's gaps in a sequence, or without `identities` all of them."""
        streams = self._gaps.get(lane, {})
        if (gaps := streams.get(stream)) is None:
            return
        for filled in list(gaps) if identities is None else gaps.keys() & identities:
            del gaps[filled]
            self._counts[stream] -= 1
        if not gaps:
            del streams[stream]
        if not streams:
            del self._gaps[lane]
        if not self._counts[stream]:
            del self._counts[stream]
