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
from shoal_cluster.controller.plan import deaths, placement
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.state import InstanceRecord, Lifecycle, ModelVersion
from shoal_cluster.controller.warm_pool import PREFIX, WarmPool
from shoal_cluster.core.custom_metrics import MAX_SERIES, Series, total
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch, pack, unpack
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.core.packed_settings import settings_to_fields
from shoal_cluster.instance.actor import InstanceActor
from shoal_cluster.instance.crash_record import take_record
from shoal_cluster.instance.loader import SHARED_LOAD_S
from shoal_cluster.instance.main_thread import with_main_thread
from shoal_cluster.instance.spec import MAX_SHARING, Condition, Death, Health, InstanceArguments, ProcessMemory
from shoal_cluster.routing.model_caller import ModelCaller
from shoal_cluster.runtime.actors import find_actor, kill_actor, start_actor
from shoal_cluster.runtime.probes import is_running, run_on
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ray_internals import on_node

_PING_EVERY_S = 2
_IDLE_PING_EVERY_S = 20
_UNRESPONSIVE_S = 3
_UNRESPONSIVE_WHILE_STARTING_S = 5
_UNLOAD_TIMEOUT_S = 10
_METRICS_TIMEOUT_S = 0.5
_SILENT_ERRORS = (RayError, FormatMismatch, msgspec.DecodeError)
_log = logging.getLogger(__name__)


class _Kind(NamedTuple):
    """What the instances of one shared process have in common."""

    node: str
    backend: str
    policy_name: str
    policy: HostPolicy
    generation: str


@dataclass(eq=False)
class _Actor:
    """The handle of an actor, its instances, and the tasks that watch them."""

    name: str
    handle: Any
    node_id: str
    kind: _Kind | None
    """It is None unless the process is shared, and may take more instances."""
    pid: int = 0
    records: dict[str, InstanceRecord] = field(default_factory=dict)
    watches: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    pinging: asyncio.Task[None] | None = None
    is_lost: bool = False
    ping_due: asyncio.Event = field(default_factory=asyncio.Event)
    metrics: list[Series] | None = None
    """What it last said of its model's own metrics, or None if it has none."""

    @property
    def is_starting(self) -> bool:
        return any(record.phase is Lifecycle.STARTING for record in self.records.values())


class InstanceManager:
    """Carries out the planner's decisions about instances.

    One pending call for each instance returns as soon as its actor dies or its health changes. Only a paused actor has
    to be found by pings, which are frequent while an instance starts or its model has requests, and rare otherwise.
    """

    def __init__(self, planner: Planner, changed: Callable[[], None]) -> None:
        self._planner = planner
        self._memory = planner.instances.memory
        self._server = planner.settings.name
        self._changed = changed
        self._controller = ray.get_runtime_context().current_actor
        self._actor_of: dict[str, _Actor] = {}
        """By instance."""
        self._shared: list[_Actor] = []
        self._warm = WarmPool(self._server, self._controller, self._memory.limit)
        self._past_metrics: dict[str, list[Series]] = {}
        """The counts of each model's former instances, without which its sums would fall."""

    async def adopt(self) -> None:
        """Takes over from an earlier controller. No routing table may be published before this returns."""
        by_actor: dict[str, list[InstanceRecord]] = {}
        for record in self._planner.state.instances.values():
            by_actor.setdefault(record.actor or record.name, []).append(record)
        await self._warm.remove_others(by_actor)
        for name, records in by_actor.items():
            if (handle := await asyncio.to_thread(find_actor, self._server, name)) is None:
                for record in records:
                    self._planner.instances.gone(record.name)
                continue
            actor = self._add_actor(name, handle, next(filter(self._kind_of, records), records[0]))
            actor.pid = max(record.pid for record in records)
            if records[0].is_shared:
                handle.keep_only.remote([record.name for record in records])
            for record in records:
                self._follow(actor, record)
                if record.phase is Lifecycle.STOPPING:
                    self.stop(record.name)

    async def start(self, name: str) -> None:
        state = self._planner.state
        record = state.instances.get(name)
        if not (record and record.phase is Lifecycle.STARTING):
            return
        if version := state.find_version(record.spec.model, record.spec.revision):
            try:
                await self._start(record, version)
            except Exception as error:  # Ray checks the labels and the runtime_env here, and raises many kinds.
                self._planner.instances.lost(name, f"model {record.spec.model!r}: Ray cannot start it: {error}", now())
                self._changed()

    def stop(self, name: str) -> asyncio.Task[None]:
        if actor := self._actor_of.pop(name, None):
            if watch := actor.watches.pop(name, None):
                watch.cancel()
            model = actor.records[name].spec.model
            if counts := [series for series in actor.metrics or () if series.kind != "gauge"]:
                self._past_metrics[model] = total([*self._past_metrics.get(model, ()), *counts])[:MAX_SERIES]
        return spawn(self._stop(name, actor))

    def keep_warm(self, nodes: Collection[str], crowded: Collection[str] = ()) -> None:
        """Keeps a warm process on these nodes, and an empty shared one of each kind unless its memory is needed."""
        self._warm.keep_on(nodes)
        spare: set[_Kind | None] = set()
        for actor in [actor for actor in self._shared if not actor.records]:
            is_current = actor.kind and self._planner.instances.generation in ("", actor.kind.generation)
            if actor.kind in spare or not is_current or actor.node_id not in nodes or actor.node_id in crowded:
                self._forget(actor)
                ray.kill(actor.handle)
                self._changed()
            spare.add(actor.kind)

    def ping_soon(self, models: Collection[str] | None = None) -> None:
        """Pings the instances of the given models, or of all. A ping also brings an instance the log settings."""
        for name, actor in self._actor_of.items():
            if models is None or actor.records[name].spec.model in models:
                actor.ping_due.set()

    async def custom_metrics(self) -> list[Series]:
        """Returns the sums of the metrics that models define. An instance that is slow to answer counts as before."""

        async def refresh(actor: _Actor) -> None:
            with contextlib.suppress(RayError, TimeoutError):
                packed = await asyncio.wait_for(actor.handle.custom_metrics.remote(), _METRICS_TIMEOUT_S)
                actor.metrics = unpack(packed, list[Series], "the instance")

        await asyncio.gather(*(refresh(actor) for actor in self._actor_of.values() if actor.metrics is not None))
        serving = self._planner.state.serving_versions
        self._past_metrics = {model: counts for model, counts in self._past_metrics.items() if serving(model)}
        parts = [*(actor.metrics or () for actor in self._actor_of.values()), *self._past_metrics.values()]
        return total(series for part in parts for series in part)

    async def _start(self, record: InstanceRecord, version: ModelVersion) -> None:
        settings, logs = settings_to_fields(self._planner.settings), self._planner.state.live_settings.logs
        arguments = pack(
            InstanceArguments(record.spec, version.revision, settings, logs, record.name, record.is_shared)
        )
        if actor := self._shared_actor_for(record):
            record.actor = actor.name
            self._follow(actor, record, actor.handle.assign.remote(arguments))
            return
        options = _options_for(record, version)
        # Ray sets reservations and a `runtime_env` at a process's start.
        is_plain = not (placement.reservations(record.spec.policy) or _runtime_env_of(version))
        if is_plain and (warm := await self._warm.assign(record.node_id, arguments)):
            record.actor, handle = warm
        else:
            record.actor = f"{PREFIX}{uuid.uuid4().hex[:8]}" if record.is_shared else ""
            given = InstanceActor, self._server, record.actor or record.name, arguments, self._controller, ModelCaller
            handle = await asyncio.to_thread(start_actor, *given, **options)
        self._follow(self._add_actor(record.actor or record.name, handle, record), record)

    def _shared_actor_for(self, record: InstanceRecord) -> _Actor | None:
        """Instances of one revision stay apart, as a second one is there to use another core or to outlive a crash."""
        kind = self._kind_of(record)
        fitting = (
            actor
            for actor in self._shared
            if kind and actor.kind == kind and len(actor.records) < MAX_SHARING
            if all(
                other.spec.revision != record.spec.revision or other.phase is not Lifecycle.READY
                for other in actor.records.values()
            )
        )
        return max(fitting, key=lambda actor: len(actor.records), default=None)

    def _kind_of(self, record: InstanceRecord) -> _Kind | None:
        spec = record.spec
        if record.is_shared and (version := self._planner.state.find_version(spec.model, spec.revision)):
            return _Kind(record.node_id, version.backend, spec.policy_name, spec.policy, record.generation)
        return None

    def _add_actor(self, name: str, handle: Any, first: InstanceRecord) -> _Actor:
        actor = _Actor(name, handle, first.node_id, self._kind_of(first))
        actor.pinging = spawn(self._keep_pinging(actor))
        if first.is_shared:
            self._shared.append(actor)
        return actor

    def _forget(self, actor: _Actor) -> None:
        actor.kind = None
        self._memory.ended(actor.name)
        if actor.pinging:
            actor.pinging.cancel()
        if actor in self._shared:
            self._shared.remove(actor)

    def _follow(self, actor: _Actor, record: InstanceRecord, assigned: Any = None) -> None:
        self._actor_of[record.name], actor.records[record.name] = actor, record
        actor.watches[record.name] = spawn(self._watch(actor, record, assigned))
        actor.ping_due.set()

    async def _watch(self, actor: _Actor, record: InstanceRecord, assigned: Any) -> None:
        planner, seen = self._planner.instances, 0
        try:
            if assigned:
                await assigned
            while packed := await actor.handle.watch.remote(record.name, seen):
                health = unpack(packed, Health, "the instance")
                seen, actor.node_id, actor.pid = health.number, health.node_id, health.pid
                if health.has_metrics:
                    actor.metrics = actor.metrics or []
                if health.address and record.phase is Lifecycle.STARTING:
                    self._memory.measured(actor.name, actor.node_id, health.process)
                planner.reported(record.name, health, now())
                if not (record.is_shared and health.condition is Condition.LOADING and not health.detail):
                    self._changed()
            planner.lost(record.name, f"model {record.spec.model!r}: its actor does not have it", now())
            self._changed()
        except _SILENT_ERRORS as error:
            self._note_death(actor, error)

    def _note_death(self, actor: _Actor, error: Exception) -> None:
        if not actor.is_lost:
            actor.is_lost = True
            self._forget(actor)
            spawn(self._explain_death(actor, describe_death(error, actor.node_id)))

    async def _explain_death(self, actor: _Actor, rays_cause: str) -> None:
        planner, records = self._planner.instances, list(actor.records.values())
        for record in records:
            planner.withdraw(record.name)
        self._changed()
        found = await run_on(actor.node_id, take_record, actor.pid, list(actor.records)) if actor.pid else None
        busy = [name for name, death in (found or {}).items() if death.requests or death.was_loading]
        for record in records:
            death = found[record.name] if found else None
            fault = deaths.explain(death, rays_cause, *self._time_limit(record, death))
            if record.is_shared and actor.pid:
                is_suspect = fault.by_model and record.name in busy
                fault = fault if is_suspect and len(busy) == 1 else deaths.among_others(death, rays_cause)
                planner.displaced(record.name, fault, now(), is_suspect=is_suspect)
            else:
                planner.died(record.name, fault, now())
        self._changed()

    def _time_limit(self, record: InstanceRecord, death: Death | None) -> tuple[float, str]:
        if death and death.was_loading:
            return SHARED_LOAD_S, "for a load in a shared process"
        version = self._planner.state.find_version(record.spec.model, record.spec.revision)
        if version and (own_s := ModelOptions.of(version.revision.parsed_config()).max_execution_secs):
            return own_s, "shoal.max_execution_secs"
        return self._planner.settings.max_execution_secs, "--max-execution-secs"

    async def _keep_pinging(self, actor: _Actor) -> None:
        await asyncio.sleep(_PING_EVERY_S if actor.is_starting else 0)
        while True:
            actor.ping_due.clear()
            try:
                await self._ping(actor)
            except _SILENT_ERRORS as error:
                if not actor.records:  # Otherwise a pending call reports its death.
                    self._note_death(actor, error)
            await asyncio.sleep(_PING_EVERY_S)
            if not actor.is_starting:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(actor.ping_due.wait(), _IDLE_PING_EVERY_S - _PING_EVERY_S)

    async def _ping(self, actor: _Actor) -> None:
        patience_s = _UNRESPONSIVE_WHILE_STARTING_S if actor.is_starting else _UNRESPONSIVE_S
        call = asyncio.wrap_future(actor.handle.ping.remote(pack(self._planner.state.live_settings.logs)).future())
        try:
            while not (await asyncio.wait([call], timeout=patience_s))[0]:
                patience_s = _UNRESPONSIVE_WHILE_STARTING_S
                if not (node := actor.node_id or next((record.node_id for record in actor.records.values()), "")):
                    continue
                probe = spawn(is_running(node, pid := actor.pid))
                await asyncio.wait([call, probe], return_when=asyncio.FIRST_COMPLETED)
                # An instance that has only now reported its process was probed without one.
                if not call.done() and pid == actor.pid and not (running := probe.result()):
                    self._note_silence(actor, node_answers=running is not None)
            self._measured(actor, call.result())
        finally:
            call.cancel()

    def _note_silence(self, actor: _Actor, *, node_answers: bool) -> None:
        if actor.pid:
            actor.kind = None
        for record in actor.records.values():
            record.pid = actor.pid
            self._planner.instances.unresponsive(record.name, now(), node_answers=node_answers)
        self._changed()

    def _measured(self, actor: _Actor, packed: bytes) -> None:
        if actor.node_id and not actor.is_lost:
            self._memory.measured(actor.name, actor.node_id, unpack(packed, ProcessMemory, "the instance"))
            for record in actor.records.values():
                if not record.is_shared and record.phase is Lifecycle.READY:
                    self._memory.grew(record)

    async def _stop(self, name: str, actor: _Actor | None) -> None:
        """A shared process whose instance does not stop is killed, and its other instances start again."""
        record = self._planner.state.instances.get(name)
        if not (actor and await self._unload(actor, actor.records[name]) and actor.kind):
            if actor:
                self._forget(actor)
            with contextlib.suppress(RayError):
                await asyncio.to_thread(kill_actor, self._server, (record and record.actor) or name)
        if actor:
            del actor.records[name]
        self._planner.instances.gone(name)
        self._changed()

    async def _unload(self, actor: _Actor, record: InstanceRecord) -> bool:
        if actor.is_lost or not (actor.kind if record.is_shared else record.address):
            return False
        timeout_s = _UNLOAD_TIMEOUT_S + (0 if record.address else SHARED_LOAD_S)
        try:
            self._measured(actor, await asyncio.wait_for(actor.handle.stop.remote(record.name), timeout_s))
        except RayTaskError as error:
            _log.warning("instance %s failed to unload: %r", record.spec.name, error.cause)
            return False
        except (TimeoutError, RayError):
            return False
        return True


def _runtime_env_of(version: ModelVersion) -> dict[str, Any]:
    return ModelOptions.of(version.revision.parsed_config()).runtime_env


def _options_for(record: InstanceRecord, version: ModelVersion) -> dict[str, Any]:
    policy, runtime_env = record.spec.policy, _runtime_env_of(version)
    amounts = placement.reservations(policy)
    options: dict[str, Any] = {
        "num_cpus": amounts.pop("CPU", 0),
        "num_gpus": amounts.pop("GPU", 0),
        "memory": amounts.pop("memory", None),
        "resources": amounts,
        "label_selector": placement.label_selector(policy),
        "runtime_env": with_main_thread(runtime_env) if version.backend == "python" else runtime_env or None,
    }
    if record.node_id and placement.reservations(policy):
        # Other actors may take the resources first, and then Ray chooses another node.
        options["scheduling_strategy"] = on_node(record.node_id, strictly=False)
    elif record.node_id:
        options["label_selector"] = {"ray.io/node-id": record.node_id}
    return options


def describe_death(error: Exception, node_id: str) -> str:
    if "low on memory" in str(error):
        return "its node was running low on memory"
    cause = str(error).strip().splitlines()[-1].partition(" Some common causes")[0]
    # The constructor runs none of the model's code, so it fails only if the node's own Shoal cannot run it.
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        node = f"node {node_id}" if node_id else "its node"
        return f"{cause}; check that {node} has the controller's release of Shoal (format version {FORMAT_VERSION})"
    return cause
