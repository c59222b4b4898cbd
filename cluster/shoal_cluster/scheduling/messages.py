"""What a router and an instance say to each other about stateless requests."""

from typing import TypeAlias

import msgspec

from shoal_cluster.request import Failure, Request, Response
from shoal_cluster.tensors import Shape

Layout: TypeAlias = tuple[Shape | str | None, ...]


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Run(Message):
    batch: int
    requests: list[Request]
    rows: int
    layout: Layout | None
    """The instance may join batches of equal layout. None runs alone."""
    level: int
    waited_s: float
    staged: bool
    """The router counts these requests as waiting until it hears Started."""


class Drop(Message):
    """Nobody waits for this request any more."""

    batch: int
    index: int


class Part(Message):
    """One response of a decoupled model. It may come before or after its batch is Done."""

    batch: int
    index: int
    result: Response | Failure
    final: bool
    wants_credit: bool


class Credit(Message):
    """The reader has taken a part that wanted to know."""

    batch: int
    index: int


class Ping(Message):
    pass


class Pong(Message):
    pass


class Waiting(Message):
    """A batch that its router took to start at once has to wait for another router's."""

    batch: int


class Started(Message):
    batch: int


class Timing(msgspec.Struct, array_like=True, gc=False):
    rows: int = 0
    """Of the whole execution, or 0 if the router of another batch in it counts the execution."""
    waited_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class Done(Message):
    batch: int
    results: list[Response | Failure | None]
    """None for a request that was dropped, or whose responses come as parts."""
    timing: Timing
    raised: bool = False
    shared: bool = False
    """Other routers have been using the instance too."""
