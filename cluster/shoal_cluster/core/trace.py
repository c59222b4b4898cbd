"""Where one request's time went."""

import msgspec


class Trace(msgspec.Struct):
    """Times are seconds since the epoch, each by the clock of the node where it happened; 0 if it never did."""

    model: str = ""
    version: int = 0
    node: str = ""
    instance: str = ""
    batch_size: int = 0
    queued: float = 0
    batched: float = 0
    transferred: float = 0
    compute_started: float = 0
    compute_ended: float = 0
    finished: float = 0
    children: list["Trace"] = []
    """The steps of an ensemble, or the calls that a model made to others."""
