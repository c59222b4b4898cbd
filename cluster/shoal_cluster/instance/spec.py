"""What the controller tells an instance to be, and what it hears back."""

import enum
from dataclasses import dataclass

import msgspec

from shoal_cluster.core.address import Address
from shoal_cluster.core.host_policy import HostPolicy


class InstanceSpec(msgspec.Struct, frozen=True):
    """A place for one instance. Actors come and go; the seat stays for as long as it is wanted."""

    revision: str
    model: str
    version: int
    name: str
    kind: str
    device_id: int
    passive: bool
    policy_name: str
    policy: HostPolicy


class Loaded(msgspec.Struct, frozen=True):
    """What is known of a revision only once its model has been opened."""

    config: bytes
    recoverable: bool
    """Whether all that a sequence depends on can be copied to another instance."""
    signatures: bytes = b""
    load_s: float = 0


class Condition(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    AILING = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class Health:
    number: int
    condition: Condition
    detail: str
    node_id: str
    pid: int
    address: Address | None = None
    loaded: Loaded | None = None
