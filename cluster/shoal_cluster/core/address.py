"""Where an actor can be reached."""

import msgspec


class Address(msgspec.Struct, frozen=True):
    """The ways to open a link to one actor."""

    actor_name: str
    node_id: str
    socket_path: str
    pid: int
