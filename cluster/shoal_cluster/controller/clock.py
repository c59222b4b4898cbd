"""The clock that the controller gives its planner."""

import time

_EPOCH_OFFSET_S = time.time() - time.monotonic()


def now() -> float:
    """Returns a time that never jumps within one process, and that the next controller can compare with its own."""
    return time.monotonic() + _EPOCH_OFFSET_S
