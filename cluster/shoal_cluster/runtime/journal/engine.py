"""What the journal's engines have in common."""

import re
from collections.abc import Callable
from typing import Protocol

from shoal_cluster.sequences.journal import JOURNAL_FORMAT, Batch, Results

MAX_MARGIN_BYTES = 64 * 2**20
"""A store is nearly full when it has room for less than this, or for less than an eighth of its size."""


class JournalError(Exception):
    """The journal cannot be used. The text continues the words "the journal"."""


class Unreachable(JournalError):
    """The journal's server does not answer, so the batch may or may not have been applied."""


class AwaitsReplica(Unreachable):
    """The journal works, but has lost a replica just now, and will go on without it in a moment."""


class JournalEngine(Protocol):
    """Applies batches of operations durably. It opens its store on first use, and again after an error.

    Each method raises JournalError.
    """

    location: str
    """Where it is, without any password."""
    generation: int
    """It rises when writes may have been lost."""
    progressed: Callable[[], None]
    """Called again and again while a large batch is on its way."""

    def execute(self, batch: Batch) -> Results: ...

    def models(self) -> dict[str, int]:
        """Returns the name of each model in it, with the milliseconds since its last batch."""

    def delete(self, model: str) -> None: ...

    def follow_loss(self, generation: int) -> None:
        """Ends its sequences as if it had lost writes itself, unless it has reached this generation."""

    def describe(self) -> tuple[int, str]:
        """Returns its size in bytes, and which faults it survives."""

    def close(self) -> None: ...


def location_of(url: str) -> str:
    """Returns a URL without its credentials and options."""
    # A URL parser would take part of a password with an unescaped slash for the path.
    return re.sub("(?<=://).*@", "", url).partition("?")[0]


def require_format(found: int, location: str) -> None:
    if not 1 <= found <= JOURNAL_FORMAT:
        raise JournalError(
            f"at {location} has format version {found}, but this release of Shoal reads version {JOURNAL_FORMAT}; "
            "upgrade Shoal, or give --journal another place"
        )
