"""The management calls that routers and driver scripts make to the controller."""

import contextlib
from collections.abc import Mapping
from typing import Any

from shoal_cluster.controller.metrics import Share
from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.scheduling.routing_table import IndexEntry
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics

_QUERY_TIMEOUT_S = 3


class ControllerClient:
    """Loads and unloads models, changes live settings, and asks about the cluster. No inference passes through it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._subscription = gateway.subscription
        self._counted_elsewhere: Statistics = {}

    async def load(self, model: str, config: str | None = None) -> None:
        await self._subscription.call("load", model, config)

    async def load_upload(self, model: str, config: str, files: dict[str, bytes]) -> None:
        await self._subscription.call("load_upload", model, config, files)

    async def load_class(self, model: str, config: str, pickled: bytes) -> None:
        await self._subscription.call("load_class", model, config, pickled)

    async def unload(self, model: str, *, dependents: bool = False) -> None:
        await self._subscription.call("unload", model, dependents)

    async def replace_list(self, config: bytes) -> None:
        """Replaces TensorFlow Serving's list of models with that of a serialized ModelServerConfig."""
        await self._subscription.call("replace_list", config)

    async def change_live_settings(self, part: str, model: str, changes: Mapping[str, Any]) -> LiveSettings:
        """Changes the settings for "logs" or "traces" everywhere, and returns the settings that then hold."""
        if model:
            self._gateway.resolve(model)
        if not changes:
            return self._subscription.routing_table.live_settings
        settings: LiveSettings = await self._subscription.call("tune", part, model, changes)
        return settings

    async def stop_server(self) -> None:
        await self._query("delete_application")

    async def status(self) -> Any:
        return await self._query("status")

    async def index(self, *, only_ready: bool = False) -> list[IndexEntry]:
        entries = self._subscription.routing_table.index
        with contextlib.suppress(Unavailable):
            entries = await self._query("index")
        return [entry for entry in entries if entry.state == "READY" or not only_ready]

    async def statistics(self, model: str = "", version: str = "") -> list[tuple[str, int, Counts]]:
        """Returns the whole cluster's counts. While the controller is down, those of other routers stand still."""
        gateway = self._gateway
        if model:
            gateway.resolve(model, version)
        with contextlib.suppress(Unavailable):
            self._counted_elsewhere = await self._query("statistics", self._subscription.name)
        total = add_statistics(add_statistics({}, gateway.statistics), self._counted_elsewhere)
        return [
            (name, int(number), total[name][int(number)])
            for name in gateway.models()
            for number in gateway.versions(name)
            if model in ("", name) and version in ("", number)
        ]

    async def share_of_metrics(self) -> Share:
        about = self._subscription.about
        share: Share = await self._query("share_of_metrics", about["node"], about.get("metrics", ""))
        return share

    async def _query(self, method: str, *arguments: object) -> Any:
        return await self._subscription.call(method, *arguments, timeout_s=_QUERY_TIMEOUT_S)
