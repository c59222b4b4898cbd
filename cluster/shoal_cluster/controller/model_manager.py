"""Turns what the repositories hold into what is wanted: at start-up, on request, or by polling."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Mapping, Sequence

from shoal_cluster.controller import placement, uploads
from shoal_cluster.controller.catalog import Plan, make_plan
from shoal_cluster.controller.ensembles import complete_ensemble, members_of
from shoal_cluster.controller.nodes import live_nodes
from shoal_cluster.controller.supervisor import Supervisor
from shoal_cluster.controller.watcher import Watcher
from shoal_cluster.core.errors import ConfigError, ModelError, ShoalError, Unavailable
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import cache
from shoal_cluster.repository.cache import Copy, ModelCache
from shoal_cluster.repository.listing import File, find_models, is_url
from shoal_cluster.repository.revision import Revision, read_model
from shoal_cluster.runtime.process import spawn
from shoal_protos.serving_pb2 import ListedModel

_HANDING_IN = ""  # No model has this name.
_log = logging.getLogger(__name__)


class ModelManager:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._state = supervisor.state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._pinned: dict[str, Copy] = {}
        self._members: dict[str, list[str]] = {}
        self._stranded: set[str] = set()
        self._watcher = Watcher()

    @property
    def _settings(self) -> Settings:
        return self._state.deployment.settings

    async def names(self) -> dict[str, list[str]]:
        found = await asyncio.to_thread(find_models, self._settings.model_repository)
        found |= {name: [ListedModel.FromString(entry).base_path] for name, entry in self._state.listed.items()}
        return found | {name: [folder] for name, folder in self._state.uploads.items()}

    async def start(self) -> list[str]:
        """Brings the models in line with new settings. Returns what went wrong."""
        try:
            found = await self.names()
        except ConfigError as error:
            return [str(error)]
        asked, known = [*self._settings.load_model, *self._state.listed], list(self._state.catalog.models)
        everything = self._settings.model_control_mode != "explicit" or "*" in asked
        if self._settings.model_control_mode == "poll":
            await self._watcher.note(found)
        errors = await asyncio.gather(*map(self.try_load, found if everything else asked))
        for name in known:
            if name not in found:
                await self.unload(name)
        return list(filter(None, errors))

    async def load(self, name: str, override: str | None = None, *, implicit: bool = False) -> None:
        """Returns when the model serves at every router. A failure leaves whatever was serving."""
        async with self._turns.setdefault(name, asyncio.Lock()):
            catalog = self._state.catalog
            if implicit and name in catalog.models and catalog.models[name].serving:
                return
            if not (locations := (await self.names()).get(name)):
                raise ModelError(f"failed to load {name!r}, failed to poll from model repository: no such folder")
            listed = ListedModel.FromString(self._state.listed.get(name, b""))
            try:
                plans = await asyncio.to_thread(self._plan, name, locations, override, listed)
                await self._load_members(name, plans)
            except ConfigError as error:
                catalog.reject(name, str(error))
            else:
                self._propose(name, plans)
            catalog.models[name].implicit = implicit
            if failure := await self._outcome([name]):
                raise ConfigError(failure)

    async def load_together(self, models: Sequence[ListedModel]) -> None:
        """Makes them the listed models, unless any fails, in which case nothing has changed."""
        catalog, names = self._state.catalog, sorted(model.name for model in models)
        async with contextlib.AsyncExitStack() as turns:
            for name in names:
                await turns.enter_async_context(self._turns.setdefault(name, asyncio.Lock()))
            plans = {m.name: await asyncio.to_thread(self._plan, m.name, [m.base_path], None, m) for m in models}
            if ensembles := [name for name in names if members_of(plans[name][0].revision)]:
                raise ConfigError(f"{ensembles[0]!r} is an ensemble; serve it from --model-repository")
            errors_before = {name: entry.error for name, entry in catalog.models.items()}
            catalog.together = names
            for name in names:
                self._propose(name, plans[name])
            try:
                failure = await self._outcome(names)
            finally:
                catalog.together = []
            if failure:
                for name in names:
                    catalog.models[name].error = errors_before.get(name, "")
                await self._supervisor.settle()
                raise ShoalError(failure)
            self._state.listed = {model.name: model.SerializeToString() for model in models}

    def _propose(self, name: str, plans: list[Plan]) -> None:
        for seat in (seat for plan in plans for seat in plan.seats):
            self._supervisor.fleet.failures.pop(seat, None)
        self._state.catalog.propose(name, plans)
        self._state.needs_stores |= plans[0].revision.parsed_config().HasField("sequence_batching")

    async def _outcome(self, names: list[str]) -> str:
        """Waits until every router knows how the loads ended, and says what went wrong."""
        entries = [self._state.catalog.models[name] for name in names]
        self._supervisor.wake()
        while any(entry.candidate for entry in entries):
            await self._supervisor.stepped.wait(1)
        await self._supervisor.settle()
        return next((entry.error for entry in entries if entry.error), "")

    async def load_files(self, name: str, files: Mapping[str, bytes]) -> None:
        """They stand in for the repository's until the model is unloaded, unless they fail while others serve."""
        async with self._turns.setdefault(_HANDING_IN, asyncio.Lock()):
            folders = self._state.uploads
            before, folders[name] = (
                folders.get(name),
                str(await asyncio.to_thread(uploads.write, self._settings.name, name, files)),
            )
            try:
                await self.load(name)
            except ShoalError:
                if any(plan.revision.model == name for plan in self._state.catalog.serving()):
                    folders.pop(name, None)
                    folders |= {name: before} if before else {}
                raise

    async def unload(self, name: str, *, dependents: bool = False) -> None:
        catalog = self._state.catalog
        members = [m for plan in catalog.serving() if plan.revision.model == name for m in members_of(plan.revision)]
        await self._unload(name)
        self._state.uploads.pop(name, None)
        for member in members if dependents else ():
            shared = any(member in members_of(plan.revision) for plan in catalog.serving())
            if catalog.models[member].implicit and not shared:
                await self.unload(member, dependents=True)

    async def _load_members(self, name: str, plans: list[Plan]) -> None:
        if not (members := members_of(plans[0].revision)):
            return
        self._members[name] = members
        self._stranded.add(name)
        try:
            if self._contains(name, name):
                raise ConfigError("it is, through its steps, a step of itself")
            await asyncio.gather(*(self.load(member, implicit=True) for member in members))
        except ShoalError as error:
            self._members.pop(name, None)
            raise ConfigError(f"ensemble {name!r} cannot load: {error}") from None
        for plan in plans:
            self._state.catalog.loaded[plan.revision.id] = complete_ensemble(plan.revision, self._state.catalog)
        self._stranded.discard(name)

    def _contains(self, ensemble: str, model: str) -> bool:
        return any(member == model or self._contains(member, model) for member in self._members.get(ensemble, ()))

    async def _unload(self, name: str) -> None:
        self._stranded.discard(name)
        self._members.pop(name, None)
        if entry := self._state.catalog.models.get(name):
            entry.candidate, entry.error = [], "it was unloaded while it loaded"  # That load could be long.
        async with self._turns.setdefault(name, asyncio.Lock()):
            self._state.catalog.unload(name, self._state.serial)
            await self._supervisor.settle()

    def require_explicit_mode(self, name: str) -> None:
        if (mode := self._settings.model_control_mode) != "explicit" and name not in self._state.uploads:
            raise Unavailable(
                f"explicit model load / unload is not allowed in control mode {mode!r}; "
                "start the server with --model-control-mode=explicit"
            )

    async def poll(self) -> None:
        """Follows the repositories."""
        changed, found = await self._watcher.changes(self.names)
        for name in self._state.catalog.models.keys() - found if changed is not None else ():
            if name not in (*self._state.catalog.together, *self._state.listed):  # A reload may have just brought it.
                await self.unload(name)
        # An ensemble that failed may have been waiting for one of these.
        for name in {*changed, *self._stranded} if changed else ():
            spawn(self.try_load(name))

    def read_chunk(self, revision_id: str, file: File, offset: int) -> bytes:
        plan = next((p for p in self._state.catalog.wanted() if p.revision.id == revision_id), None)
        if plan is None:
            raise ConfigError("the model is no longer wanted")
        return cache.read_chunk(plan.revision, self._pin(plan.revision).folder, file, offset)

    def release_unwanted(self) -> None:
        if not self._turns:  # A load pins before it proposes.
            wanted = {plan.revision.id: plan.revision.location for plan in self._state.catalog.wanted()}
            for revision_id in self._pinned.keys() - wanted.keys():
                self._pinned.pop(revision_id).release()
            uploads.keep_only(self._settings.name, {*wanted.values(), *self._state.uploads.values()})

    async def try_load(self, name: str) -> str:
        try:
            await self.load(name)
        except ShoalError as error:
            if self._state.startup_error is not None or not self._settings.exit_on_error:
                _log.error("%s", error)
            return str(error)
        return ""

    def _plan(self, name: str, locations: list[str], override: str | None, listed: ListedModel) -> list[Plan]:
        gpus = placement.gpu_count(live_nodes())
        revisions = read_model(name, locations, self._settings, gpus, override, listed)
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
