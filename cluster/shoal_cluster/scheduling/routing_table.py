"""The routing table that the controller publishes, and the reports that its subscribers send back."""

import operator
from collections.abc import Collection
from typing import Any

import msgspec

from shoal_cluster.config.spec import Labels, ModelSpec
from shoal_cluster.core.address import Address
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.scheduling.statistics import Statistics
from shoal_cluster.scheduling.traffic import Outcomes, Trial
from shoal_protos.model_config_pb2 import ModelConfig

JOURNAL = "journal"
"""The name of the journal's actor, under which it also subscribes."""
_NAME = operator.attrgetter("name")
FOR_A_CALLER = 0
"""The priority of a wake for which another model's instance waits."""


class RevisionInfo(msgspec.Struct, frozen=True):
    """One revision of a model, with the instances that serve it."""

    model: str
    version: int
    config: bytes
    labels: Labels
    recoverable: bool
    """Whether its sequences can survive their instance."""
    current: bool
    """A revision that is not current takes no new work, and stays until no subscriber reports using it."""
    instances: dict[str, Address]
    draining: frozenset[str]
    policies: dict[str, str] = {}
    """The host policy of each instance."""
    wanted_policies: frozenset[str] = frozenset()
    """The host policies of all its instances, including those that are not running right now."""
    signatures: bytes = b""
    version_labels: tuple[str, ...] = ()
    stateful: bool = False
    movable: bool = False
    """Whether all the state of its sequences is visible, so that moving one is sure to work."""
    content: str = ""
    """The name by which the journal knows it."""
    restarting: bool = False
    """Whether it lacks an instance that is on its way."""
    crashed: bool = False
    """Whether its own code ended that instance's predecessor."""
    is_investigating: bool = False
    """Whether an instance has died whose cause is not known yet."""
    refused: frozenset[bytes] = frozenset()
    """The digests of the payloads that routers refuse."""
    weight: float | None = None
    """Its share of the requests that name no version, or None if they all go to the highest."""
    trial: Trial | None = None
    dormant: bool = False
    """Whether it has been scaled to zero, or is waking from that. Requests wait for it."""
    can_sleep: bool = False
    refusal: str = ""
    """Why it cannot wake. Requests then fail at once."""

    def spec(self) -> ModelSpec:
        return ModelSpec(ModelConfig.FromString(self.config), self.version, self.labels, self.signatures)


class IndexEntry(msgspec.Struct, frozen=True):
    """One row of the repository index."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class JournalInfo(msgspec.Struct, frozen=True):
    """How to reach the journal: through its actor's address, or at the URLs of its places."""

    deployment: str
    """It tells this server apart from others that share the journal, and from its own earlier runs."""
    namespace: str
    address: Address | None
    urls: tuple[str, ...] = ()
    username: str = ""
    password: str = ""
    generation: str = ""
    """The digest of the code and the settings with which its actor started."""
    node_id: str = ""
    pid: int = 0


class RoutingTable(msgspec.Struct, frozen=True):
    """Everything that a router needs to know of the cluster."""

    serial: int = 0
    """It rises with each table that is published."""
    revisions: dict[str, RevisionInfo] = {}
    index: list[IndexEntry] = []
    failed: list[str] = []
    """The models that are wanted but could not be loaded."""
    journal: JournalInfo | None = None
    live_settings: LiveSettings = LiveSettings()
    opened: bool = True
    """Whether any router or driver has subscribed yet. Until then no client can reach the server."""
    journal_error: str = ""
    """Why the journal cannot be used. The models that need it are not ready meanwhile."""
    replanned: list[str] = []
    """The models whose list of steps has changed within the retry window."""

    def updated(self, models: Collection[str], part: "RoutingTable") -> "RoutingTable":
        """Returns the table that follows this one, given a part of it that lists only these models."""
        return msgspec.structs.replace(
            part,
            revisions={key: info for key, info in self.revisions.items() if info.model not in models} | part.revisions,
            index=sorted([entry for entry in self.index if entry.name not in models] + part.index, key=_NAME),
            failed=[name for name in self.failed if name not in models] + part.failed,
        )


class Report(msgspec.Struct):
    """What a router, a driver or the journal tells the controller about itself."""

    serial: int = 0
    """The serial of the routing table that it uses."""
    in_use: set[str] = set()
    """The revisions and instances that it still needs."""
    statistics: Statistics = {}
    """Its counts since it started. In a SyncRequest, it has only the models whose counts the controller lacks."""
    queues: dict[str, dict[int, int]] = {}
    """Its waiting requests, by revision and priority level."""
    sequences: dict[str, int] = {}
    """The open sequences, by revision. Only the journal reports them."""
    about: dict[str, Any] = {}
    """Its entry in `shoal status`."""
    journal: JournalInfo | None = None
    refused: dict[str, list[bytes]] = {}
    """The digests of the payloads that it has found to kill instances, by revision."""
    running_s: dict[str, int] = {}
    """For how many whole seconds each instance has been on its batch, if for any."""
    trials: dict[str, Outcomes] = {}
    demand: dict[str, int] = {}
    """The requests that each tenant with a limit on its rate has sent it in a second."""


class SyncRequest(msgspec.Struct, frozen=True):
    """The call with which a subscriber hands in its report and waits for a newer routing table."""

    subscriber: str
    report: Report
    number: int = 0
    """It rises with each of the subscriber's requests."""
    refresh_number: int = 0
    """The number of the controller's latest demand for fresh reports that the subscriber has seen."""
    wait_s: float = 0
    """How long the controller may hold the call while it has no news."""
    publisher: str = ""
    """The controller from which it has its table, and which has the counts that it leaves out."""


class SyncResponse(msgspec.Struct, frozen=True):
    """The controller's answer to a SyncRequest."""

    routing_table: RoutingTable | None
    """It is None if the subscriber already has the latest."""
    refresh_number: int
    demand_elsewhere: dict[str, int] = {}
    """The sum of the other subscribers' `demand`."""
    publisher: str = ""
    changed: set[str] | None = None
    """The models that `routing_table` lists, if it leaves out those that are the same as in the subscriber's."""
