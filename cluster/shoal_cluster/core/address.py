"""Where an actor can be reached."""

import msgspec


class Address(msgspec.Struct, frozen=True):
    """The ways to open a link to one actor. It holds a secret, so it must travel only through Ray."""

    actor_name: str
    node_id: str
    socket_path: str
    pid: int
    host: str = ""
    port: int = 0
    """It is 0 if the actor listens on no port."""
    secret: bytes = b""

    def __repr__(self) -> str:
        return f"Address({self.actor_name!r})"
