"""Reads models from the repositories and hands them to the planner: at start-up, on request, or by polling."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller import uploads
from shoal_cluster.controller.clock import now
from shoal_cluster.controller.journal import call_journal
from shoal_cluster.controller.nodes import live_nodes
from shoal_cluster.controller.pins import Pins
from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.ensembles import closes_cycle
from shoal_cluster.controller.plan.instance_groups import expand, min_scale_of
from shoal_cluster.controller.plan.sleep import config_says_all
from shoal_cluster.controller.plan.state import Load
from shoal_cluster.controller.reconciler import Reconciler
from shoal_cluster.controller.release_notes import ReleaseNotes
from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.controller.watcher import Found, Watcher
from shoal_cluster.core.errors import ConfigError, FailedPrecondition, ModelError, NotFound, ShoalError, Unavailable
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import cache, hub
from shoal_cluster.repository.listing import File, find_models, is_url, read_file
from shoal_cluster.repository.revision import Revision, read_versions
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.process import spawn
from shoal_protos.serving_pb2 import ListedModel

_WRITE_LOCK = ""  # No model has this name.
_CANCEL_EVERY_S = 0.05
_STORE_AGAIN_S = 0.5
_log = logging.getLogger(__name__)


class ModelManager:
    """Loads and unloads models, one operation at a time for each. Every `reason` is for the log."""

    def __init__(self, reconciler: Reconciler, checkpoint: SavedState) -> None:
        self._reconciler = reconciler
        self._planner = reconciler.planner
        self._state = reconciler.planner.state
        self._checkpoint = checkpoint
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._pins = Pins(lambda: self.settings)
        self._notes = ReleaseNotes(self._planner, self._pins)
        self._pending_ensembles: dict[str, list[str]] = {}
        """The composing models of the ensembles that are waiting for them to load."""
        self._failed_ensembles: set[str] = set()
        self._list_being_loaded: Sequence[str] = ()
        self._watcher = Watcher()
        self._released_at_step = 0
        self._stored_at_step = 0

    @property
    def settings(self) -> Settings:
        return self._planner.settings

    async def find(self) -> Found:
        """Returns the locations of every model that could be loaded."""
        found = await asyncio.to_thread(find_models, self.settings.model_repository)
        for name, folders in hub.write_configs(self.settings, private_folder() / f"hub-{self.settings.name}").items():
            found[name] = found.get(name, []) + folders
        found |= {name: [ListedModel.FromString(entry).base_path] for name, entry in self._checkpoint.listed.items()}
        return found | {name: [folder] for name, folder in self._checkpoint.uploads.items()}

    async def start(self) -> list[str]:
        """Brings the models in line with new settings. Returns what went wrong."""
        try:
            found = await self.find()
        except ConfigError as error:
            return [str(error)]
        for url in filter(is_url, self.settings.model_repository):
            if not any(place.startswith(f"{url}/") for places in found.values() for place in places):
                _log.warning("the model repository %s is empty", url)
        asked, known = (
            [*self.settings.load_model, *map(hub.name_of, self.settings.model), *self._checkpoint.listed],
            list(self._state.models),
        )
        everything = self.settings.model_control_mode != "explicit" or "*" in asked
        if self.settings.model_control_mode == "poll":
            await self._watcher.remember(found)
        names = found if everything else asked
        errors = await asyncio.gather(*(self.try_load(name, "the server was deployed", found) for name in names))
        for name in known:
            if name not in found:
                await self.unload(name, "it is not in the repositories of the new deployment")
        return list(filter(None, errors))

    async def load(
        self,
        name: str,
        reason: str,
        override: str | None = None,
        *,
        implicit: bool = False,
        asked: bool = False,
        refresh: bool = False,
        found: Found | None = None,
    ) -> None:
        """Returns once every router knows the outcome. Raises if any version failed, even though the others serve.

        An `implicit` load is an ensemble's. It leaves a model that is serving alone, unless it is to `refresh` it.
        """
        listed = ListedModel.FromString(self._checkpoint.listed.get(name, b""))
        if not implicit and self._planner.models.is_loading(name):
            await self._supersede(name, (await self.find()).get(name, []), override, listed)
        async with self._lock(name):
            if implicit and (serving := self._state.serving_versions(name)):
                if not refresh:
                    return
                document = serving[0].revision.document
                implicit, override = self._state.models[name].implicit, document.text if document.is_json else None
            if not (locations := (found or await self.find()).get(name)):
                raise ModelError(f"failed to load {name!r}, failed to poll from model repository: no such folder")
            listed = ListedModel.FromString(self._checkpoint.listed.get(name, b""))
            try:
                load = await asyncio.to_thread(self._read, name, locations, override, listed, reason, asked)
                load = await self._recall(name, load)
                await self._load_composing_models(name, load.versions[0].composing_models, asked or refresh)
                self._planner.begin_load(name, load, implicit=implicit)
                self._failed_ensembles.discard(name)
            except ConfigError as error:
                self._planner.models.refuse_load(name, str(error), reason, implicit=implicit)
            failure = await self._outcome([name])
            await self._try_to_store_release(name)
            if failure:
                raise ConfigError(failure)

    async def try_load(self, name: str, reason: str, found: Found | None = None) -> str:
        """Returns what went wrong instead of raising it."""
        try:
            await self.load(name, reason, found=found)
        except ConfigError as error:  # The planner has reported it.
            return str(error)
        except ShoalError as error:
            if self._checkpoint.startup_error is not None or not self.settings.exit_on_error:
                _log.error("%s", error)
            return str(error)
        return ""

    async def load_list(self, models: Sequence[ListedModel]) -> str:
        """Makes these the listed models, and returns why any of their versions failed.

        Raises, and changes nothing, if a model has no version that loads or a labelled version fails.
        """
        names, reason = sorted(model.name for model in models), "the model list was replaced"
        for model in models:
            if self._planner.models.is_loading(model.name):
                await self._supersede(model.name, [model.base_path], None, model)
        async with contextlib.AsyncExitStack() as locks:
            for name in names:
                await locks.enter_async_context(self._lock(name))
            loads = {
                m.name: await asyncio.to_thread(self._read, m.name, [m.base_path], None, m, reason) for m in models
            }
            if ensembles := [name for name in names if loads[name].versions[0].composing_models]:
                raise ConfigError(f"{ensembles[0]!r} is an ensemble; serve it from --model-repository")
            loads = {name: await self._recall(name, load) for name, load in loads.items()}
            for name, load in loads.items():
                load.atomic = True
                self._planner.begin_load(name, load)
            self._list_being_loaded = names
            try:
                failure = await self._outcome(names)
            finally:
                self._list_being_loaded = ()
            if not all(load.applied for load in loads.values()):
                raise ShoalError(failure)
            self._checkpoint.listed = {model.name: model.SerializeToString() for model in models}
            self._reconciler.wake()
            return failure

    async def load_files(self, name: str, files: Mapping[str, bytes], salt: str = "") -> None:
        """The files stand in for the repository's until the model is unloaded, unless they fail while others serve."""
        folders, lock = self._checkpoint.uploads, self._lock(f"{name}/upload")
        async with self._lock(_WRITE_LOCK):
            folder = str(await asyncio.to_thread(uploads.write, self.settings.name, name, files, salt))
        if folders.get(name) != folder:
            self._planner.models.cancel_load(name, "newer files were uploaded")
            self._reconciler.wake()
        async with lock:
            before, folders[name] = folders.get(name), folder
            try:
                await self.load(name, "its files were uploaded", asked=True)
            except ShoalError:
                locations = {version.revision.location for version in self._state.serving_versions(name)}
                if locations and folder not in locations:
                    folders.pop(name, None)
                    folders |= {name: before} if before else {}
                    self._reconciler.wake()
                raise

    async def unload(self, name: str, reason: str, *, dependents: bool = False) -> None:
        composing = [model for version in self._state.serving_versions(name) for model in version.composing_models]
        self._failed_ensembles.discard(name)
        lock = self._lock(name)
        while lock.locked():  # Waiting for a load in progress, or for one that is queued behind it, could take long.
            self._planner.models.cancel_load(name)
            self._reconciler.wake()
            await asyncio.sleep(_CANCEL_EVERY_S)
        self._planner.models.cancel_load(name)
        async with lock:
            self._planner.models.unload(name, reason)
            self._checkpoint.uploads.pop(name, None)
            await self._reconciler.propagate()
            await self._try_to_store_release(name)
        if dependents:
            for model in composing:
                shared = any(model in version.composing_models for version in self._state.serving())
                if self._state.models[model].implicit and not shared:
                    await self.unload(model, f"only ensemble {name!r} needed it", dependents=True)

    async def roll_back(self, name: str, reason: str) -> None:
        """Withdraws a rollout's candidate, or else loads the previous revisions again."""
        await self._roll_back(name, reason)
        await self._store_release(name)

    async def split(self, name: str, weights: dict[int, float]) -> None:
        self._planner.models.releases.split(name, weights)
        await self._reconciler.propagate()
        await self._store_release(name)

    async def store_releases(self) -> None:
        """Waits for the planner's next step, and then brings the releases and the journal's notes in line."""
        if self._stored_at_step == self._reconciler.steps_done:
            await self._reconciler.next_step(_STORE_AGAIN_S)
        if not self.settings.journal or not self._state.journal or self._state.journal_error:
            self._stored_at_step = self._reconciler.steps_done
        elif self._stored_at_step != (step := self._reconciler.steps_done):
            if not self._notes.are_read:
                await self._notes.read()
            late = [name for name, model in self._state.models.items() if model.serving and not model.recalled]
            await asyncio.gather(*map(self._recall_late, late))
            await self._notes.store()
            self._stored_at_step = step

    async def tidy_journal(self) -> None:
        """Tells the journal which models exist, and checks that it still has the notes of their releases."""
        if self.settings.journal and self._state.journal and not self._state.journal_error:
            await self._notes.read()
            self._reconciler.wake()
            wanted = [name for name, model in self._state.models.items() if model.serving or model.load or model.error]
            found = await self.find()
            await call_journal(self.settings.name, "forget_removed", [*found, *wanted] if found else [])

    async def _roll_back(self, name: str, reason: str) -> None:
        if not self._state.serving_versions(name):
            raise NotFound(f"model {name!r} is not loaded")
        self._planner.models.cancel_load(name, "it was rolled back while it loaded")
        self._reconciler.wake()
        async with self._lock(name):
            nodes, model = await asyncio.to_thread(live_nodes), self._state.models[name]
            if model.rollout:
                self._planner.models.releases.withdraw(name, reason)
                await self._reconciler.propagate()
                return
            if not model.previous:
                raise FailedPrecondition(f"model {name!r} has had no earlier revision since it was loaded")
            scale = max(version.scale for version in model.serving) or 1
            versions = [expand(revision, self.settings, nodes, scale) for revision in model.previous]
            await self._load_composing_models(name, versions[0].composing_models)
            self._failed_ensembles.discard(name)
            self._planner.begin_load(name, Load(versions, reason, is_asked_for=True, is_rollback=True))
            if failure := await self._outcome([name]):
                raise ConfigError(failure)

    def require_explicit_mode(self, name: str) -> None:
        if (mode := self.settings.model_control_mode) != "explicit" and name not in self._checkpoint.uploads:
            raise Unavailable(
                f"explicit model load / unload is not allowed in control mode {mode!r}; "
                "start the server with --model-control-mode=explicit"
            )

    async def poll(self) -> None:
        """Scans the repositories once, and follows their changes."""
        changed, found = await self._watcher.changes(self.find)
        # An ensemble that failed may have been waiting for one of the changed models.
        if changed:
            for name in {*changed, *self._failed_ensembles}:
                spawn(self.try_load(name, "the repository changed"))
        if changed is not None:
            for name in self._state.models.keys() - found:
                if name not in (*self._list_being_loaded, *self._checkpoint.listed):  # A reload may have just added it.
                    await self.unload(name, "it was removed from the repository")

    def read_chunk(self, model: str, revision_id: str, file: File, offset: int) -> bytes:
        if (version := self._state.find_version(model, revision_id)) is None:
            raise ConfigError("the model is no longer wanted")
        return cache.read_chunk(version.revision, self._pins.pin(version.revision), file, offset)

    async def release_unwanted_files(self) -> None:
        # A load pins its files before the planner knows of it, so nothing is released while any lock is held.
        if not self._locks and self._released_at_step != self._reconciler.steps_done:
            self._released_at_step = self._reconciler.steps_done
            previous = [revision for model in self._state.models.values() for revision in model.previous]
            kept = {r.id: r.location for r in (*previous, *(version.revision for version in self._state.wanted()))}
            self._pins.keep_only(kept)
            self._notes.keep_only(kept)
            uploads.keep_only(self.settings.name, {*kept.values(), *self._checkpoint.uploads.values()})
            await self._pins.complete([*previous, *(version.revision for version in self._state.serving())])

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def _recall(self, name: str, load: Load) -> Load:
        """Returns the load, or another if the journal says that its files were rolled back."""
        if not self.settings.journal:
            return load
        await self._notes.wait_for_notes()
        if not (revisions := await self._notes.recall(name, load.versions, asked=load.is_asked_for)):
            return load
        nodes = await asyncio.to_thread(live_nodes)
        versions = [expand(revision, self.settings, nodes) for revision in revisions]
        reason = "the journal says that the repository's release was rolled back"
        return Load(versions, reason, is_asked_for=True, is_rollback=bool(self._state.serving_versions(name)))

    async def _recall_late(self, name: str) -> None:
        """Takes in the release of a model that was loaded while the journal could not be read."""
        async with self._lock(name):
            if not (serving := self._state.serving_versions(name)):
                return
            try:
                load = await self._recall(name, Load(serving, ""))
                if load.is_rollback:
                    await self._load_composing_models(name, load.versions[0].composing_models)
                    weights = self._state.models[name].weights
                    self._planner.begin_load(name, load)
                    if failure := await self._outcome([name]):
                        raise ConfigError(failure)
                    self._state.change(name).weights = weights
            except ConfigError as error:
                self._planner.models.unload(name, "it had been rolled back")
                self._planner.models.refuse_load(name, str(error), "the journal works again")
            self._reconciler.wake()

    async def _store_release(self, name: str) -> None:
        """Raises if the journal does not take it in time. `store_releases` then goes on trying."""
        deadline = now() + self.settings.instance_wait_secs
        while self.settings.journal:
            try:
                await self._notes.store(name)
                return
            except Unavailable as error:
                if now() > deadline or self._state.journal_error:
                    raise Unavailable(f"it is in force, but would not outlive a restart yet, as {error}") from None
                await asyncio.sleep(_STORE_AGAIN_S)

    async def _try_to_store_release(self, name: str) -> None:
        if name in self._state.models and not self._state.journal_error:
            with contextlib.suppress(Unavailable):  # `store_releases` goes on trying.
                await self._notes.store(name)

    async def _supersede(self, name: str, locations: list[str], override: str | None, listed: ListedModel) -> None:
        with contextlib.suppress(ConfigError):  # The load itself will report it.
            if locations:
                self._planner.models.supersede(
                    name, await asyncio.to_thread(self._read, name, locations, override, listed, "")
                )
                self._reconciler.wake()

    async def _outcome(self, names: list[str]) -> str:
        """Waits until every router knows how the loads ended, and returns what went wrong."""
        models = self._planner.models
        await self._reconciler.wait_until(lambda: not any(map(models.is_loading, names)))
        await self._reconciler.propagate()
        return next(filter(None, map(models.outcome, names)), "")

    async def _load_composing_models(self, ensemble: str, models: list[str], refresh: bool = False) -> None:
        if not models:
            return
        self._pending_ensembles[ensemble] = models
        self._failed_ensembles.add(ensemble)
        try:
            if closes_cycle(ensemble, self._pending_ensembles, self._state):
                raise ConfigError("it is, through its steps, a step of itself")
            await asyncio.gather(*(self._load_composing_model(ensemble, model, refresh) for model in models))
        except ShoalError as error:
            raise ConfigError(f"ensemble {ensemble!r} cannot load: {error}") from None
        finally:
            del self._pending_ensembles[ensemble]

    async def _load_composing_model(self, ensemble: str, name: str, refresh: bool) -> None:
        was_serving = bool(self._state.serving_versions(name))
        try:
            await self.load(name, f"ensemble {ensemble!r} needs it", implicit=True, refresh=refresh)
        except ShoalError:
            if was_serving or not self._state.serving_versions(name):  # The versions that did load may be enough.
                raise

    def _read(
        self,
        name: str,
        locations: list[str],
        override: str | None,
        listed: ListedModel,
        reason: str,
        asked: bool = False,
    ) -> Load:
        nodes, policies = live_nodes(), self.settings.host_policies
        count_gpus = partial(placement.gpu_count, nodes, on_demand=self._state.on_demand)
        policy_gpus = {policy_name: count_gpus(policy) for policy_name, policy in policies.items()}
        revisions, failures = read_versions(name, locations, self.settings, count_gpus(), override, listed, policy_gpus)
        for warning in revisions[0].warnings:
            _log.warning("%s", warning)
        for revision in revisions:
            self._pins.pin(revision)
        scales = (self._scale_for(revision, asked=asked) for revision in revisions)
        versions = [
            expand(revision, self.settings, nodes, scale) for revision, scale in zip(revisions, scales, strict=True)
        ]
        return Load(versions, reason, failures, is_asked_for=asked)

    def _scale_for(self, revision: Revision, *, asked: bool) -> int | None:
        """A revision is opened at once if a client waits to hear that it loads, or if it replaces another."""
        serving = self._state.serving_versions(revision.model)
        if same := next((version for version in serving if version.revision.id == revision.id), None):
            return same.scale or int(asked)
        if serving or asked or min_scale_of(ModelOptions.of(revision.parsed_config()), self.settings) != 0:
            return max((version.scale or 1 for version in serving), default=None)
        return 0 if config_says_all(revision, partial(read_file, revision.location)) else 1
