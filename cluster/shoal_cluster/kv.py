"""Ray's key-value store, which lives in the head's GCS. Calls block while the head is down."""

import asyncio

from ray.experimental import internal_kv


def ray_namespace(server: str) -> str:
    return f"shoal-{server}"


class KeyValueStore:
    def __init__(self, server: str) -> None:
        self._namespace = ray_namespace(server)

    async def get(self, key: str) -> bytes | None:
        return await asyncio.to_thread(internal_kv._internal_kv_get, key, namespace=self._namespace)

    async def put(self, key: str, value: bytes, *, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""
        put = internal_kv._internal_kv_put
        return not await asyncio.to_thread(put, key, value, overwrite, namespace=self._namespace)

    async def keys(self, prefix: str) -> list[str]:
        found = await asyncio.to_thread(internal_kv._internal_kv_list, prefix, namespace=self._namespace)
        return [key.decode() for key in found]

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(internal_kv._internal_kv_del, key, namespace=self._namespace)
