"""Sends the steps of each sequence one at a time, in the order in which they were submitted, and numbers them.

The number keeps a step from running after one whose outcome was unknown and which was not applied. While no outcome is
in doubt, a number that the server refuses only shows that another connection has sent steps too.
"""

import asyncio
import contextlib
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import dataclass, field

from shoal_cluster.core.errors import Applied, Code, ShoalError, Unavailable
from shoal_cluster.core.request import Request

_BEHIND_A_GAP = "an earlier step of this sequence was not applied or did not get its answer, so this one was not sent"
_MAX_SEQUENCES = 100_000
_MAX_DOUBTS = 64


@dataclass(eq=False)
class _Submitted:
    """One step's place among those of its sequence."""

    starts: bool
    skipped: bool = False
    due: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Count:
    """How far a sequence has come, as far as one connection knows."""

    latest: int = 0
    doubts: dict[Hashable, int] = field(default_factory=dict)
    """The number of each step whose outcome is unknown, by its key."""
    start: tuple[Hashable, int] = (None, 1)
    """The key and the number of the latest START."""

    def number_of(self, request: Request) -> int:
        """A START avoids the latest number, so that its next step cannot run in the earlier sequence instead."""
        if not request.start:
            return self.doubts.get(request.request_id, self.latest + 1)
        if request.request_id and request.request_id != self.start[0]:
            self.start = request.request_id, int(self.latest != 1)
        return self.start[1] if request.request_id else 1

    def note(self, request: Request, number: int, applied: Applied, *, is_new: bool) -> None:
        if applied is Applied.NO:
            return
        self.latest = number if request.start else max(self.latest, number)
        if applied is Applied.UNKNOWN:
            if len(self.doubts) < _MAX_DOUBTS:
                self.doubts[request.request_id or object()] = number
        elif is_new or request.start:
            self.doubts.clear()
        else:
            self.doubts.pop(request.request_id, None)


class ClientTurns:
    """The sequences of one connection."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[_Submitted]] = {}
        self._counts: OrderedDict[Hashable, _Count] = OrderedDict()

    @contextlib.asynccontextmanager
    async def take(self, sequence: Hashable, request: Request, *, is_new: bool) -> AsyncIterator[None]:
        """Waits for the earlier steps, and numbers this one. Raises Unavailable if one of them may not have run.

        `is_new` says that its key has never been sent.
        """
        line = self._lines.setdefault(sequence, [])
        line.append(own := _Submitted(request.start))
        try:
            if len(line) > 1:
                await _wait(own.due, request.timeout_us / 1e6)
            if own.skipped:
                raise Unavailable(_BEHIND_A_GAP)
            with self._numbered(sequence, request, is_new):
                yield
        except (ShoalError, asyncio.CancelledError) as error:
            if not (isinstance(error, ShoalError) and error.applied is Applied.YES):
                _skip(line[line.index(own) + 1 :])
            raise
        finally:
            line.remove(own)
            if line:
                line[0].due.set()
            else:
                del self._lines[sequence]

    def lose_count(self, sequence: Hashable, request: Request, error: ShoalError) -> bool:
        """Takes the number off a step that was refused for it, if that is safe, and says whether it did."""
        count = self._counts.get(sequence)
        if error.code is not Code.OUT_OF_RANGE or error.applied is not Applied.NO or request.number is None:
            return False
        if count and count.doubts:
            return False
        self._counts.pop(sequence, None)
        request.number = None
        return True

    @contextlib.contextmanager
    def _numbered(self, sequence: Hashable, request: Request, is_new: bool) -> Iterator[None]:
        if request.number is not None:  # Its caller counts the steps.
            self._counts.pop(sequence, None)
        elif request.start:
            self._remember(sequence, self._counts.get(sequence) or _Count())
        if (count := self._counts.get(sequence)) is None:
            yield
            return
        number = count.number_of(request)
        request.number = number if request.request_id else None  # The number would stand in for the key.
        try:
            yield
        except ShoalError as error:
            count.note(request, number, error.applied, is_new=is_new)
            raise
        except (asyncio.CancelledError, GeneratorExit):
            count.latest = number  # If it was not applied, the next step loses the count.
            raise
        count.note(request, number, Applied.YES, is_new=is_new)
        if request.end:
            self._counts.pop(sequence, None)

    def _remember(self, sequence: Hashable, count: _Count) -> None:
        self._counts[sequence] = count
        self._counts.move_to_end(sequence)
        if len(self._counts) > _MAX_SEQUENCES:
            self._counts.popitem(last=False)


_by_connection: weakref.WeakKeyDictionary[object, ClientTurns] = weakref.WeakKeyDictionary()


def turns_of(connection: object) -> ClientTurns:
    return _by_connection.setdefault(connection, ClientTurns())


async def _wait(due: asyncio.Event, timeout_s: float) -> None:
    try:
        await asyncio.wait_for(due.wait(), timeout_s or None)
    except TimeoutError:
        raise Unavailable("Request timeout expired behind an earlier step of its sequence") from None


def _skip(later: list[_Submitted]) -> None:
    for turn in later:
        if turn.starts:
            break
        turn.skipped = True
