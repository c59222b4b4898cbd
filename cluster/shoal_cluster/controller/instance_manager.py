"""Starts, watches and stops the actors of instances."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller import placement
from shoal_cluster.controller.checkpoint import Checkpoint
from shoal_cluster.controller.nodes import is_running
from shoal_cluster.controller.placement import Node
from shoal_cluster.controller.reconcile import Backoff, Member, State
from shoal_cluster.core.address import Address
from shoal_cluster.instance.actor import REPORT_EVERY_S, Instance
from shoal_cluster.instance.spec import Condition, Health, InstanceSpec
from shoal_cluster.repository.revision import Revision
from shoal_cluster.routing.model_caller import ModelCaller
from shoal_cluster.runtime.actors import find_actor, kill_actor, start_actor
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ray_internals import on_node

_UNRESPONSIVE_S = REPORT_EVERY_S + 3
_UNLOAD_TIMEOUT_S = 10
_SUSPECTED_S = 70  # Ray takes up to this long to call a silent node dead.
_log = logging.getLogger(__name__)


class InstanceManager:
    def __init__(self, state: Checkpoint, changed: Callable[[], None]) -> None:
        self._state = state
        self._server = state.deployment.settings.name
        self._changed = changed
        self._controller = ray.get_runtime_context().current_actor
        self._actors: dict[str, Any] = {}
        self._watchers: dict[str, asyncio.Task[Any]] = {}
        self._nodes: Sequence[Node] = []
        self._suspected_until: dict[str, float] = {}
        self.backoff = Backoff()
        self.addresses: dict[str, Address] = {}
        self.failures: dict[InstanceSpec, str] = {}
        """Why a seat's latest actor did not become ready."""

    async def adopt(self) -> None:
        """Takes over from an earlier controller. No routes may be published before this returns."""
        for member in list(self._state.members.values()):
            actor = await asyncio.to_thread(find_actor, self._server, member.name)
            if actor is None:
                del self._state.members[member.name]
            elif member.state is State.STOPPING:
                self.stop(member)
            else:
                self._follow(member, actor)
                if member.state is not State.STARTING:
                    self.addresses[member.name] = Address(member.name, member.node_id, member.socket_path, member.pid)

    def enlist(self, seat: InstanceSpec) -> None:
        """Records a member. Its actor starts with `launch`, once the record is safe."""
        node = self._choose(seat)
        name = f"{seat.name}/{seat.version}/{uuid.uuid4().hex[:8]}"
        self._state.members[name] = Member(name, seat, time.time(), node_id=node.id if node else "")

    def keep_only(self, seats: Collection[InstanceSpec]) -> None:
        self.backoff.keep_only(seats)
        self.failures = {seat: reason for seat, reason in self.failures.items() if seat in seats}

    def review(self, nodes: Sequence[Node]) -> None:
        """Looks after members that have no node yet, or whose node is leaving."""
        self._nodes = nodes
        self._suspected_until = {node: until for node, until in self._suspected_until.items() if until > time.time()}
        staying = {node.id for node in nodes if not node.draining}
        for member in list(self._state.members.values()):
            if member.node_id and member.node_id not in staying:
                member.unwanted = True
            elif member.state is State.STARTING and not member.node_id:
                self._review_unplaced(member)

    async def launch(self, revisions: dict[str, Revision]) -> None:
        for member in list(self._state.members.values()):
            if member.state is State.STARTING and member.name not in self._actors:
                revision = revisions.get(member.seat.revision)
                if revision and (member.node_id or not placement.names_a_device(member.seat)):
                    try:
                        self._follow(member, await asyncio.to_thread(self._start_actor, member, revision))
                    except (ValueError, TypeError, RayError) as error:  # Ray checks labels and runtime_env here.
                        self._lose(member, f"model {member.seat.model!r}: Ray cannot start it: {error}")

    def stop(self, member: Member) -> None:
        member.state = State.STOPPING
        self.addresses.pop(member.name, None)
        if watcher := self._watchers.pop(member.name, None):
            watcher.cancel()
        spawn(self._stop(member, self._actors.pop(member.name, None)))

    def _placed(self) -> list[Member]:
        return [member for member in self._state.members.values() if member.node_id]

    def _review_unplaced(self, member: Member) -> None:
        if node := self._choose(member.seat):
            member.node_id, member.detail = node.id, ""
            return
        detail = placement.explain(member.seat, self._nodes, self._placed())
        if time.time() > member.since + self._state.deployment.settings.placement_timeout_secs:
            self._lose(member, f"model {member.seat.model!r}: {detail}; add such a node or change the policy")
        elif detail != member.detail:
            member.detail = detail
            _log.warning("model %r is waiting: %s", member.seat.model, detail)

    def _start_actor(self, member: Member, revision: Revision) -> Any:
        seat = member.seat
        amounts = placement.reservations(seat)
        options: dict[str, Any] = {
            "num_cpus": amounts.pop("CPU", 0),
            "num_gpus": amounts.pop("GPU", 0),
            "memory": amounts.pop("memory", None),
            "resources": amounts,
            "label_selector": placement.label_selector(seat),
            "runtime_env": ModelOptions.of(revision.parsed_config()).runtime_env or None,
        }
        if member.node_id and placement.reservations(seat):
            # Others may take the room first, and then Ray finds some elsewhere.
            options["scheduling_strategy"] = on_node(member.node_id, strictly=False)
        elif member.node_id:
            options["label_selector"] = {"ray.io/node-id": member.node_id}
        arguments = (seat, revision, self._state.deployment.settings, self._controller, ModelCaller)
        return start_actor(Instance, self._server, member.name, *arguments, **options)

    def _follow(self, member: Member, actor: Any) -> None:
        self._actors[member.name] = actor
        self._watchers[member.name] = spawn(self._watch(member, actor))

    async def _watch(self, member: Member, actor: Any) -> None:
        seen = 0
        while member.state is not State.STOPPING:
            call = asyncio.wrap_future(actor.watch.remote(seen, self._state.live_settings.logs).future())
            try:
                while not (await asyncio.wait([call], timeout=_UNRESPONSIVE_S))[0]:
                    await self._look_into_silence(member, call)
                health: Health = call.result()
            except RayError as error:
                cause = str(error).strip().splitlines()[-1].partition(" Some common causes")[0]
                self._lose(member, f"model {member.seat.model!r}: instance {member.seat.name} died: {cause}")
                return
            finally:
                call.cancel()
            if health.number != seen:
                seen = health.number
                self._observe(member, health)

    async def _look_into_silence(self, member: Member, call: asyncio.Future[Health]) -> None:
        if not member.node_id:
            return
        probe = spawn(is_running(member.node_id, member.pid))
        await asyncio.wait([call, probe], return_when=asyncio.FIRST_COMPLETED)
        if call.done() or (running := probe.result()):
            return
        if running is None:
            self._suspected_until[member.node_id] = time.time() + _SUSPECTED_S
        if running is None and member.state is State.STARTING:
            # Its node may just be busy, which is no fault of the model: the load goes on, in a better place if any.
            if self._choose(member.seat, only_trusted=True):
                self.stop(member)
                self._changed()
        elif member.pid:
            self._lose(member, f"model {member.seat.model!r}: instance {member.seat.name} has stopped answering")

    def _choose(self, seat: InstanceSpec, *, only_trusted: bool = False) -> Node | None:
        trusted = [node for node in self._nodes if node.id not in self._suspected_until]
        choice = placement.choose_node(seat, trusted, self._placed())
        return choice if choice or only_trusted else placement.choose_node(seat, self._nodes, self._placed())

    def _observe(self, member: Member, health: Health) -> None:
        member.node_id, member.pid, member.detail = health.node_id, health.pid, health.detail
        if health.condition is Condition.FAILED:
            self._lose(member, health.detail)
        elif health.address and health.loaded:
            self.addresses[member.name] = health.address
            self._state.catalog.loaded[member.seat.revision] = health.loaded
            if member.state is State.STARTING:
                self.failures.pop(member.seat, None)
                member.state, member.since, member.socket_path = (State.READY, time.time(), health.address.socket_path)
            if health.condition is Condition.AILING and not member.unwanted:
                # What it has reserved may be what its successor needs.
                self._replace(member, health.detail, at_once=bool(placement.reservations(member.seat)))
        elif health.detail:
            _log.info("instance %s: %s", member.seat.name, health.detail)
        self._changed()

    def _replace(self, member: Member, reason: str, *, at_once: bool) -> None:
        _log.warning("replacing instance %s: %s", member.seat.name, reason)
        member.unwanted, member.detail = True, reason
        self._count_fault(member)
        if at_once and member.state is State.READY:
            member.state, member.drain_serial = State.DRAINING, self._state.serial
        self._changed()

    def _lose(self, member: Member, reason: str) -> None:
        if member.state is State.STARTING:
            self.failures[member.seat] = reason
        if member.state in (State.STARTING, State.READY) and not member.unwanted:
            delay_s = self._count_fault(member)
            if any(member.seat in plan.seats for plan in self._state.catalog.routable()):
                _log.warning("%s; starting another in %g s", reason, delay_s)
        self.stop(member)
        self._changed()

    def _count_fault(self, member: Member) -> float:
        """Returns how long its seat stays empty."""
        restarts, model = self._state.restarts, member.seat.model
        restarts[model] = restarts.get(model, 0) + 1
        return self.backoff.crashed(member, time.time())

    async def _stop(self, member: Member, actor: Any) -> None:
        if actor is not None and member.socket_path:
            try:
                await asyncio.wait_for(actor.stop.remote(), _UNLOAD_TIMEOUT_S)
            except ray.exceptions.RayTaskError as error:
                _log.warning("instance %s failed to unload: %r", member.seat.name, error.cause)
            except (TimeoutError, RayError):
                pass
        with contextlib.suppress(RayError):
            await asyncio.to_thread(kill_actor, self._server, member.name)
        self._state.members.pop(member.name, None)
        self._changed()
