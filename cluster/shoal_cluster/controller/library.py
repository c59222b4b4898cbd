"""Turns what the repositories hold into what is wanted: at start-up, on request, or by polling."""

import asyncio
import logging
import weakref

from shoal_cluster.controller import placement
from shoal_cluster.controller.catalog import Plan, make_plan
from shoal_cluster.controller.nodes import live_nodes
from shoal_cluster.controller.supervisor import Supervisor
from shoal_cluster.errors import ConfigError, ModelError, ShoalError, Unavailable
from shoal_cluster.process import spawn
from shoal_cluster.repository import cache
from shoal_cluster.repository.cache import Copy, ModelCache
from shoal_cluster.repository.listing import File, find_models, is_url, list_files, list_folders
from shoal_cluster.repository.revision import Revision, read_model
from shoal_cluster.settings import Settings

_SETTLE_S = 1
_log = logging.getLogger(__name__)


class Library:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._state = supervisor.state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._pinned: dict[str, Copy] = {}
        self._scanned: dict[str, object] = {}

    @property
    def _settings(self) -> Settings:
        return self._state.deployment.settings

    async def names(self) -> dict[str, list[str]]:
        return await asyncio.to_thread(find_models, self._settings.model_repository)

    async def start(self) -> list[str]:
        """Brings the models in line with new settings. Returns what went wrong."""
        try:
            found = await self.names()
        except ConfigError as error:
            return [str(error)]
        listed, known = self._settings.load_model, list(self._state.catalog.models)
        everything = self._settings.model_control_mode != "explicit" or "*" in listed
        if self._settings.model_control_mode == "poll":
            self._scanned = await asyncio.to_thread(_scan, found)
        errors = await asyncio.gather(*map(self._try_load, found if everything else listed))
        for name in known:
            if name not in found:
                await self.unload(name)
        return list(filter(None, errors))

    async def load(self, name: str, override: str | None = None) -> None:
        """Returns when the model serves at every router. A failure leaves whatever was serving."""
        async with self._turns.setdefault(name, asyncio.Lock()):
            catalog = self._state.catalog
            if not (locations := (await self.names()).get(name)):
                raise ModelError(f"failed to load {name!r}, failed to poll from model repository: no such folder")
            try:
                plans = await asyncio.to_thread(self._plan, name, locations, override)
            except ConfigError as error:
                catalog.reject(name, str(error))
            else:
                for seat in (seat for plan in plans for seat in plan.seats):
                    self._supervisor.fleet.failures.pop(seat, None)
                catalog.propose(name, plans)
                self._state.needs_stores |= plans[0].revision.parsed_config().HasField("sequence_batching")
            entry = catalog.models[name]
            self._supervisor.wake()
            while entry.candidate:
                await self._supervisor.stepped.wait(1)
            await self._supervisor.settle()
            if entry.error:
                raise ConfigError(entry.error)

    async def unload(self, name: str) -> None:
        if entry := self._state.catalog.models.get(name):
            entry.candidate, entry.error = [], "it was unloaded while it loaded"  # That load could be long.
        async with self._turns.setdefault(name, asyncio.Lock()):
            self._state.catalog.unload(name, self._state.serial)
            await self._supervisor.settle()

    def require_explicit_mode(self) -> None:
        if (mode := self._settings.model_control_mode) != "explicit":
            raise Unavailable(
                f"explicit model load / unload is not allowed in control mode {mode!r}; "
                "start the server with --model-control-mode=explicit"
            )

    async def poll(self) -> None:
        """Loads what has changed since the last poll and then stayed as it is for a moment."""
        scanned = await asyncio.to_thread(_scan, await self.names())
        if scanned == self._scanned:
            return
        await asyncio.sleep(_SETTLE_S)
        again = await asyncio.to_thread(_scan, await self.names())
        for name in {*self._scanned, *self._state.catalog.models} - scanned.keys() - again.keys():
            self._scanned.pop(name, None)
            await self.unload(name)
        changed = {n: files for n, files in again.items() if scanned.get(n) == files != self._scanned.get(n)}
        self._scanned |= changed
        for name in changed:
            spawn(self._try_load(name))

    def read_chunk(self, revision_id: str, file: File, offset: int) -> bytes:
        plan = next((p for p in self._state.catalog.wanted() if p.revision.id == revision_id), None)
        if plan is None:
            raise ConfigError("the model is no longer wanted")
        return cache.read_chunk(plan.revision, self._pin(plan.revision).folder, file, offset)

    def release_unwanted(self) -> None:
        if not self._turns:  # A load pins before it proposes.
            wanted = {plan.revision.id for plan in self._state.catalog.wanted()}
            for revision_id in self._pinned.keys() - wanted:
                self._pinned.pop(revision_id).release()

    async def _try_load(self, name: str) -> str:
        try:
            await self.load(name)
        except ShoalError as error:
            if self._state.startup_error is not None or not self._settings.exit_on_error:
                _log.error("%s", error)
            return str(error)
        return ""

    def _plan(self, name: str, locations: list[str], override: str | None) -> list[Plan]:
        gpus = placement.gpu_count(live_nodes())
        revisions = read_model(name, locations, self._settings, gpus, override)
        for warning in revisions[0].warnings:
            _log.warning("%s", warning)
        for revision in revisions:
            if not is_url(revision.location):
                self._pin(revision)
        scales = [plan.scale for plan in self._state.catalog.serving() if plan.revision.model == name]
        policies = self._settings.host_policies
        return [make_plan(r, policies, gpus, max(scales, default=None)) for r in revisions]

    def _pin(self, revision: Revision) -> Copy:
        if revision.id not in self._pinned:
            try:
                self._pinned[revision.id] = ModelCache(self._settings.cache_dir, self._settings.cache_bytes).pin(
                    revision
                )
            except OSError as error:
                raise ConfigError(f"model {revision.model!r} cannot be copied to --cache-dir: {error}") from None
        return self._pinned[revision.id]


def _scan(found: dict[str, list[str]]) -> dict[str, object]:
    return {
        name: [(list_files(place), sorted(list_folders(place))) for place in places] for name, places in found.items()
    }
