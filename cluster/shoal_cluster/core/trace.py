"""The timestamps that are recorded for a traced request."""

import msgspec


class Trace(msgspec.Struct):
    """The times at which one request reached each stage, and where it ran.

    Times are seconds since the epoch, by the clock of the node where the stage ran. A stage that was never reached has
    0.
    """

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
    """The traces of an ensemble's steps, or of the calls that a model made to other models."""
