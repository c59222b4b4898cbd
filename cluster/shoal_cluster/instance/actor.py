"""The actor whose process holds one instance, or several of models that can sleep, or none yet."""

import asyncio
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from shoal_cluster.backends.triton_python import calls, metrics
from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.core.logs import apply_log_settings, log_for_model
from shoal_cluster.core.packed_settings import settings_from_fields
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.crash_record import CrashRecord
from shoal_cluster.instance.instance import Instance
from shoal_cluster.instance.loader import OwnLoader, SharedLoader, process_memory
from shoal_cluster.instance.spec import InstanceArguments
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.process import prepare_process


class InstanceActor(Endpoint):
    """It exchanges versioned msgpack with the controller, which names each instance as the routers do."""

    def __init__(self, arguments: bytes, controller: Any, make_caller: Callable[[Settings, str], calls.Caller]) -> None:
        """Without `arguments`, it stays warm until it is assigned."""
        super().__init__()
        self._controller, self._make_caller = controller, make_caller
        self._instances: dict[str, Instance] = {}
        self._title = "instance"
        self._loader: OwnLoader | SharedLoader | None = None
        if arguments:
            self._add(arguments)
        else:
            importlib.import_module("shoal_cluster.backends.python.importing")

    def __repr__(self) -> str:
        """Ray puts this before each line that a model prints."""
        return getattr(self, "_title", "instance")

    async def assign(self, arguments: bytes) -> bytes:
        """Adds an instance, and returns the process's memory. An empty call only waits for the process."""
        if arguments:
            self._add(arguments)
        return self._memory()

    async def keep_only(self, names: list[str]) -> list[str]:
        """Stops the instances of which a new controller knows nothing, and returns the others."""
        await asyncio.gather(*map(self.stop, self._instances.keys() - set(names)))
        return list(self._instances)

    async def watch(self, name: str, seen: int) -> bytes:
        """Returns an instance's health once it differs from the one numbered `seen`, or nothing once it has stopped."""
        health = await self._instances[name].watch(seen) if name in self._instances else None
        return pack(health) if health else b""

    async def ping(self, log_settings: bytes) -> bytes:
        """Returns the process's memory."""
        apply_log_settings(unpack(log_settings, LogSettings, "the server's controller"))
        if self._loader:
            self._record.refresh()
        return self._memory()

    async def custom_metrics(self) -> bytes:
        return pack(metrics.snapshot())

    async def wait_forever(self) -> None:
        """Never returns, so that its caller hears when this actor ends."""
        await asyncio.Event().wait()

    async def stop(self, name: str) -> bytes:
        """Unloads an instance, and returns the process's memory."""
        if (instance := self._instances.pop(name, None)) and self._loader:
            if isinstance(self._loader, OwnLoader):
                self._record.remove()
            freed_bytes = await instance.stop()
            del instance
            self._loader.tidy(freed_bytes)
        return self._memory()

    def _add(self, arguments: bytes) -> None:
        given = unpack(arguments, InstanceArguments, "the server's controller")
        settings = settings_from_fields(given.settings)
        if self._loader is None:
            self._title = f"shared {given.revision.parsed_config().backend}" if given.is_shared else given.spec.name
            prepare_process(self._title, given.logs, is_shared=given.is_shared)
            log_for_model()
            self._record = CrashRecord()
        self._loader = self._loader or (SharedLoader() if given.is_shared else OwnLoader())
        if not given.is_shared:
            calls.caller = self._make_caller(settings, given.name)
        page = self._record.page_for(given.name)
        instance = self._instances[given.name] = Instance(given, settings, self, self._controller, self._loader, page)
        if not given.is_shared:
            metrics.on_first_metric = partial(
                asyncio.get_running_loop().call_soon_threadsafe, instance.announce_metrics
            )

    def _memory(self) -> bytes:
        return pack(process_memory(with_children=isinstance(self._loader, OwnLoader)))
