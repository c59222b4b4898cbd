"""What the controller remembers across its own restarts. Only the modules of this folder change it."""

import enum
import uuid
from collections.abc import Collection

import msgspec

from shoal_cluster.core.address import Address
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.instance.spec import InstanceSpec, Loaded
from shoal_cluster.repository.revision import Revision
from shoal_cluster.scheduling.replanning import Planned
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.scheduling.statistics import Statistics

MAX_EVENTS = 100
_MAX_EVENT_CHARACTERS = 600


class ModelVersion(msgspec.Struct, frozen=True):
    """A revision with the instances that it should have, and the facts of its config that every step needs."""

    revision: Revision
    instances: list[InstanceSpec] = []
    scale: int = 0
    """The count of the first instance group, which is the one that autoscaling changes."""
    min_scale: int | None = None
    """The count below which autoscaling does not go, or None if the model is not autoscaled."""
    stateful: bool = False
    composing_models: list[str] = []
    """The models of an ensemble's steps."""
    weight: float | None = None
    """Its weight in the config's `shoal.traffic`, if that is set."""
    max_scale: int = 0
    idle_s: float = 0
    """How long it may be idle before it sleeps, if it can."""
    backend: str = ""
    file_bytes: int = 0
    may_share: bool = False
    """Whether it can sleep and runs none of its author's code, so that it needs no process of its own."""

    @property
    def can_sleep(self) -> bool:
        return self.min_scale == 0

    @property
    def is_autoscaled(self) -> bool:
        return self.min_scale is not None and self.max_scale > max(self.min_scale, 1)

    @property
    def is_asleep(self) -> bool:
        return self.min_scale == 0 and not self.instances


class Load(msgspec.Struct):
    """A load in progress. Its versions start beside those that serve, and take over at one moment."""

    versions: list[ModelVersion]
    reason: str
    failures: dict[int, str] = {}
    """Why each version that has dropped out of the load did so."""
    atomic: bool = False
    """Whether it belongs to a reload of TensorFlow Serving's model list, whose models all take over or none does."""
    applied: bool = False
    """Whether it has ended with its versions taking over."""
    is_asked_for: bool = False
    """Whether a client asked for it, rather than a scan or a deployment. Only then are rejected files tried again."""
    is_rollback: bool = False


class Rollout(msgspec.Struct):
    """A new revision that takes a rising share of the requests while the old ones stay loaded."""

    candidate: str
    stable: list[str]
    """The revisions that served before, and will again if the candidate is withdrawn."""
    wanted: list[str]
    """The revisions that will serve if it is promoted."""
    duration_s: float
    max_latency_s: float | None = None
    stage: int = 0
    stage_began: float | None = None
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:8])


class Event(msgspec.Struct, frozen=True):
    """Something that an operator may want to know of afterwards."""

    time: float
    level: str
    text: str


class Fault(msgspec.Struct, frozen=True):
    """Why an instance's actor had to be replaced."""

    cause: str
    request_ids: list[str] = []
    by_request: bool = False
    """Whether a batch was running, so that a request may be to blame."""
    by_model: bool = False
    """Whether the model crashed, exited, hung or ran out of memory, rather than being stopped from outside."""
    stack: str = ""


class FaultHistory(msgspec.Struct):
    """The restarts of one wanted instance, which outlast its actors."""

    restarts: int
    last: Fault
    at: float


class Footprint(msgspec.Struct):
    """The memory that one instance of a revision has been seen to take."""

    loaded_bytes: int
    peak_bytes: int


class ModelRecord(msgspec.Struct):
    """The versions of one model that serve, are loading, have failed or were unloaded."""

    serving: list[ModelVersion] = []
    load: Load | None = None
    error: str = ""
    """Why the last load failed, in whole or in part."""
    failed_versions: dict[int, str] = {}
    unloaded_versions: list[int] = []
    implicit: bool = False
    """Whether it was loaded only because an ensemble needs it."""
    weights: dict[int, float] = {}
    """The split that a client has set, which goes before the config's."""
    rollout: Rollout | None = None
    previous: list[Revision] = []
    """What a rollback returns to."""
    rejected: list[str] = []
    """The revisions that were rolled back."""
    rolled_back: str = ""
    """Why the latest of those was, until a newer one serves."""
    last_rejected: Revision | None = None
    went_back: bool = False
    """Whether a rollback is what replaced the `previous` revisions."""
    recalled: bool = False
    """Whether it has taken in its release from the journal. Until then it must not overwrite that."""
    loaded: dict[str, Loaded] = {}
    """What instances have reported of each revision."""
    footprints: dict[str, Footprint] = {}
    failed_starts: dict[str, str] = {}
    """Why the latest start of each revision failed, if it did. It outlasts a sleep."""
    isolated: set[str] = set()
    """The revisions that may have ended a shared process, and so get their own."""
    faults: dict[str, FaultHistory] = {}
    """The history of each wanted instance that has one, by `InstanceSpec.key`."""
    restarts: int = 0

    @property
    def loading(self) -> list[ModelVersion]:
        return self.load.versions if self.load else []


class RetiredVersion(msgspec.Struct):
    """A version that was replaced or unloaded, and stays until no subscriber uses it."""

    version: ModelVersion
    serial: int
    """The serial of the first routing table in which it is not current."""
    reason: str


class Lifecycle(enum.Enum):
    """The stage of an instance's life. An instance moves only down this list."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"


class InstanceRecord(msgspec.Struct):
    """The actor of an instance, as the controller knows it."""

    name: str
    spec: InstanceSpec
    since: float
    phase: Lifecycle = Lifecycle.STARTING
    node_id: str = ""
    pid: int = 0
    launched: bool = False
    """Whether the action that starts its actor has been issued."""
    address: Address | None = None
    detail: str = ""
    replaced: bool = False
    """Whether another actor should take its place. It may still serve until that one is ready."""
    drain_serial: int = 0
    generation: str = ""
    """The digest of the code and the settings with which its actor starts."""
    loading_since: float = 0
    """When its process first reported."""
    actor: str = ""
    """The name of its actor, if that was a warm process or is shared."""
    is_shared: bool = False
    is_successor: bool = False
    """Whether it takes the place of another."""
    memory_bytes: int = 0
    """What it is expected to take while it starts, and afterwards what it took when it had loaded."""
    ready_serial: int = 0
    """The serial of the first routing table that has it."""


class ClusterState(msgspec.Struct, omit_defaults=True):
    """The models that are wanted, the actors that run, and the counts of the subscribers."""

    serial: int = 1
    """The serial of the next routing table."""
    models: dict[str, ModelRecord] = {}
    retired: dict[str, RetiredVersion] = {}
    instances: dict[str, InstanceRecord] = {}
    on_demand: set[str] = set()
    """The nodes that came for a waiting instance and run no router. They are spared, so that they can go again."""
    deployment: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The name by which the journal knows this server."""
    opened: bool = False
    plans: dict[str, Planned] = {}
    needs_journal: bool = False
    journal: JournalInfo | None = None
    journal_error: str = ""
    """Why the journal cannot be used."""
    counted: dict[str, tuple[str, Statistics]] = {}
    """The node and the counts of each subscriber."""
    departed: dict[str, Statistics] = {}
    """The counts of former subscribers by node, or under "" once the node is gone too."""
    live_settings: LiveSettings = LiveSettings()
    events: list[Event] = []
    touched: set[str] = set()
    """The models that have changed since the last step. A step looks at no others, so whoever changes one adds it."""

    def of(self, models: Collection[str]) -> "ClusterState":
        """Returns the part that is about some models. It has the same records, in tables of its own."""
        return msgspec.structs.replace(
            self,
            models={name: self.models[name] for name in sorted(models) if name in self.models},
            retired={key: old for key, old in self.retired.items() if old.version.revision.model in models},
            instances={name: instance for name, instance in self.instances.items() if instance.spec.model in models},
        )

    def change(self, model: str) -> ModelRecord:
        """Returns a model's record, which is made if there is none, for the caller to change."""
        self.touched.add(model)
        return self.models.setdefault(model, ModelRecord())

    def loaded(self, revision: Revision) -> Loaded:
        return self.models[revision.model].loaded[revision.id]

    def fault_history(self, spec: InstanceSpec) -> FaultHistory | None:
        return self.models[spec.model].faults.get(spec.key)

    def record(self, text: str, now: float, level: str = "info") -> None:
        self.events = [*self.events[1 - MAX_EVENTS :], Event(now, level, text[:_MAX_EVENT_CHARACTERS])]

    def serving(self) -> list[ModelVersion]:
        return [version for model in self.models.values() for version in model.serving]

    def routable(self) -> list[ModelVersion]:
        return [*self.serving(), *(retired.version for retired in self.retired.values())]

    def wanted(self) -> list[ModelVersion]:
        return [*(version for model in self.models.values() for version in model.loading), *self.routable()]

    def serving_versions(self, model: str) -> list[ModelVersion]:
        return self.models[model].serving if model in self.models else []

    def find_version(self, model: str, revision_id: str) -> ModelVersion | None:
        record, retired = self.models.get(model) or ModelRecord(), self.retired.get(revision_id)
        versions = (*record.loading, *record.serving, *([retired.version] if retired else []))
        return next((version for version in versions if version.revision.id == revision_id), None)
