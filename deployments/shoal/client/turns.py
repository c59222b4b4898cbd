"""Sends the steps of each sequence one at a time, in the order in which they were submitted."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from shoal_cluster.core.errors import OutcomeUnknown, Unavailable

_BEHIND_A_GAP = "an earlier step of this sequence did not get its answer, so this one was not sent"


@dataclass(eq=False)
class _Turn:
    """One step's place among those of its sequence."""

    starts: bool
    skipped: bool = False
    due: asyncio.Event = field(default_factory=asyncio.Event)


_turns: dict[object, list[_Turn]] = {}


@contextlib.asynccontextmanager
async def turn(sequence: object, *, starts: bool, has_own_key: bool) -> AsyncIterator[None]:
    """Waits for the earlier steps. Raises Unavailable if one without a key of its caller's may not have run."""
    turns = _turns.setdefault(sequence, [])
    turns.append(own := _Turn(starts))
    try:
        if len(turns) > 1:
            await own.due.wait()
        if own.skipped:
            raise Unavailable(_BEHIND_A_GAP)
        yield
    except (Unavailable, OutcomeUnknown, asyncio.CancelledError):
        for later in turns[turns.index(own) + 1 :] if not has_own_key else ():
            if later.starts:
                break
            later.skipped = True
        raise
    finally:
        turns.remove(own)
        if turns:
            turns[0].due.set()
        else:
            del _turns[sequence]
