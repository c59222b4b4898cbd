"""What the controller keeps in Ray's key-value store, and how a server of another release is recognised there."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from shoal_cluster.controller.saved_state import COUNTS, SavedState, join_parts, parts_of
from shoal_cluster.core.formats import FormatMismatch, pack, unpack
from shoal_cluster.core.packed_settings import settings_from_fields, settings_to_fields
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tenant_file import TenantRules
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import kill_remaining_actors, on_the_head, ray_namespace

# Every release must use these two keys, or it would not notice the others.
_CHECKPOINT_KEY = "controller"
_FORMAT_KEY = "format"
_CHANGE_PREFIX = "change/"
_SHORT_LOG_BYTES = 2**18
_log = logging.getLogger(__name__)


class DeploymentSpec(msgspec.Struct, frozen=True):
    """One build of the Serve application. Routers of an older one may still be running."""

    settings: Settings
    built_at: float
    node_id: str
    """The node on which it was built, and so on which its local paths are sure to exist."""
    on_head: bool
    tokens: Tokens = Tokens()
    tenants: list[TenantRules] = []

    def where_built(self) -> dict[str, Any]:
        """Returns actor options for that node, or for any other once it is gone."""
        if self.on_head:  # A new head has this resource too, and a node that has only just joined cannot ignore it.
            return on_the_head()
        return {"label_selector": {"ray.io/node-id": self.node_id}, "fallback_strategy": [{"label_selector": {}}]}

    def pack(self) -> bytes:
        return pack(msgspec.structs.asdict(self) | {"settings": settings_to_fields(self.settings)})

    def __reduce__(self) -> tuple[Callable[[bytes], "DeploymentSpec"], tuple[bytes]]:
        """Ray and Serve pickle their arguments. This makes the pickle carry versioned msgpack."""
        return unpack_deployment, (self.pack(),)


def unpack_deployment(data: bytes) -> DeploymentSpec:
    """Processes of other releases call this by name, so it must keep its name and its module."""
    fields = unpack(data, dict[str, Any], "the deployment")
    return msgspec.convert(fields | {"settings": settings_from_fields(fields["settings"])}, DeploymentSpec)


class _Snapshot(msgspec.Struct):
    """The checkpoint's parts, as they were before the change with a certain number."""

    parts: dict[str, bytes]
    next_change: int


def record_format(server: str) -> None:
    """Records that the controller which is about to start is of this release."""
    ray_internals.kv_put(ray_namespace(server), _FORMAT_KEY, pack(None), True)


def require_same_format(server: str) -> None:
    """Raises FormatMismatch if a running server is of another release, whose controller it is not safe to call."""
    if data := ray_internals.kv_get(ray_namespace(server), _FORMAT_KEY):
        unpack(data, msgspec.Raw, f"the running server {server!r}")


class CheckpointStore:
    """Reads and writes one server's checkpoint, as a snapshot of its parts and a log of the changes since.

    Each save is one write, so a crash leaves a state that has existed.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        self._store = _KeyValueStore(server)
        self._parts: dict[str, bytes] = {}
        self._next_change = 0
        self._logged_bytes = self._snapshot_bytes = 0

    async def load(self) -> SavedState | None:
        """A checkpoint that this release cannot read is deleted, together with the actors that it describes."""
        if not (data := await self._store.get(_CHECKPOINT_KEY)):
            return None
        try:
            snapshot = unpack(data, _Snapshot, "the checkpoint")
            self._parts, self._next_change = snapshot.parts, snapshot.next_change
            while change := await self._store.get(f"{_CHANGE_PREFIX}{self._next_change}"):
                self._apply(unpack(change, dict[str, bytes], "the checkpoint"))
            return join_parts(self._parts)
        except (FormatMismatch, msgspec.DecodeError):
            _log.warning(
                "server %r was left behind by another release of Shoal; its actors are stopped, its open sequences "
                "are lost, and its models load afresh",
                self._server,
            )
        self._parts = {}
        await self.clear(keep=_FORMAT_KEY)
        return None

    async def save(self, checkpoint: SavedState, models: Collection[str], *, with_counts: bool) -> None:
        """Writes what has changed, among these models, the subscribers' counts and all that belongs to neither."""
        parts = parts_of(checkpoint, models, with_counts=with_counts)
        if with_counts:
            parts |= dict.fromkeys((key for key in self._parts.keys() - parts if key.startswith(COUNTS)), b"")
        if not (change := {key: data for key, data in parts.items() if self._parts.get(key, b"") != data}):
            return
        if self._snapshot_bytes and self._logged_bytes < max(self._snapshot_bytes, _SHORT_LOG_BYTES):
            await self._store.put(f"{_CHANGE_PREFIX}{self._next_change}", data := pack(change))
            self._logged_bytes += len(data)
            self._apply(change)
            return
        # A write that has failed may still arrive, so its number is not used again.
        parts, first = {key: data for key, data in (self._parts | change).items() if data}, self._next_change + 1
        await self._store.put(_CHECKPOINT_KEY, data := pack(_Snapshot(parts, first)))
        self._parts, self._next_change = parts, first
        self._snapshot_bytes, self._logged_bytes = len(data), 0
        await self._store.delete(_CHANGE_PREFIX, by_prefix=True)

    def _apply(self, change: dict[str, bytes]) -> None:
        self._next_change += 1
        for key, data in change.items():
            if data:
                self._parts[key] = data
            else:
                self._parts.pop(key, None)

    async def clear(self, keep: str = "") -> None:
        """Kills every actor of the server but its controller, and deletes its keys."""
        await asyncio.to_thread(kill_remaining_actors, self._server)
        await self._store.delete(_CHANGE_PREFIX, by_prefix=True)
        for key in await self._store.keys(""):
            if key != keep:
                await self._store.delete(key)


class _KeyValueStore:
    """One server's keys in Ray's key-value store. Its calls wait while the head is down."""

    def __init__(self, server: str) -> None:
        self._namespace = ray_namespace(server)

    async def get(self, key: str) -> bytes | None:
        return await asyncio.to_thread(ray_internals.kv_get, self._namespace, key)

    async def put(self, key: str, value: bytes, *, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""
        return await asyncio.to_thread(ray_internals.kv_put, self._namespace, key, value, overwrite)

    async def keys(self, prefix: str) -> list[str]:
        return await asyncio.to_thread(ray_internals.kv_keys, self._namespace, prefix)

    async def delete(self, key: str, *, by_prefix: bool = False) -> None:
        await asyncio.to_thread(ray_internals.kv_delete, self._namespace, key, by_prefix=by_prefix)
