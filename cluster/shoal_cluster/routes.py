"""What the controller publishes, and what those who subscribe to it report back."""

from dataclasses import dataclass, field
from typing import Any

from shoal_cluster.config.spec import Labels, ModelSpec
from shoal_cluster.links.channel import Address
from shoal_cluster.scheduling.statistics import Statistics
from shoal_cluster.tuning import Tuning
from shoal_protos.model_config_pb2 import ModelConfig


@dataclass(frozen=True)
class RevisionRoute:
    model: str
    version: int
    config: bytes
    labels: Labels
    recoverable: bool
    current: bool
    """A revision that is not current takes no new work, and stays until nobody reports using it."""
    instances: dict[str, Address]
    draining: frozenset[str]
    policies: dict[str, str] = field(default_factory=dict)
    """The host policy of each instance."""
    seat_policies: frozenset[str] = frozenset()
    """Those of all its seats, whether or not they are filled right now."""
    signatures: bytes = b""
    version_labels: tuple[str, ...] = ()

    def spec(self) -> ModelSpec:
        return ModelSpec(ModelConfig.FromString(self.config), self.version, self.labels, self.signatures)


@dataclass(frozen=True)
class IndexEntry:
    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Routes:
    serial: int = 0
    revisions: dict[str, RevisionRoute] = field(default_factory=dict)
    index: list[IndexEntry] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """Models that are wanted but could not be loaded."""
    stores: dict[str, Address] = field(default_factory=dict)
    leaving_stores: frozenset[str] = frozenset()
    tuning: Tuning = field(default_factory=Tuning)


@dataclass
class Report:
    serial: int = 0
    """Of the routes in force."""
    in_use: set[str] = field(default_factory=set)
    """The revisions, instances and stores that this subscriber still needs."""
    statistics: Statistics = field(default_factory=dict)
    """Since the subscriber started."""
    queues: dict[str, dict[int, int]] = field(default_factory=dict)
    """By revision and priority level."""
    sequences: dict[str, int] = field(default_factory=dict)
    """By revision."""
    about: dict[str, Any] = field(default_factory=dict)
    """For `shoal status`."""
