"""All that the controller must remember across its own death."""

from typing import Any

import msgspec

from shoal_cluster.controller.catalog import Catalog
from shoal_cluster.controller.reconcile import Member
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.runtime.kv import KeyValueStore
from shoal_cluster.runtime.ray_internals import HEAD_RESOURCE
from shoal_cluster.scheduling.statistics import Statistics

_KEY = "controller"


class Deployment(msgspec.Struct, frozen=True):
    """One build of the Serve application. Routers of an older one may still be running."""

    settings: Settings
    built_at: float
    node_id: str
    """Where it was built, and so where its local paths are sure to exist."""
    on_head: bool
    tokens: Tokens = Tokens()

    def where_built(self) -> dict[str, Any]:
        """Actor options for that node, or for any other once it is gone."""
        if self.on_head:  # A new head has this resource too, and a node that has only just joined cannot ignore it.
            return {"resources": {HEAD_RESOURCE: 0.001}}
        return {"label_selector": {"ray.io/node-id": self.node_id}, "fallback_strategy": [{"label_selector": {}}]}


class StoreRecord(msgspec.Struct):
    node_id: str
    grace_ends: float
    """Until then, its silence is taken for start-up."""
    pid: int = 0
    socket_path: str = ""
    leave_serial: int = 0


class Checkpoint(msgspec.Struct):
    deployment: Deployment
    application: str = ""
    startup_error: str | None = None
    """None until the deployment's first loads have ended."""
    serial: int = 1
    """Of the next routes to be published."""
    catalog: Catalog = msgspec.field(default_factory=Catalog)
    members: dict[str, Member] = {}
    stores: dict[str, StoreRecord] = {}
    uploads: dict[str, str] = {}
    """The folders of the models that scripts and clients handed in."""
    listed: dict[str, bytes] = {}
    """The entries of TensorFlow Serving's list of models, by name."""
    needs_stores: bool = False
    counted: dict[str, tuple[str, Statistics]] = {}
    """By subscriber, each with its node."""
    departed: dict[str, Statistics] = {}
    """Of former subscribers, by node, or under "" once that is gone too."""
    restarts: dict[str, int] = {}
    live_settings: LiveSettings = LiveSettings()


class Checkpoints:
    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self._saved = b""

    async def load(self) -> Checkpoint | None:
        data = await self._store.get(_KEY)
        return msgspec.msgpack.decode(data, type=Checkpoint) if data else None

    async def save(self, checkpoint: Checkpoint) -> None:
        if (data := msgspec.msgpack.encode(checkpoint)) != self._saved:
            await self._store.put(_KEY, data)
            self._saved = data
