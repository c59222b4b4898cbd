"""From the seats that are wanted and the actors that exist, what to do next. Doing it twice is harmless."""

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from shoal_cluster.instance.spec import InstanceSpec

_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30
_STABLE_S = 30


class State(enum.Enum):
    """A member moves only downwards in this list."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"


class Member(msgspec.Struct):
    """An instance's actor, as the controller knows it."""

    name: str
    seat: InstanceSpec
    since: float
    state: State = State.STARTING
    node_id: str = ""
    pid: int = 0
    socket_path: str = ""
    detail: str = ""
    unwanted: bool = False
    """It still works, or may, but another should take its seat."""
    drain_serial: int = 0


@dataclass
class Actions:
    start: list[InstanceSpec] = field(default_factory=list)
    drain: list[Member] = field(default_factory=list)
    stop: list[Member] = field(default_factory=list)


def reconcile(
    wanted: Collection[InstanceSpec],
    routable: Iterable[InstanceSpec],
    members: Iterable[Member],
    may_start: Callable[[InstanceSpec], bool],
    is_drained: Callable[[Member], bool],
) -> Actions:
    """`routable` are the wanted seats that take requests already, whose number must not dip."""
    actions = Actions()
    holders: dict[InstanceSpec, Member] = {}
    spare = []
    for member in members:
        if member.state is State.DRAINING and is_drained(member):
            actions.stop.append(member)
        elif member.state in (State.STARTING, State.READY):
            if member.seat in wanted and member.seat not in holders and not member.unwanted:
                holders[member.seat] = member
            elif member.state is State.STARTING:
                actions.stop.append(member)
            else:
                spare.append(member)
    actions.start = [seat for seat in wanted if seat not in holders and may_start(seat)]

    # A spare member stands in until its successor is ready.
    filled = filled_seats(holders.values())
    vacancies = Counter(seat.revision for seat in routable if seat not in filled)
    for member in spare:
        if vacancies[member.seat.revision] > 0:
            vacancies[member.seat.revision] -= 1
        else:
            actions.drain.append(member)
    return actions


def filled_seats(members: Iterable[Member]) -> set[InstanceSpec]:
    return {member.seat for member in members if member.state is State.READY and not member.unwanted}


class Backoff:
    """A seat's first restart is immediate. Each further one in quick succession waits twice as long."""

    def __init__(self) -> None:
        self._delays: dict[InstanceSpec, tuple[float, float]] = {}

    def crashed(self, member: Member, now: float) -> float:
        stable = member.state is not State.STARTING and now > member.since + _STABLE_S
        if stable or member.seat not in self._delays:
            delay_s = 0.0
        else:
            delay_s = min(max(2 * self._delays[member.seat][0], _FIRST_BACKOFF_S), _MAX_BACKOFF_S)
        self._delays[member.seat] = (delay_s, now + delay_s)
        return delay_s

    def allows(self, seat: InstanceSpec, now: float) -> bool:
        return seat not in self._delays or now >= self._delays[seat][1]

    def keep_only(self, seats: Collection[InstanceSpec]) -> None:
        self._delays = {seat: delay for seat, delay in self._delays.items() if seat in seats}
