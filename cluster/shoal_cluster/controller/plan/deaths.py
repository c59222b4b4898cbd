"""Says why an instance's process ended, from what its node and Ray know."""

import msgspec

from shoal_cluster.controller.plan.state import Fault
from shoal_cluster.instance.spec import Death

_RAYS_GUESS = "connection error code"  # Ray says this of any process that ended without telling it.


def explain(death: Death | None, rays_cause: str, limit_s: float, limit_name: str) -> Fault:
    """`death` is None if the node had no record or did not answer."""
    if death is None:
        return Fault(rays_cause)
    by_model = True
    if death.timed_out:
        cause = f"it passed the time limit of {limit_s:g} s ({limit_name})"
    elif death.signal:
        cause = f"it crashed with {death.signal}"
    elif death.out_of_memory:
        cause = "the kernel killed it, as its node or container ran out of memory"
    elif "low on memory" in rays_cause:
        cause = "Ray killed it, as its node ran out of memory"
    elif death.exited and _RAYS_GUESS in rays_cause:
        cause = "it exited by itself"
    else:
        by_model = False
        cause = "it got SIGKILL, or its native code called _exit" if _RAYS_GUESS in rays_cause else rays_cause
    if death.requests:
        cause += f", while it ran {death.requests} request{'s' * (death.requests > 1)}"
        cause += f" (IDs: {', '.join(map(repr, death.request_ids))})" if death.request_ids else ""
    return Fault(cause, death.request_ids, death.requests > 0, by_model, death.stack)


def among_others(death: Death | None, rays_cause: str) -> Fault:
    """Explains the end of a shared process to an instance that is not known to have caused it."""
    if death and death.timed_out:
        return Fault("one of its models passed a time limit")
    return Fault(explain(death and msgspec.structs.replace(death, requests=0), rays_cause, 0, "").cause)
