"""The checkpoint's snapshot and its log of changes, in a store that is a dictionary."""

import asyncio

import pytest

from shoal_cluster.controller.checkpoint import CheckpointStore
from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.runtime import ray_internals
from shoal_cluster.scheduling.statistics import Counts


@pytest.fixture
def store(monkeypatch):
    class Store(dict):
        written = 0

    def put(namespace, key, value, overwrite):
        store[key] = value
        store.written += len(value)

    def delete(namespace, key, *, by_prefix):
        for found in [found for found in store if found == key or (by_prefix and found.startswith(key))]:
            del store[found]

    store = Store()
    monkeypatch.setattr(ray_internals, "kv_get", lambda namespace, key: store.get(key))
    monkeypatch.setattr(ray_internals, "kv_put", put)
    monkeypatch.setattr(ray_internals, "kv_delete", delete)
    return store


def test_a_save_writes_only_what_has_changed_and_the_log_stays_short(store):
    async def run():
        saved = SavedState(b"deployment", ClusterState(), "application", uploads={"a": "folder"})
        checkpoints, state, names = CheckpointStore("s"), saved.state, [f"m{number}" for number in range(500)]
        for name in names:
            state.change(name).error = "x" * 1000
        state.touched.clear()
        state.counted = {"router": ("node", {"m1": {1: Counts(5)}}), "driver": ("node", {})}
        await checkpoints.save(saved, names, with_counts=True)
        whole, store.written = store.written, 0
        del state.counted["driver"]
        state.models["m1"].restarts += 1
        await checkpoints.save(saved, ["m1", "m2"], with_counts=True)
        assert store.written < 1500 and await CheckpointStore("s").load() == saved
        for number, name in enumerate(names * 3):
            state.models[name].restarts += 1
            await checkpoints.save(saved, [name], with_counts=False)
            if number % 700 == 0:
                checkpoints = CheckpointStore("s")
                assert await checkpoints.load() == saved
        assert await CheckpointStore("s").load() == saved and sum(map(len, store.values())) < 2.1 * whole

    asyncio.run(run())
