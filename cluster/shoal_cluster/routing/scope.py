"""What a protocol knows about a request that the request itself does not say."""

import msgspec


class Scope(msgspec.Struct, frozen=True):
    """Says whether a request names its version, to which session and callable it belongs, and how it arrived."""

    pinned: bool = False
    session: str = ""
    callable: int = 0
    streamed: bool = False
    """Whether it came on a stream, on which the client may already have sent the steps after it."""
    in_ensemble: bool = False
    """Whether an ensemble made it for one of its steps."""
    is_chosen: bool = False
    """Whether the protocol has already chosen its version by weight, because it builds the request for that."""
