"""The messages between a router and an instance of a stateless model.

A message is encoded as an array of its tag and its fields. Changing a tag, or the order or type of fields, needs a new
`FORMAT_VERSION`. Renaming a class or a field does not.
"""

from typing import Any, TypeAlias

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import ENCODING_ERRORS, Failure, Request, Response
from shoal_cluster.core.tensors import Buffer, Shape

Layout: TypeAlias = tuple[Shape | str | None, ...]


class Message(msgspec.Struct, array_like=True, gc=False):
    """The base of everything that is sent over a link. Each subclass has a number of its own as its tag."""


class Run(Message, tag=10):
    """Asks an instance to run a batch."""

    batch: int
    requests: list[Request | Failure]
    """A failure stands for a request that could not be sent. The instance returns it as that request's result."""
    rows: int
    layout: Layout | None
    """The instance may join batches that have equal layouts. A batch with None runs alone."""
    level: int
    waited_s: float
    staged: bool
    """Whether the router counts these requests as waiting until the instance sends `Started`."""
    may_call: bool = False
    """Whether it is one request with a key, whose calls may reach sequences."""
    peer_served: bool = False
    """Whether another instance has served a request that this one has failed since its last success."""
    on_probation: bool = False
    """Whether it is a suspect. An instance takes the stream of one only while it has no other router's."""
    urgency: tuple[int, int] | None = None
    """The most urgent level that any instance has seen lately, and for how many more seconds that counts."""


class Cleared(Message, tag=26):
    """Says that a router's suspect is no longer on probation."""


class Drop(Message, tag=11):
    """Tells an instance that nobody waits for a request any more."""

    batch: int
    index: int
    reads_on: bool = False
    """Whether the model is only told so, and what it still sends is passed on."""


class Credit(Message, tag=12):
    """Tells an instance that the reader has taken a response which had `wants_credit` set."""

    batch: int
    index: int


class Ping(Message, tag=13):
    """Asks a quiet peer whether it is alive. A stateless instance sends it before its model may reach a sequence."""


class Pong(Message, tag=14):
    """Answers a `Ping`."""


class Waiting(Message, tag=15):
    """Tells a router that a batch which it expected to start at once is waiting behind another router's."""

    batch: int


class Started(Message, tag=16):
    """Tells a router that a waiting batch has started, or that its batch runs together with another router's."""

    batch: int
    joined: bool = False


class Part(Message, tag=17):
    """Carries one response of a decoupled model. It may arrive before or after its batch's `Done`."""

    batch: int
    result: Response | Failure
    index: int
    wants_credit: bool


class Backlog(Message, tag=19):
    """Says how much waits at a router for room at an instance: rows of streams, or sequences without a slot."""

    size: int = 0
    level: int = 0
    """This and the next two describe the most urgent."""
    waited_s: float = 0
    rows: int = 1
    last_level: int = 0
    """The level of the least urgent sequence."""


class Room(Message, tag=24):
    """Says how many more rows of streams a router may send, counting those of its batches that are not `Done`."""

    rows: int
    at_once: bool
    """Whether the model only opens them, so that a batch need not wait for the one before."""
    shared: bool = False
    """Whether other routers have streams open there."""


class Usage(Message, tag=25):
    """Says what an instance's streams, and its tenants' work, have cost since it last told any router."""

    busy_ns: int = 0
    rounds: int = 0
    """How often it has stepped them all."""
    waited_ns: int = 0
    """How long a stream has waited for the others' steps in those rounds."""
    costs: dict[str, tuple[float, int]] = msgspec.field(default_factory=dict)
    """The seconds and the rows of each tenant's work."""


class Timing(msgspec.Struct, array_like=True, gc=False):
    """Where a batch spent its time in the instance."""

    rows: int = 0
    """The rows of the whole execution. It is 0 if the batch was joined to another, whose router counts them."""
    waited_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class Done(Message, tag=18):
    """Carries the results of a batch, or of one slice of it."""

    batch: int
    results: list[Response | Failure | None]
    """None stands for a request that was dropped, ends in another slice, or whose responses are sent as parts."""
    timing: Timing
    raised: bool = False
    shared: bool = False
    """Whether other routers have been using the instance too."""
    returned: bool = False
    """Whether it has not run, as there was no room for its streams after all."""
    more: bool = False
    """Whether further slices will follow."""
    keeps_apart: bool = False
    """Whether the instance runs different levels and tenants apart, so that a batch should have only one."""
    urgency: tuple[int, int] | None = None


_PAYLOAD_FIELD = 2  # In `Run`, `Part` and `Done`, the requests or results follow the tag and the batch's number.
_PAYLOAD = msgspec.msgpack.Decoder(Request | Response | Failure | None)


def wrong_type(error: Exception) -> Failure:
    return Failure.from_text(Code.INTERNAL, f"the request or its response holds a value of the wrong type: {error}")


def sendable(payload: Any) -> Any:
    """Returns a request or result if another process could decode it, and otherwise a failure that says why not."""
    try:
        _PAYLOAD.decode(msgspec.msgpack.encode(payload))
    except ENCODING_ERRORS as error:
        return wrong_type(error)
    return payload


def repair_message(message: Any) -> object:
    """Replaces the requests or results that kept a message from being encoded, so that they alone fail."""
    field = message.__struct_fields__[_PAYLOAD_FIELD - 1]
    payload = getattr(message, field)
    repaired = list(map(sendable, payload)) if isinstance(payload, list) else sendable(payload)
    return msgspec.structs.replace(message, **{field: repaired})


def repair_frame(frame: Buffer) -> bytes:
    """Replaces the requests or results that kept a frame from being decoded, so that they alone fail."""
    fields: list[Any] = msgspec.msgpack.decode(frame, type=list[msgspec.Raw])
    payload = fields[_PAYLOAD_FIELD]
    if msgspec.msgpack.decode(fields[0]) == Part.__struct_config__.tag:
        fields[_PAYLOAD_FIELD] = sendable(payload)
    else:
        fields[_PAYLOAD_FIELD] = list(map(sendable, msgspec.msgpack.decode(payload, type=list[msgspec.Raw])))
    return msgspec.msgpack.encode(fields)
