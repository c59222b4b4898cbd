"""What the controller tells an instance to be, and what the instance reports back."""

import enum
from typing import Any

import msgspec

from shoal_cluster.core.address import Address
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.repository.revision import Revision


class InstanceSpec(msgspec.Struct, frozen=True):
    """One wanted instance of a revision. It stays the same when the instance's actor is replaced."""

    revision: str
    model: str
    version: int
    name: str
    kind: str
    device_id: int
    passive: bool
    policy_name: str
    policy: HostPolicy
    rate_limiter: bytes = b""
    """Its group's `rate_limiter`, serialized."""

    @property
    def key(self) -> str:
        return f"{self.revision}/{self.name}"


class InstanceArguments(msgspec.Struct, frozen=True):
    """Everything that an instance's actor needs in order to load its model."""

    spec: InstanceSpec
    revision: Revision
    settings: dict[str, Any]
    logs: LogSettings
    name: str
    """The name by which routers know it."""
    is_shared: bool = False
    """Whether other models may have instances in the same process."""


class ProcessMemory(msgspec.Struct, frozen=True):
    """What an actor's process takes with its children, and how much its node or container has."""

    used_bytes: int = 0
    limit_bytes: int = 0


MAX_SHARING = 256
"""The most instances in one process, which bounds what one crash restarts."""


class Loaded(msgspec.Struct, frozen=True):
    """What is known of a revision only once its model has been opened."""

    config: bytes
    recoverable: bool
    """Whether its sequences can survive their instance."""
    signatures: bytes = b""
    load_s: float = 0
    movable: bool = False
    """Whether all that a sequence depends on can be copied to another instance."""
    content: str = ""
    """A digest of its files and config. It is computed only for a journal that outlives the server."""


class Condition(enum.Enum):
    """The state of an instance's model."""

    LOADING = "loading"
    READY = "ready"
    UNHEALTHY = "unhealthy"
    FAILED = "failed"


class Health(msgspec.Struct, frozen=True):
    """An instance's report on itself."""

    number: int
    """It rises with each change."""
    condition: Condition
    detail: str
    node_id: str
    pid: int
    address: Address | None = None
    loaded: Loaded | None = None
    has_metrics: bool = False
    loaded_bytes: int = 0
    """The memory that it took when it had loaded. `peak_bytes` is the most that it took until then."""
    peak_bytes: int = 0
    process: ProcessMemory = ProcessMemory()


class Death(msgspec.Struct, frozen=True):
    """What an instance's node knows of how its process ended, and of what the instance was doing."""

    requests: int
    """The size of the batch that was running, or 0."""
    request_ids: list[str]
    signal: str
    timed_out: bool
    out_of_memory: bool
    stack: str
    exited: bool = False
    was_loading: bool = False
