"""The controller's actor: the calls that it answers, and the background work that it runs."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Mapping
from typing import Any

import ray

from shoal_cluster.controller import uploads
from shoal_cluster.controller.checkpoint import CheckpointStore, DeploymentSpec, unpack_deployment
from shoal_cluster.controller.clock import now
from shoal_cluster.controller.model_list import ModelList
from shoal_cluster.controller.model_manager import ModelManager
from shoal_cluster.controller.nodes import GpuReader
from shoal_cluster.controller.periodic import repeat
from shoal_cluster.controller.plan import views
from shoal_cluster.controller.plan.metrics import EndpointMetrics, endpoint_metrics, gpu_nodes_to_read
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.controller.reconciler import Reconciler
from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.controller.upgrade import generation_of, journal_change
from shoal_cluster.core.errors import ConfigError, ShoalError
from shoal_cluster.core.formats import require_version, unpack
from shoal_cluster.core.live_settings import LiveSettings, TraceConfig
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.repository.listing import File
from shoal_cluster.runtime.process import prepare_process, spawn
from shoal_cluster.runtime.subscription import pack_answer
from shoal_cluster.scheduling.routing_table import IndexEntry, SyncRequest, SyncResponse
from shoal_cluster.scheduling.statistics import Statistics

_FIRST_ROUTER_WAIT_S = 120
_NODE_LIST_WAIT_S = 0.5
_STORE_PAUSE_S = 0.02
_ON_REQUEST = "a client asked for it"


class Controller:
    """The one actor of a server that knows what should run. Subscribers reach its other methods through `call`."""

    async def __init__(self, packed_deployment: bytes, environment: str) -> None:  # type: ignore[misc]
        """`environment` is the digest of the code and the `runtime_env` of the process that starts it."""
        self._started_for, self._environment = unpack_deployment(packed_deployment), environment
        settings = self._started_for.settings
        prepare_process("controller", settings.live_settings().logs)
        self._checkpoints = CheckpointStore(settings.name)
        fresh = SavedState(packed_deployment, ClusterState(live_settings=settings.live_settings()))
        self._checkpoint = await self._checkpoints.load() or fresh
        self._deployment = unpack_deployment(self._checkpoint.deployment)
        self._state = self._checkpoint.state
        apply_log_settings(self._state.live_settings.logs)
        self._planner = Planner(self._state, self._deployment.settings, now())
        self._set_generation()
        self._gpus = GpuReader()
        self._reconciler = Reconciler(self._planner, self._checkpoint, self._checkpoints)
        self._models = ModelManager(self._reconciler, self._checkpoint)
        self._model_list = ModelList(self._models, self._checkpoint)
        self._configuring = asyncio.Lock()
        self._routers_due = now() if self._state.counted else now() + _FIRST_ROUTER_WAIT_S
        await self._reconciler.instances.adopt()
        self._tasks = self._start_background_work()
        spawn(repeat("looking for the Serve application", self._end_with_application, lambda: 1))

    def __repr__(self) -> str:
        return "controller"

    async def call(self, version: int, method: str, *arguments: object) -> bytes:
        """Runs a method and packs its result or error. Every release must keep this signature."""
        try:
            require_version(version, "the caller")
            return pack_answer(await getattr(self, method)(*arguments))
        except ShoalError as error:
            return pack_answer(error)

    async def is_outdated(self, deployment: DeploymentSpec, application: str, environment: str) -> bool:
        """Says whether a deployment needs another controller. Every release must keep this signature."""
        if refusal := self._refusal(deployment, application):
            raise refusal
        latest = max(self._deployment.built_at, self._started_for.built_at)
        return deployment.built_at > latest and environment != self._environment

    async def is_superseded(self, built_at: float) -> bool:
        return self._deployment.built_at > built_at

    async def configure(self, deployment: DeploymentSpec, application: str) -> ShoalError | None:
        """Applies a deployment once, unless a later one has been applied. Returns the error of its start-up."""
        checkpoint = self._checkpoint
        is_newer = deployment.built_at > self._deployment.built_at and not self._refusal(deployment, application)
        if is_newer and self._configuring.locked():
            for name in self._state.models:
                self._planner.models.cancel_load(name, "a newer deployment has taken its place")
        async with self._configuring:
            if refusal := self._refusal(deployment, application):
                return refusal
            checkpoint.application = application
            if deployment.built_at < self._deployment.built_at:
                return None
            if deployment.built_at > self._deployment.built_at or checkpoint.startup_error is None:
                self._deployment, self._planner.settings = deployment, deployment.settings
                checkpoint.deployment, checkpoint.startup_error = deployment.pack(), None
                self._set_generation()
                self._set_live_settings(deployment.settings.live_settings())
                errors = await self._model_list.start() or await self._models.start()
                checkpoint.startup_error = "\n".join(errors) if deployment.settings.exit_on_error else ""
                self._reconciler.wake()
            return ConfigError(checkpoint.startup_error) if checkpoint.startup_error else None

    async def sync(self, request: bytes) -> SyncResponse:
        return await self._reconciler.sync(unpack(request, SyncRequest, "a subscriber"))

    async def leave(self, request: bytes) -> None:
        self._reconciler.leave(unpack(request, SyncRequest, "a subscriber"))

    async def serial(self) -> int:
        """Returns the serial of a routing table that reflects every load that has returned."""
        return self._state.serial - 1

    async def need_journal(self) -> None:
        self._planner.need_journal()
        self._reconciler.wake()

    async def settings(self) -> PackedSettings:
        return PackedSettings(self._deployment.settings)

    async def load(self, model: str, override: str | None) -> None:
        self._models.require_explicit_mode(model)
        await self._models.load(model, _ON_REQUEST, override, asked=True)

    async def load_class(self, model: str, config: str, pickled: bytes) -> None:
        """Only a Ray driver can call this, and it could run any code anyway."""
        # A class may import modules that its script has not, so an equal pickle may stand for other code.
        await self._models.load_files(model, uploads.class_files(config, pickled), salt=uuid.uuid4().hex)

    async def load_upload(self, model: str, config: str, files: dict[str, bytes]) -> None:
        self._models.require_explicit_mode(model)
        await self._models.load_files(model, uploads.uploaded_files(model, config, files))

    async def unload(self, model: str, dependents: bool) -> None:
        self._models.require_explicit_mode(model)
        await self._models.unload(model, _ON_REQUEST, dependents=dependents)

    async def roll_back(self, model: str) -> None:
        await self._models.roll_back(model, _ON_REQUEST)

    async def split(self, model: str, weights: dict[int, float]) -> None:
        await self._models.split(model, weights)

    async def wake(self, model: str, revision: str, priority: int) -> None:
        self._planner.wake(model, revision, priority)
        self._reconciler.wake()

    async def replace_list(self, config: bytes) -> None:
        await self._model_list.replace_on_request(config)

    async def index(self) -> list[IndexEntry]:
        entries = views.index(self._state, self._planner.instances.failures)
        with contextlib.suppress(ConfigError):
            entries += map(IndexEntry, (await self._models.find()).keys() - {entry.name for entry in entries})
        return sorted(entries, key=lambda entry: entry.name)

    async def statistics(self, without: str) -> Statistics:
        await self._reconciler.refresh_reports()
        return self._planner.subscribers.statistics(without)

    async def status(self) -> dict[str, Any]:
        nodes_listed = spawn(self._reconciler.check_nodes())
        await self._reconciler.refresh_reports()
        await asyncio.wait([nodes_listed], timeout=_NODE_LIST_WAIT_S)  # It does not return while the head is down.
        entries, subscribers, settings = await self.index(), self._planner.subscribers, self._deployment.settings
        nodes = self._reconciler.nodes
        memory = self._planner.instances.memory.accounts(nodes, settings.model_memory_bytes)
        status = views.status(
            self._state, settings, entries, nodes, subscribers.reports(), subscribers.statistics(), memory
        )
        status |= {"time": now(), "silent_routers": subscribers.silent_routers(now())}
        return status | {"controller": {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}}

    async def metrics(self, subscriber: str, node: str, address: str) -> EndpointMetrics:
        await self._reconciler.refresh_reports()
        reports = self._planner.subscribers.reports()
        metrics = endpoint_metrics(self._state, reports, node, address, without=subscriber)
        if metrics.is_first:
            metrics.custom = await self._reconciler.instances.custom_metrics()
        if nodes := gpu_nodes_to_read(self._state, reports, self._reconciler.nodes, node, address):
            metrics.gpus = await self._gpus.read(nodes)
        return metrics

    async def change_live_settings(self, part: str, model: str, changes: Mapping[str, Any]) -> LiveSettings:
        """Returns once every router has the changes."""
        before = self._state.live_settings
        if part == "logs":
            self._set_live_settings(before.with_logs(changes))
        else:
            config = TraceConfig.parse(self._deployment.settings.trace_config)
            self._set_live_settings(before.with_traces(model, changes, config))
        await self._reconciler.propagate()
        return self._state.live_settings

    async def read_chunk(self, model: str, revision: str, file: bytes, offset: int) -> bytes:
        wanted = unpack(file, File, "an instance")
        return await asyncio.to_thread(self._models.read_chunk, model, revision, wanted, offset)

    async def delete_application(self) -> None:
        spawn(asyncio.to_thread(_delete_application, self._checkpoint.application))

    async def wait_forever(self) -> None:
        """Never returns, so that its caller hears when this actor ends."""
        await asyncio.Event().wait()

    async def shut_down(self) -> None:
        """Unloads every model and forgets the server. The caller then kills this actor."""
        for task in self._tasks:
            task.cancel()
        await self._reconciler.stop_everything()
        uploads.keep_only(self._deployment.settings.name, ())
        await self._checkpoints.clear()

    def _start_background_work(self) -> list[asyncio.Task[Any]]:
        def period_s(setting: str) -> float:
            started = self._checkpoint.startup_error is not None
            return getattr(self._deployment.settings, setting) if started else 0

        def poll_period_s() -> float:
            return period_s("repository_poll_secs") if self._deployment.settings.model_control_mode == "poll" else 0

        models, listed = self._models, self._model_list
        loops = [
            self._reconciler.run(),
            repeat("scanning the model repository", models.poll, poll_period_s),
            repeat(
                "reading the model list", listed.reread_file, lambda: period_s("model_config_file_poll_wait_seconds")
            ),
            repeat(
                "scanning the listed models",
                listed.load_new_versions,
                lambda: period_s("file_system_poll_wait_seconds"),
            ),
            repeat("releasing the files of unloaded models", models.release_unwanted_files, lambda: 1),
            repeat(
                "storing the releases in the journal",
                models.store_releases,
                lambda: _STORE_PAUSE_S if self._deployment.settings.journal else 0,
            ),
            repeat("tidying the journal", models.tidy_journal, lambda: min(period_s("journal_forget_secs") / 24, 60)),
        ]
        return list(map(spawn, loops))

    def _refusal(self, deployment: DeploymentSpec, application: str) -> ConfigError | None:
        if self._checkpoint.application not in ("", application):
            return ConfigError(
                f"the Serve application {self._checkpoint.application!r} is already a Shoal server named "
                f"{deployment.settings.name!r}; give this one another `name`"
            )
        if self._state.journal and deployment.built_at > self._deployment.built_at:
            return journal_change(self._deployment.settings, deployment.settings)
        return None

    def _set_generation(self) -> None:
        """A controller that has replaced another waits for its own deployment, so that actors are replaced once."""
        if self._deployment.built_at >= self._started_for.built_at:
            self._planner.instances.generation = generation_of(self._environment, self._deployment.settings)

    def _set_live_settings(self, live_settings: LiveSettings) -> None:
        self._planner.set_live_settings(live_settings)
        apply_log_settings(live_settings.logs)
        self._reconciler.instances.ping_soon()
        self._reconciler.wake()

    async def _end_with_application(self) -> None:
        """Serve tells nobody that an application was deleted, and its routers also leave for other reasons."""
        if any(report.about.get("role") == "router" for report in self._planner.subscribers.reports()):
            self._routers_due = now()
        elif now() > self._routers_due and not await asyncio.to_thread(
            _application_exists, self._checkpoint.application
        ):
            async with self._configuring:  # A new deployment waits for this actor to die, then starts another.
                await self.shut_down()
                ray.kill(ray.get_runtime_context().current_actor)
                await asyncio.Event().wait()


def _application_exists(name: str) -> bool:
    from ray import serve  # It takes a second to import, and is not needed while there are routers.

    return name in serve.status().applications


def _delete_application(name: str) -> None:
    from ray import serve

    serve.delete(name)
