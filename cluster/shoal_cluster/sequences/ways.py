"""The way that each sequence's START took through a stateless revision, as the journal has noted it.

Each member of an ensemble has notes of its own, so a way covers only one revision's own steps.
"""

from dataclasses import dataclass
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from shoal_cluster.sequences.journal import SUPERSEDED, Found, Lookup, Note, Row
from shoal_cluster.sequences.stored import encode

Leads: TypeAlias = dict[str, bool]
"""Whether each of some models may lead to a sequence."""

_PREFIX = b"\xc1"  # No msgpack starts with it, so this note's name is no correlation ID's.
_MAX_WAYS = 16


class Way(msgspec.Struct, array_like=True, frozen=True):
    """What decides the sequences that a step reaches, besides its correlation ID. The journal stores it."""

    pin: int
    """The version that the step names, or 0."""
    version: int
    """The version that serves it."""
    members: dict[str, Leads]
    """The models that each output needs, and under "" all of them."""
    identity: bytes = b""
    """The fingerprint of a START whose number is its only key."""
    noted_ms: int = 0
    """When it began, or ended. It also keeps a late END from closing the note of the next START."""
    has_ended: bool = False
    """From then on it binds only the steps that are run again."""

    @property
    def may_step(self) -> bool:
        return any(self.members[""].values())

    def leads_elsewhere_than(self, start: "Way") -> bool:
        pairs = ((start.members[output], self.members[output]) for output in start.members.keys() & self.members.keys())
        return any((before | after)[name] for before, after in pairs for name in before.keys() ^ after.keys())

    def is_whole_for(self, outputs: tuple[str, ...]) -> bool:
        """Says whether a request for these outputs reaches every member that may lead to a sequence."""
        needed = {name for output in outputs or ("",) for name in self.members.get(output, self.members[""])}
        return all(name in needed for name, leads in self.members[""].items() if leads)

    def risen_to(self, members: dict[str, Leads]) -> "Way":
        """A member may have become stateful while the START was on its way to it."""
        risen = {output: dict(leads) for output, leads in self.members.items()}
        for leads in risen.values():
            leads.update({name: True for name in leads if members[""].get(name)})
        return replace(self, members=risen)


_decode = msgspec.msgpack.Decoder(list[Way]).decode


def lookup_of(scope: bytes) -> Lookup:
    return Lookup(_PREFIX + scope, touch=False, note=True)


@dataclass(frozen=True, slots=True)
class Ways:
    """The ways of one correlation ID, which has at most one for each version."""

    scope: bytes
    noted: Found
    starts: list[Way]

    @classmethod
    def read(cls, scope: bytes, noted: Found, rows: list[Row]) -> "Ways":
        """`noted` answers `lookup_of`. A way is left out if a START on a stateful revision has come after it."""
        stateful_pins = {row.pin for row in rows if row.reason != SUPERSEDED}
        starts = _decode(noted.note) if noted.note else []
        return cls(scope, noted, [way for way in starts if way.pin not in stateful_pins])

    def start_of(self, step: Way, *, may_be_rerun: bool) -> Way | None:
        """Returns the open way whose START named the same version, or else the latest that could be the step's."""
        starts = [way for way in reversed(self.starts) if may_be_rerun or not way.has_ended]
        own = (way for way in starts if way.pin == step.pin and not way.has_ended)
        others = (way for way in starts if step.pin in (0, way.pin, way.version))
        return next(own, None) or max(others, key=lambda way: way.noted_ms, default=None)

    def has_begun(self, identity: bytes, window_s: float) -> bool:
        """Says whether an equal START, whose number was its only key, has lately begun a sequence that is open."""
        recent = (way for way in self.starts if self.noted.server_ms < way.noted_ms + window_s * 1e3)
        return bool(identity) and any(way.identity == identity and not way.has_ended for way in recent)

    def adding(self, new: Way) -> Note:
        others = (way for way in self.starts if way.pin != new.pin and way.version != new.version)
        return self._note([*others, replace(new, noted_ms=self.noted.server_ms)][-_MAX_WAYS:])

    def ending(self, start: Way) -> Note:
        ended = replace(start, noted_ms=self.noted.server_ms, has_ended=True)
        return self._note([ended if way is start else way for way in self.starts])

    def renewal(self) -> Note:
        """The journal forgets the notes that were written longest ago."""
        return Note(_PREFIX + self.scope, self.noted.note, self.noted.note)

    def _note(self, starts: list[Way]) -> Note:
        return Note(_PREFIX + self.scope, self.noted.note, encode(starts))
