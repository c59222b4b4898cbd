"""Starts, watches and stops the actors of instances, and tells the planner what it sees."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.clock import now
from shoal_cluster.controller.plan import instances, placement
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.state import InstanceRecord, Lifecycle
from shoal_cluster.core.custom_metrics import MAX_SERIES, Series, total
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch, pack, unpack
from shoal_cluster.core.packed_settings import settings_to_fields
from shoal_cluster.instance.actor import Instance
from shoal_cluster.instance.crash_record import take_record
from shoal_cluster.instance.main_thread import with_main_thread
from shoal_cluster.instance.spec import Health, InstanceArguments
from shoal_cluster.repository.revision import Revision
from shoal_cluster.routing.model_caller import ModelCaller
from shoal_cluster.runtime.actors import find_actor, kill_actor, list_actors, start_actor
from shoal_cluster.runtime.probes import is_running, run_on
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ray_internals import on_node

_PING_EVERY_S = 2
_IDLE_PING_EVERY_S = 20
_UNRESPONSIVE_S = 3
_UNRESPONSIVE_WHILE_STARTING_S = 5
_UNLOAD_TIMEOUT_S = 10
_METRICS_TIMEOUT_S = 0.5
_log = logging.getLogger(__name__)
_PREFIX = "warm/"
_ASSIGN_TIMEOUT_S = 2
_REFILL_AFTER_S = 0.5  # Starting the next process would slow down the model that is waking.


class _Warm(NamedTuple):
    """The actor of an instance that has no model yet."""

    name: str
    handle: Any


class _WarmPool:
    """Keeps a started process on each node while some model can sleep, so that waking it starts no Python."""

    def __init__(self, server: str, controller: Any) -> None:
        self._server, self._controller = server, controller
        self._nodes: Collection[str] = ()
        self._warm: dict[str, _Warm] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}

    async def remove_others(self, assigned: Collection[str]) -> None:
        """Stops the warm processes of an earlier controller."""
        for name in await asyncio.to_thread(list_actors, self._server):
            if name.startswith(_PREFIX) and name not in assigned:
                await asyncio.to_thread(kill_actor, self._server, name)

    def keep_on(self, nodes: Collection[str], delay_s: float = 0) -> None:
        self._nodes = nodes
        for node in self._warm.keys() - nodes:
            ray.kill(self._warm.pop(node).handle)
        for node in set(nodes) - self._warm.keys() - self._starting.keys():
            self._starting[node] = spawn(self._start(node, delay_s))

    async def assign(self, node: str, arguments: bytes) -> _Warm | None:
        """Returns the process that has taken the arguments, if the node had one that answers."""
        if (warm := self._warm.pop(node, None)) is None:
            return None
        self.keep_on(self._nodes, _REFILL_AFTER_S)
        try:
            await asyncio.wait_for(warm.handle.assign.remote(arguments), _ASSIGN_TIMEOUT_S)
        except (RayError, TimeoutError):
            ray.kill(warm.handle)
            return None
        return warm

    async def _start(self, node: str, delay_s: float) -> None:
        name = f"{_PREFIX}{uuid.uuid4().hex[:8]}"
        options: dict[str, Any] = {"label_selector": {"ray.io/node-id": node}, "runtime_env": with_main_thread({})}
        try:
            await asyncio.sleep(delay_s)
            with contextlib.suppress(RayError):
                arguments = Instance, self._server, name, b"", self._controller, ModelCaller
                handle = await asyncio.to_thread(start_actor, *arguments, **options)
                await handle.assign.remote(b"")
                self._warm[node] = _Warm(name, handle)
        finally:
            del self._starting[node]
        if node in self._warm:
            self.keep_on(self._nodes)


@dataclass
class _Actor:
    """The handle of an instance's actor, and the tasks that watch it."""

    record: InstanceRecord
    handle: Any
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    ping_due: asyncio.Event = field(default_factory=asyncio.Event)
    metrics: list[Series] | None = None
    """What it last said of its model's own metrics, or None if it has none."""


class InstanceManager:
    """Carries out the planner's decisions about instances.

    One pending call to each actor returns as soon as it dies or its health changes. Only a paused actor has to be
    found by pings, which are frequent while it starts or its model has requests, and rare otherwise.
    """

    def __init__(self, planner: Planner, changed: Callable[[], None]) -> None:
        self._planner = planner
        self._server = planner.settings.name
        self._changed = changed
        self._controller = ray.get_runtime_context().current_actor
        self._actors: dict[str, _Actor] = {}
        self.warm = _WarmPool(self._server, self._controller)
        self._past_metrics: dict[str, list[Series]] = {}
        """The counts of each model's former instances, without which its sums would fall."""

    async def adopt(self) -> None:
        """Takes over from an earlier controller. No routing table may be published before this returns."""
        await self.warm.remove_others({record.actor for record in self._planner.state.instances.values()})
        for record in list(self._planner.state.instances.values()):
            if (handle := await asyncio.to_thread(find_actor, self._server, record.actor or record.name)) is None:
                self._planner.instances.gone(record.name)
            elif record.phase is Lifecycle.STOPPING:
                self.stop(record.name)
            else:
                self._follow(record, handle)

    async def start(self, name: str) -> None:
        state = self._planner.state
        record = state.instances.get(name)
        if record and record.phase is Lifecycle.STARTING and (revision := state.find_revision(record.spec.revision)):
            try:
                if _is_plain(record, revision) and (
                    warm := await self.warm.assign(record.node_id, self._arguments(record, revision))
                ):
                    record.actor = warm.name
                    self._follow(record, warm.handle)
                else:
                    self._follow(record, await asyncio.to_thread(self._start_actor, record, revision))
            except Exception as error:  # Ray checks the labels and the runtime_env here, and raises many kinds.
                self._lose(record, f"Ray cannot start it: {error}")

    def stop(self, name: str) -> asyncio.Task[None]:
        if actor := self._actors.pop(name, None):
            for task in actor.tasks:
                task.cancel()
            counts, model = (
                [series for series in actor.metrics or () if series.kind != "gauge"],
                actor.record.spec.model,
            )
            if counts:
                self._past_metrics[model] = total([*self._past_metrics.get(model, ()), *counts])[:MAX_SERIES]
        return spawn(self._stop(name, actor))

    def ping_soon(self, models: Collection[str] | None = None) -> None:
        """Pings the instances of the given models, or of all. A ping also brings an instance the log settings."""
        for actor in self._actors.values():
            if models is None or actor.record.spec.model in models:
                actor.ping_due.set()

    async def custom_metrics(self) -> list[Series]:
        """Returns the sums of the metrics that models define. An instance that is slow to answer counts as before."""

        async def refresh(actor: _Actor) -> None:
            with contextlib.suppress(RayError, TimeoutError):
                packed = await asyncio.wait_for(actor.handle.custom_metrics.remote(), _METRICS_TIMEOUT_S)
                actor.metrics = unpack(packed, list[Series], "the instance")

        await asyncio.gather(*(refresh(actor) for actor in self._actors.values() if actor.metrics is not None))
        serving = self._planner.state.serving_versions
        self._past_metrics = {model: counts for model, counts in self._past_metrics.items() if serving(model)}
        parts = [*(actor.metrics or () for actor in self._actors.values()), *self._past_metrics.values()]
        return total(series for part in parts for series in part)

    def _start_actor(self, record: InstanceRecord, revision: Revision) -> Any:
        spec = record.spec
        runtime_env = ModelOptions.of(config := revision.parsed_config()).runtime_env
        amounts = placement.reservations(spec.policy)
        options: dict[str, Any] = {
            "num_cpus": amounts.pop("CPU", 0),
            "num_gpus": amounts.pop("GPU", 0),
            "memory": amounts.pop("memory", None),
            "resources": amounts,
            "label_selector": placement.label_selector(spec.policy),
            "runtime_env": with_main_thread(runtime_env) if config.backend == "python" else runtime_env or None,
        }
        if record.node_id and placement.reservations(spec.policy):
            # Other actors may take the resources first, and then Ray chooses another node.
            options["scheduling_strategy"] = on_node(record.node_id, strictly=False)
        elif record.node_id:
            options["label_selector"] = {"ray.io/node-id": record.node_id}
        arguments = self._arguments(record, revision)
        return start_actor(Instance, self._server, record.name, arguments, self._controller, ModelCaller, **options)

    def _arguments(self, record: InstanceRecord, revision: Revision) -> bytes:
        settings, logs = settings_to_fields(self._planner.settings), self._planner.state.live_settings.logs
        return pack(InstanceArguments(record.spec, revision, settings, logs, record.name))

    def _follow(self, record: InstanceRecord, handle: Any) -> None:
        actor = self._actors[record.name] = _Actor(record, handle)
        actor.tasks = [spawn(self._watch(actor)), spawn(self._keep_pinging(actor))]

    async def _watch(self, actor: _Actor) -> None:
        record, seen = actor.record, 0
        try:
            while True:
                health = unpack(await actor.handle.watch.remote(seen), Health, "the instance")
                seen = health.number
                if health.has_metrics:
                    actor.metrics = actor.metrics or []
                self._planner.instances.reported(record.name, health, now())
                self._changed()
        except (RayError, FormatMismatch, msgspec.DecodeError) as error:
            await self._explain_death(record, describe_death(error, record.node_id))

    async def _explain_death(self, record: InstanceRecord, rays_cause: str) -> None:
        planner = self._planner
        planner.instances.withdraw(record.name)
        self._changed()
        death = await run_on(record.node_id, take_record, record.pid) if record.pid else None
        revision = planner.state.find_revision(record.spec.revision)
        limit = planner.settings.max_execution_secs, "--max-execution-secs"
        if revision and (own_s := ModelOptions.of(revision.parsed_config()).max_execution_secs):
            limit = own_s, "shoal.max_execution_secs"
        planner.instances.died(record.name, instances.explain(death, rays_cause, *limit), now())
        self._changed()

    async def _keep_pinging(self, actor: _Actor) -> None:
        while True:
            await asyncio.sleep(_PING_EVERY_S if actor.record.phase is Lifecycle.STARTING else 0)
            actor.ping_due.clear()
            with contextlib.suppress(RayError):  # The pending call reports a death.
                await self._ping(actor)
            if actor.record.phase is not Lifecycle.STARTING:
                await asyncio.sleep(_PING_EVERY_S)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(actor.ping_due.wait(), _IDLE_PING_EVERY_S - _PING_EVERY_S)

    async def _ping(self, actor: _Actor) -> None:
        record = actor.record
        patience_s = _UNRESPONSIVE_WHILE_STARTING_S if record.phase is Lifecycle.STARTING else _UNRESPONSIVE_S
        call = asyncio.wrap_future(actor.handle.ping.remote(pack(self._planner.state.live_settings.logs)).future())
        try:
            while not (await asyncio.wait([call], timeout=patience_s))[0]:
                patience_s = _UNRESPONSIVE_WHILE_STARTING_S
                if not record.node_id:
                    continue
                probe = spawn(is_running(record.node_id, pid := record.pid))
                await asyncio.wait([call, probe], return_when=asyncio.FIRST_COMPLETED)
                # An instance that has only now reported its process was probed without one.
                if not call.done() and pid == record.pid and not (running := probe.result()):
                    self._planner.instances.unresponsive(record.name, now(), node_answers=running is not None)
                    self._changed()
            call.result()
        finally:
            call.cancel()

    def _lose(self, record: InstanceRecord, reason: str) -> None:
        self._planner.instances.lost(record.name, f"model {record.spec.model!r}: {reason}", now())
        self._changed()

    async def _stop(self, name: str, actor: _Actor | None) -> None:
        if actor and actor.record.address:
            try:
                await asyncio.wait_for(actor.handle.stop.remote(), _UNLOAD_TIMEOUT_S)
            except RayTaskError as error:
                _log.warning("instance %s failed to unload: %r", actor.record.spec.name, error.cause)
            except (TimeoutError, RayError):
                pass
        record = self._planner.state.instances.get(name)
        with contextlib.suppress(RayError):
            await asyncio.to_thread(kill_actor, self._server, (record and record.actor) or name)
        self._planner.instances.gone(name)
        self._changed()


def _is_plain(record: InstanceRecord, revision: Revision) -> bool:
    """Says whether a warm process suits an instance. Ray sets reservations and a `runtime_env` at a process's start."""
    return not (placement.reservations(record.spec.policy) or ModelOptions.of(revision.parsed_config()).runtime_env)


def describe_death(error: Exception, node_id: str) -> str:
    if "low on memory" in str(error):
        return "its node was running low on memory"
    cause = str(error).strip().splitlines()[-1].partition(" Some common causes")[0]
    # The constructor runs none of the model's code, so it fails only if the node's own Shoal cannot run it.
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        node = f"node {node_id}" if node_id else "its node"
        return f"{cause}; check that {node} has the controller's release of Shoal (format version {FORMAT_VERSION})"
    return cause
