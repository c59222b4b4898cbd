"""Ray's key-value store, which lives in the head's GCS."""

import asyncio

from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import ray_namespace


class KeyValueStore:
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

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(ray_internals.kv_delete, self._namespace, key)
