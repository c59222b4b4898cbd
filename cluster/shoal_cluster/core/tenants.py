"""A tenant, as its requests carry it through the cluster."""

import msgspec

LOWEST_PRIORITY = 2**31 - 1
"""The priority of batch jobs. On every model it is a level of its own, below those of the config."""


class Tenant(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The facts that the schedulers need, so that no process but a router has to know the tenant file."""

    name: str
    weight: float = 1
    priority: int = 0
    """The most urgent that it may use, or 0 for any."""
    max_sequences: int = 0
    """How many sequences and sessions it may have open, or 0 for any number."""


def name_of(tenant: Tenant | None) -> str:
    return tenant.name if tenant else ""


def weight_of(tenant: Tenant | None) -> float:
    return tenant.weight if tenant else 1
