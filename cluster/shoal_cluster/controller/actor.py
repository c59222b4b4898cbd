"""The controller's actor. Errors that are meant for a client are returned, so that Ray does not wrap them."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import ray

from shoal_cluster.controller import uploads, views
from shoal_cluster.controller.checkpoint import Checkpoint, Checkpoints, Deployment
from shoal_cluster.controller.metrics import Share, share_of
from shoal_cluster.controller.model_manager import ModelManager
from shoal_cluster.controller.roster import Roster
from shoal_cluster.controller.supervisor import Supervisor
from shoal_cluster.core.errors import ConfigError, ShoalError
from shoal_cluster.core.live_settings import LiveSettings, TraceConfig
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import File
from shoal_cluster.runtime.actors import kill_remaining_actors, start_actor
from shoal_cluster.runtime.kv import KeyValueStore
from shoal_cluster.runtime.process import prepare_process, spawn
from shoal_cluster.scheduling.routing_table import IndexEntry, Report, RoutingTable
from shoal_cluster.scheduling.statistics import Statistics

_FIRST_ROUTER_WAIT_S = 120
_log = logging.getLogger(__name__)


def start_controller(deployment: Deployment) -> Any:
    """Returns the server's controller, starting it if there is none. Calls to it outlast its restarts."""
    return start_actor(
        Controller,
        deployment.settings.name,
        "controller",
        deployment,
        max_restarts=-1,
        max_task_retries=-1,
        **deployment.where_built(),
    )


class Controller:
    async def __init__(self, deployment: Deployment) -> None:  # type: ignore[misc]
        prepare_process("controller", deployment.settings.live_settings().logs)
        self._store = KeyValueStore(deployment.settings.name)
        checkpoints = Checkpoints(self._store)
        self._state = await checkpoints.load() or Checkpoint(
            deployment, live_settings=deployment.settings.live_settings()
        )
        apply_log_settings(self._state.live_settings.logs)
        self._supervisor = Supervisor(self._state, checkpoints)
        self._subscribers = self._supervisor.subscribers
        self._library = ModelManager(self._supervisor)
        self._roster = Roster(self._library, self._state)
        self._configuring = asyncio.Lock()
        await self._supervisor.fleet.adopt()
        await self._supervisor.stores.adopt()
        self._tasks = [spawn(self._supervisor.run()), spawn(self._poll()), spawn(self._roster.follow())]
        spawn(self._end_with_application())

    def __repr__(self) -> str:
        return "controller"

    async def configure(self, deployment: Deployment, application: str) -> ShoalError | None:
        """Applies a deployment once, unless a later one has been applied, and says how its start-up went."""
        state = self._state
        async with self._configuring:
            if state.application not in ("", application):
                return ConfigError(
                    f"the Serve application {state.application!r} is already a Shoal server named "
                    f"{deployment.settings.name!r}; give this one another `name`"
                )
            state.application = application
            if deployment.built_at < state.deployment.built_at:
                return None
            if deployment.built_at > state.deployment.built_at or state.startup_error is None:
                state.deployment, state.startup_error = deployment, None
                self._set_live_settings(deployment.settings.live_settings())
                errors = await self._roster.start() or await self._library.start()
                state.startup_error = "\n".join(errors) if deployment.settings.exit_on_error else ""
            return ConfigError(state.startup_error) if state.startup_error else None

    async def sync(self, subscriber: str, report: Report, roll_call: int) -> tuple[RoutingTable | None, int]:
        return await self._subscribers.sync(subscriber, report, roll_call)

    async def serial(self) -> int:
        """Of routes that reflect every load that has returned."""
        return self._state.serial - 1

    async def leave(self, subscriber: str, report: Report) -> None:
        self._subscribers.note_counts(subscriber, report)
        self._subscribers.leave(subscriber)

    async def need_stores(self) -> None:
        self._state.needs_stores = True
        self._supervisor.wake()

    async def settings(self) -> Settings:
        return self._state.deployment.settings

    async def load(self, model: str, override: str | None) -> ShoalError | None:
        return await self._manage(model, lambda: self._library.load(model, override))

    async def load_class(self, model: str, config: str, pickled: bytes) -> ShoalError | None:
        """Only a Ray driver can call this, and it could run any code anyway."""
        return await self._manage(None, lambda: self._library.load_files(model, uploads.class_files(config, pickled)))

    async def load_upload(self, model: str, config: str, files: dict[str, bytes]) -> ShoalError | None:
        return await self._manage(
            model, lambda: self._library.load_files(model, uploads.uploaded_files(model, config, files))
        )

    async def unload(self, model: str, dependents: bool) -> ShoalError | None:
        return await self._manage(model, lambda: self._library.unload(model, dependents=dependents))

    async def replace_list(self, config: bytes) -> ShoalError | None:
        return await self._manage(None, lambda: self._roster.replace_on_request(config))

    async def index(self) -> list[IndexEntry]:
        entries = views.index(self._state, self._supervisor.fleet.failures)
        with contextlib.suppress(ConfigError):
            entries += map(IndexEntry, (await self._library.names()).keys() - {entry.name for entry in entries})
        return sorted(entries, key=lambda entry: entry.name)

    async def statistics(self, without: str) -> Statistics:
        await self._subscribers.refresh()
        return self._subscribers.statistics(without)

    async def status(self) -> dict[str, Any]:
        await self._subscribers.refresh()
        entries, subscribers = await self.index(), self._subscribers
        status = views.status(
            self._state, entries, self._supervisor.nodes, subscribers.reports(), subscribers.statistics()
        )
        return status | {"controller": {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}}

    async def share_of_metrics(self, node: str, address: str) -> Share:
        await self._subscribers.refresh()
        return share_of(self._state, self._subscribers.reports(), node, address)

    async def tune(self, part: str, model: str, changes: Mapping[str, Any]) -> LiveSettings | ShoalError:
        """Returns once every router has the changes."""
        live_settings, config = (
            self._state.live_settings,
            TraceConfig.parse(self._state.deployment.settings.trace_config),
        )
        try:
            self._set_live_settings(
                live_settings.with_logs(changes)
                if part == "logs"
                else live_settings.with_traces(model, changes, config)
            )
        except ShoalError as error:
            return error
        await self._supervisor.settle()
        return self._state.live_settings

    async def read_chunk(self, revision: str, file: File, offset: int) -> bytes | ShoalError:
        try:
            return await asyncio.to_thread(self._library.read_chunk, revision, file, offset)
        except ShoalError as error:
            return error

    async def delete_application(self) -> None:
        spawn(asyncio.to_thread(_delete_application, self._state.application))

    async def shut_down(self) -> None:
        """Unloads every model and forgets the server. The caller then kills this actor."""
        for task in self._tasks:
            task.cancel()
        await self._supervisor.stop_everything()
        await asyncio.to_thread(kill_remaining_actors, self._state.deployment.settings.name)
        uploads.keep_only(self._state.deployment.settings.name, ())
        for key in await self._store.keys(""):
            await self._store.delete(key)

    def _set_live_settings(self, live_settings: LiveSettings) -> None:
        self._state.live_settings = live_settings
        apply_log_settings(live_settings.logs)

    async def _manage(self, model: str | None, action: Callable[[], Awaitable[None]]) -> ShoalError | None:
        try:
            if model is not None:
                self._library.require_explicit_mode(model)
            await action()
        except ShoalError as error:
            return error
        return None

    async def _poll(self) -> None:
        polled = time.monotonic()
        while True:
            settings = self._state.deployment.settings
            await asyncio.sleep(min(settings.repository_poll_secs, 1))
            self._library.release_unwanted()
            due = time.monotonic() >= polled + settings.repository_poll_secs
            if due and settings.model_control_mode == "poll" and self._state.startup_error is not None:
                try:
                    await self._library.poll()
                except ConfigError as error:
                    _log.warning("%s; the loaded models stay as they are", error)
                polled = time.monotonic()

    async def _end_with_application(self) -> None:
        """Serve tells nobody that an application was deleted, and its routers also leave for other reasons."""
        began, had_router = time.monotonic(), bool(self._state.counted)
        while True:
            await asyncio.sleep(1)
            if any(report.about.get("role") == "router" for report in self._subscribers.reports()):
                had_router = True
            elif had_router or time.monotonic() > began + _FIRST_ROUTER_WAIT_S:
                with contextlib.suppress(Exception):  # Not knowing is no reason to stop.
                    if not await asyncio.to_thread(_application_exists, self._state.application):
                        break
        await self._configuring.acquire()  # A new deployment waits for this actor to die, then starts another.
        await self.shut_down()
        ray.kill(ray.get_runtime_context().current_actor)


def _application_exists(name: str) -> bool:
    from ray import serve  # It takes a second to import, and is not needed while there are routers.

    return name in serve.status().applications


def _delete_application(name: str) -> None:
    from ray import serve

    serve.delete(name)
