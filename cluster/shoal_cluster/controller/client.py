"""The management calls that routers and driver scripts make to the controller."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from shoal_cluster.config.options import Weights
from shoal_cluster.controller.checkpoint import require_same_format
from shoal_cluster.controller.plan.metrics import EndpointMetrics, with_own_counts, without_controller
from shoal_cluster.core.errors import InvalidRequest, Unavailable
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.scheduling.routing_table import IndexEntry
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics

_QUERY_TIMEOUT_S = 3
_RECHECK_TIMEOUT_S = 1.5


async def read_settings(server: str, controller: Any) -> Settings:
    """Returns a running server's settings. Raises FormatMismatch if the server is of another release."""
    await asyncio.to_thread(require_same_format, server)
    settings: Settings = await controller.settings.remote()
    return settings


class ControllerClient:
    """Loads and unloads models, changes live settings, and asks about the cluster. No inference passes through it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._subscription = gateway.subscription
        self._counted_elsewhere: Statistics = {}
        self._last_metrics: EndpointMetrics | None = None
        self._metrics_timeout_s: float = _QUERY_TIMEOUT_S

    async def load(self, model: str, config: str | None = None) -> None:
        await self._subscription.call("load", model, config)

    async def load_upload(self, model: str, config: str, files: dict[str, bytes]) -> None:
        await self._subscription.call("load_upload", model, config, files)

    async def load_class(self, model: str, config: str, pickled: bytes) -> None:
        await self._subscription.call("load_class", model, config, pickled)

    async def unload(self, model: str, *, dependents: bool = False) -> None:
        await self._subscription.call("unload", model, dependents)

    async def roll_back(self, model: str) -> None:
        await self._subscription.call("roll_back", model)

    async def split(self, model: str, weights: object) -> None:
        try:
            checked = msgspec.convert(weights, Weights, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"give each version's number a weight of 0 or more: {error}") from None
        await self._subscription.call("split", model, checked)

    async def replace_list(self, config: bytes) -> None:
        """Replaces TensorFlow Serving's list of models with that of a serialized ModelServerConfig."""
        await self._subscription.call("replace_list", config)

    async def change_live_settings(self, part: str, model: str, changes: Mapping[str, Any]) -> LiveSettings:
        """Changes the settings for "logs" or "traces" everywhere, and returns the settings that then hold."""
        if model:
            self._gateway.resolve(model)
        if not changes:
            return self._subscription.routing_table.live_settings
        settings: LiveSettings = await self._subscription.call(
            "change_live_settings", part, model, dict(changes), returns=LiveSettings
        )
        return settings

    async def stop_server(self) -> None:
        await self._query("delete_application")

    async def status(self) -> Any:
        return await self._query("status")

    async def index(self, *, only_ready: bool = False) -> list[IndexEntry]:
        entries = self._subscription.routing_table.index
        with contextlib.suppress(Unavailable):
            entries = await self._query("index", returns=list[IndexEntry])
        return [entry for entry in entries if entry.state == "READY" or not only_ready]

    async def statistics(self, model: str = "", version: str = "") -> list[tuple[str, int, Counts]]:
        """Returns the whole cluster's counts. While the controller is down, those of other routers stand still."""
        gateway = self._gateway
        if model:
            gateway.resolve(model, version)
        with contextlib.suppress(Unavailable):
            self._counted_elsewhere = await self._query("statistics", self._subscription.name, returns=Statistics)
        total = add_statistics(add_statistics({}, gateway.statistics), self._counted_elsewhere)
        return [
            (name, int(number), total[name][int(number)])
            for name in gateway.models()
            for number in gateway.versions(name)
            if model in ("", name) and version in ("", number)
        ]

    async def metrics(self) -> EndpointMetrics:
        """Returns what this router's metrics endpoint reports, whether or not the controller answers."""
        subscription = self._subscription
        endpoint = subscription.name, subscription.about["node"], subscription.about.get("metrics", "")
        try:
            metrics = await subscription.call(
                "metrics", *endpoint, timeout_s=self._metrics_timeout_s, returns=EndpointMetrics
            )
        except Unavailable:
            self._metrics_timeout_s = _RECHECK_TIMEOUT_S
            return without_controller(self._last_metrics, subscription.report(), subscription.routing_table)
        self._last_metrics, self._metrics_timeout_s = metrics, _QUERY_TIMEOUT_S
        return with_own_counts(metrics, self._gateway.statistics)

    async def _query(self, method: str, *arguments: object, returns: Any = Any) -> Any:
        return await self._subscription.call(method, *arguments, timeout_s=_QUERY_TIMEOUT_S, returns=returns)
