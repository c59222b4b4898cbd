"""The entrance to the data plane, through which every protocol finds a model and submits a request."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import msgspec

from shoal_cluster.backends.calls import refused_call
from shoal_cluster.config.ensemble import EnsembleStep
from shoal_cluster.config.spec import Capacity, ModelSpec
from shoal_cluster.core.errors import (
    Applied,
    Code,
    InvalidRequest,
    NotFound,
    ShoalError,
    Unavailable,
    Unsupported,
)
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import NOT_CURRENT, VOID, Failure, KeyOrigin, Request, Response, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tenant_file import TenantRules
from shoal_cluster.core.tenants import name_of
from shoal_cluster.core.trace import Trace
from shoal_cluster.routing.admission import NO_PLAN, Admitted, ModelPlan, labels_of, make_plans
from shoal_cluster.routing.cached_answers import CachedAnswers
from shoal_cluster.routing.journaled import Journaled
from shoal_cluster.routing.scope import Asker, Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.routing.tenancy import Meter, TenantGate, demand_of
from shoal_cluster.runtime.actors import CONTROLLER, find_actor
from shoal_cluster.runtime.subscription import Subscription
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.queue import Entry
from shoal_cluster.scheduling.routing_table import FOR_A_CALLER, Report, RevisionInfo, RoutingTable
from shoal_cluster.scheduling.statistics import Counts, Statistics
from shoal_cluster.scheduling.turns import Turns
from shoal_cluster.scheduling.vigil import Vigil
from shoal_cluster.sequences.answers import REPLANNED, TRUSTED_PART, UNVERIFIED
from shoal_cluster.sequences.tether import Tether, TetheredRun

Export: TypeAlias = Callable[[Result], None]
Sample: TypeAlias = Callable[[str, Request], Export | None]

_UNREAD_S = 1
_MAX_NAME = 255
_MAX_TURNS = 10_000
_STOPPING = Failure(Code.UNAVAILABLE, "Server is stopping")


class Gateway:
    """Serves the models of the latest routing table. It needs the controller only to hear of changes."""

    def __init__(
        self, settings: Settings, role: str, find_controller: Callable[[], Any], *, is_driver: bool = False
    ) -> None:
        """`is_driver` says that its clients end with this process."""
        self.settings = settings
        self.stopping = False
        self.sample: Sample | None = None
        """Decides whether to trace a client's request, and if so returns the function that exports the trace."""
        self.statistics: Statistics = {}
        """The counts of this process alone."""
        self.budget = MemoryBudget(settings.max_queue_bytes, settings.max_reply_bytes)
        self.budget.on_excess = lambda: asyncio.get_running_loop().call_soon(self.budget.trim, monotonic())
        self._cache = CachedAnswers(size, self.resolve) if (size := settings.response_cache_byte_size) else None
        self._serves_a_model = role == "caller" and not is_driver
        self._table = RoutingTable()
        self._revisions: dict[str, ServedModel] = {}
        self._replaced_streamers: list[ServedModel] = []
        self._plans: dict[str, ModelPlan] = {}
        self._once_called: set[str] = set()
        """The models that had a revision with `Reach.CALLS`. A request may outlive the member that stepped for it."""
        self._turns: dict[tuple[str, str], Turns] = {}
        """By model and by tenant, as each tenant has correlation IDs of its own."""
        self.gates: list[TenantGate] = []
        self._vigil = Vigil(settings.retry_window_secs / 2, _UNREAD_S if role == "router" else 0)
        self._pulse: Ticker | None = None
        self.subscription = Subscription(role, find_controller, self._apply, self._report)
        need_journal = partial(self.subscription.call, "need_journal")
        self.journaled = Journaled(
            self.subscription.name,
            settings,
            self.budget,
            self.statistics,
            need_journal,
            self.reach_of,
            is_driver=is_driver,
        )

    def admit_tenants(self, tenants: Iterable[TenantRules]) -> None:
        self.gates = [TenantGate(rules, lambda: self.subscription.demand_elsewhere) for rules in tenants]

    async def catch_up(self) -> None:
        """Returns when the routing table reflects every load that has returned."""
        serial = await self.subscription.call("serial")
        while self.subscription.routing_table.serial < serial:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        """Fails the unanswered requests, and stops every link, timer and task."""
        for turns in self._turns.values():
            turns.close(_STOPPING)
        for served in self._revisions.values():
            served.close(_STOPPING)
        self.journaled.close(_STOPPING)
        if self._pulse:
            self._pulse.stop()
        await self.subscription.close()

    def resolve(self, model: str, version: str = "") -> ServedModel:
        """Finds a version of a model, or else its highest version that is ready. Raises NotFound or Unavailable."""
        if served := self.plan(model).find(version):
            return served
        raise self._not_served(model, version)

    def plan(self, model: str) -> ModelPlan:
        """Any thread may call it."""
        return self._plans.get(model, NO_PLAN)

    def reach_of(self, model: str) -> Reach:
        plan = self.plan(model)
        reach = plan.reach | Reach.CALLS if model in self._once_called else plan.reach
        return reach if plan.versions else reach | Reach.UNTRIED  # It may have sequences, and come back.

    def by_weight(self, served: ServedModel, key: object = None) -> ServedModel:
        """Returns the version for a request that names none. `served` is the one that `resolve` gave."""
        return self.plan(served.spec.name).by_weight(served, key)

    def renewed(self, served: ServedModel) -> ServedModel:
        """Returns the same revision, or the one that has replaced it since it was resolved."""
        if served.info.current and served.revision in self._revisions:
            return served
        return self.plan(served.spec.name).versions.get(str(served.spec.version)) or self.resolve(served.spec.name)

    def resolve_label(self, model: str, label: str) -> ServedModel:
        self.resolve(model)
        for served in self.plan(model).versions.values():
            if label in served.info.version_labels:
                return served
        raise InvalidRequest(f"model {model!r} has no version with the label {label!r}")

    def with_content(self, model: str, content: str) -> ServedModel | None:
        """Finds the revision that the journal knows by this name."""
        matching = (s for s in self.plan(model).revisions.values() if content in (s.info.content, s.revision))
        return max(matching, key=lambda served: served.info.current, default=None)

    def submit(self, served: ServedModel, request: Request, reply: Reply, deadline: float, scope: Scope) -> None:
        """Validates and queues a request.

        Raises ShoalError if the request is wrong. Otherwise `reply` gets the results, perhaps before this returns.
        """
        if request.tenant and request.tenant.priority:
            request.priority = served.limited_priority(request.priority, request.tenant.priority)
        if scope.tether:
            self._submit_tethered(scope.tether, served, request, reply, deadline, scope)
            return
        plan = self._plans.get(served.spec.name, NO_PLAN)
        if request.key_origin is KeyOrigin.MINTED:
            # It is a pipeline's call without a lease, which would tell it of other runs.
            if plan.leads_to_sequences:
                reply.is_fresh = partial(self._vigil.has_watched_since, monotonic())
        elif plan.leads_to_sequences and (request.has_client_key or (request.start and request.number is not None)):
            self._doubt_if_unread(request)
        # A stream keeps its gaps on any model, because the next release of that may lead to a sequence.
        if request.sequence_id and (plan.leads_to_sequences or scope.stream is not None) and not scope.in_ensemble:
            self._submit_in_turn(served, request, reply, deadline, scope)
        else:
            self._admit(plan, served, request, reply, deadline, scope)

    def _submit_tethered(
        self, tether: Tether, served: ServedModel, request: Request, reply: Reply, deadline: float, scope: Scope
    ) -> None:
        model, scope = served.spec.name, msgspec.structs.replace(scope, tether=None)
        reply.outer = TetheredRun(tether=tether)
        self._vigil.watch(reply, monotonic())
        table = self.subscription.routing_table
        # After a release, a first run that is late could derive other keys than the run that has replaced it.
        may_meet_other_runs = tether.has_strayed or not tether.is_first_run or model in table.replanned
        if not (may_meet_other_runs and (journal := self.journaled.client_of(tether.model))):
            self.submit(served, request, reply, deadline, scope)
            return

        def checked(failure: Failure | None) -> None:
            since = None if tether.is_first_run else request.doubted_since
            if failure:
                reply.send(failure)
            elif since is not None and monotonic() > since + self.settings.retry_window_secs * TRUSTED_PART:
                reply.send(UNVERIFIED.marked(Applied.UNKNOWN))  # The first run's mark may have expired.
            elif not reply.done:
                try:
                    self.submit(self.renewed(served), request, reply, deadline, scope)
                except ShoalError as error:
                    reply.send(refused_call(model, Failure.of(error)))

        tether.check(journal, checked)

    def _doubt_if_unread(self, request: Request) -> None:
        """A repeat has only half the window, which a pause and later waits may use up together."""
        if (since := self._vigil.unread_since(monotonic())) is not None:
            request.doubt(since - self.settings.retry_window_secs / 4)

    def _submit_in_turn(
        self, served: ServedModel, request: Request, reply: Reply, deadline: float, scope: Scope
    ) -> None:
        table, version = self.subscription.routing_table, str(served.spec.version) if scope.pinned else ""

        def start(turn: Reply) -> None:
            latest = served
            if table is not self.subscription.routing_table:
                latest = self.resolve(served.spec.name, version)
            waited = msgspec.structs.replace(scope, waiting_since=now)
            self._admit(self.plan(served.spec.name), latest, request, turn, deadline, waited)

        now = monotonic()
        waiting = Entry(1, None, served.level_of(request), now, 0, deadline)
        turns, keeps_order = self._turns_of(served.spec.name, request), self.plan(served.spec.name).keeps_order
        read_key = None
        if request.has_client_key:
            read_key = partial(self.journaled[served.spec.name].doubt_if_known, request, scope)
        turns.submit(
            request, reply, version, scope.stream, start, waiting, now, keeps_order=keeps_order, read_key=read_key
        )

    def step_missed(self, model: str, version: str, request: Request, stream: Hashable, failure: Failure) -> None:
        """Keeps a stream's later steps from running without one that its protocol or `submit` has refused."""
        # A model that is not loaded may yet lead to a sequence that is open.
        may_load = len(model) <= _MAX_NAME and len(self._turns) < _MAX_TURNS
        if request.sequence_id and (
            model in self._plans or (model, name_of(request.tenant)) in self._turns or may_load
        ):
            self._turns_of(model, request).missed(request, version[:_MAX_NAME], stream, failure)

    def stream_ended(self, stream: Hashable) -> None:
        for turns in self._turns.values():
            turns.gaps.forget(stream)

    def _turns_of(self, model: str, request: Request) -> Turns:
        if (turns := self._turns.get(key := (model, name_of(request.tenant)))) is None:
            self._keep_vigil()
            ticker = Ticker(lambda now: self._turns[key].advance(now))
            turns = self._turns[key] = Turns(model, self.budget.for_model(model), ticker.wake, self._vigil)
        return turns

    def _admit(
        self, plan: ModelPlan, served: ServedModel, request: Request, reply: Reply, deadline: float, scope: Scope
    ) -> None:
        """Gives a request to whatever serves its kind: the journal's users, the cache or the revision's scheduler."""
        is_minted_rerun = request.doubted_since is not None and request.key_origin is KeyOrigin.MINTED
        if is_minted_rerun and served.spec.name in self.subscription.routing_table.replanned:
            raise REPLANNED.to_error()
        try:
            served, batching = plan.admit(served, request, scope)
        except ShoalError:
            if request.tenant:
                served.counts.of_tenant(request.tenant.name).failures += 1
            raise
        if request.tenant:
            reply.meter = Meter(served.counts.of_tenant(request.tenant.name), served.spec, request)
        export = self.sample(served.spec.name, request) if self.sample and not scope.in_ensemble else None
        if trace := request.trace:
            trace.model, trace.version, trace.queued = served.spec.name, served.spec.version, time.time()
            reply.on_final = partial(_finish_trace, trace, export)
        if request.barred and served.spec.stateful:
            reply.send(VOID)
        elif request.sequence_id or request.is_repeatable:
            self.journaled.submit(Admitted(served, request, batching, reply, deadline, scope, plan))
        elif not (self._cache and served.spec.is_cached and self._cache.answer(served, request, reply)):
            served.submit(request, batching, reply, deadline)

    async def results(
        self, served: ServedModel, request: Request, deadline: float, scope: Scope, sender: Hashable = None
    ) -> AsyncGenerator[Result, None]:
        """Submits a request and yields its results. Closing the generator early cancels the request."""
        results: asyncio.Queue[Result] = asyncio.Queue()
        reply = CallbackReply(results.put_nowait, sender=sender, lot=scope.lot)
        self.submit(served, request, reply, deadline, scope)
        try:
            while not (reply.done and results.empty()):
                yield await results.get()
        finally:
            reply.cancel()

    async def responses(
        self, served: ServedModel, request: Request, deadline: float, scope: Scope, asker: Asker | None = None
    ) -> AsyncGenerator[Response, None]:
        """Does what `results` does, but raises a failure."""
        before: Applied | None = None
        results = self.results(served, request, deadline, scope, asker.sender if asker else None)
        async with contextlib.aclosing(results):
            async for result in results:
                if asker:
                    before = asker.applied if before is None else before
                    asker.applied = _applied_after(before, result)
                if isinstance(result, Failure):
                    raise result.to_error()
                yield result

    async def infer(
        self, served: ServedModel, request: Request, deadline: float, scope: Scope, asker: Asker | None = None
    ) -> Response:
        require_one_response(served.spec)
        (response,) = [response async for response in self.responses(served, request, deadline, scope, asker)]
        return response

    def capacity_of(self, model: str, version: str) -> Capacity:
        spec = (served := self.resolve(model, version)).spec
        members = (self.capacity_of(step.model, step.version).instances for step in served.steps)
        return Capacity(
            spec.max_batch_size,
            max([1, len(served.info.instances.keys() - served.info.draining), *members]),
            not (spec.stateful or spec.decoupled),
            spec.inputs,
            spec.outputs,
        )

    def models(self) -> list[str]:
        return sorted(model for model, plan in self._plans.items() if plan.versions)

    def versions(self, model: str) -> list[str]:
        return sorted(self.plan(model).versions, key=int)

    def is_ready(self) -> bool:
        if self.stopping or not self.settings.strict_readiness:
            return not self.stopping
        current = (served for plan in self._plans.values() for served in plan.versions.values())
        return not self.subscription.routing_table.failed and all(map(self._is_sound, current))

    def _is_sound(self, served: ServedModel) -> bool:
        """A wake that has failed does not count, or any client could make the server unready by asking for it."""
        lacks_journal = served.spec.stateful and served.journal_error
        if served.ready or served.is_candidate or (served.info.can_sleep and not lacks_journal):
            return True
        members = [self.plan(step.model).find(step.version) for step in served.steps]
        return bool(members) and all(member and self._is_sound(member) for member in members)

    def model_is_ready(self, model: str, version: str = "") -> bool:
        try:
            return self.resolve(model, version).ready
        except ShoalError:
            return False

    def _not_served(self, model: str, version: str) -> ShoalError:
        entries = [entry for entry in self.subscription.routing_table.index if entry.name == model]
        if not entries:
            return NotFound(f"Request for unknown model: {model!r} is not found")
        if not version:
            return NotFound(f"Request for unknown model: {model!r} has no available versions")
        if any(entry.version == version for entry in entries):
            return Unavailable(f"Request for unknown model: {model!r} version {version} is not at ready state")
        return NotFound(f"Request for unknown model: {model!r} version {version!r} is not found")

    def _apply(self, table: RoutingTable) -> None:
        """Looks only at what has changed, unless a revision has come or gone, or has another share of the traffic."""
        before, self._table = self._table, table
        changed = {key: info for key, info in table.revisions.items() if before.revisions.get(key) is not info}
        gone = [self._revisions.pop(key) for key in before.revisions.keys() - table.revisions.keys()]
        for served in gone:
            if Reach.CALLS in served.reach:
                self._once_called.add(served.spec.name)
            served.close(Failure(Code.UNAVAILABLE, f"model {served.spec.name!r} was replaced or unloaded; try again"))
        apply_log_settings(table.live_settings.logs)
        self.journaled.update(table, [*changed.values(), *(served.info for served in gone)])
        is_reshaped = bool(gone)
        for key, info in changed.items():
            if known := self._revisions.get(key):
                is_reshaped |= known.is_reshaped_by(info)
                known.update(info)
            else:
                self._revisions[key], is_reshaped = self._serve(key, info), True
        for key in changed if table.journal_error == before.journal_error else table.revisions:
            self._revisions[key].journal_error = table.journal_error
        if is_reshaped:
            self._replan(table)
        for old in self._replaced_streamers:
            old.hand_over(self.plan(old.spec.name).successor_of)

    def _serve(self, revision: str, info: RevisionInfo) -> ServedModel:
        counts = self.statistics.setdefault(info.model, {}).setdefault(info.version, Counts())
        account, members, wake = self.budget.for_model(info.model), _Members(self), partial(self._wake, info.model)
        return ServedModel(revision, info, counts, self.settings, account, members, self.journaled.client_of, wake)

    async def _wake(self, model: str, revision: str, priority: int) -> None:
        await self.subscription.call("wake", model, revision, FOR_A_CALLER if self._serves_a_model else priority)

    def _replan(self, table: RoutingTable) -> None:
        if self._cache:
            self._cache.update(table)
        self._plans = make_plans(self._revisions.values())
        self._find_labels()
        self._replaced_streamers = [s for s in self._revisions.values() if s.spec.decoupled and not s.info.current]
        if any(plan.leads_to_sequences for plan in self._plans.values()):
            self._keep_vigil()

    def _keep_vigil(self) -> None:
        """Without its pulse, the vigil would take a quiet time for a pause."""
        if not self._pulse:
            self._pulse = Ticker(self._vigil.pulse)
            self._pulse.wake()

    def _find_labels(self) -> None:
        current: dict[str, list[ServedModel]] = {}
        for served in (served for served in self._revisions.values() if served.info.current):
            current.setdefault(served.spec.name, []).append(served)
        for served in (served for revisions in current.values() for served in revisions):
            if served.info.labels or served.spec.is_ensemble:
                served.spec.labels = labels_of(served, current)

    def _report(self) -> Report:
        fallbacks: dict[str, str] = {}
        report = Report(statistics=self.statistics, about={"ray_fallbacks": fallbacks})
        report.demand = demand_of(self.gates, monotonic())
        for served in [served for served in self._revisions.values() if served.has_news()]:
            fallbacks |= served.links.fallbacks()
            served.report(report)
        self.journaled.report(report)
        for (model, _), turns in self._turns.items():
            if turns.depths and self.plan(model).versions:
                revision = self.resolve(model).revision
                report.queues[revision] = dict(Counter(report.queues.get(revision)) + Counter(turns.depths))
        return report


async def open_gateway(settings: Settings, *, is_driver: bool = False) -> Gateway:
    """Opens a gateway in a process that is not a router: a driver script, or an instance whose model calls others."""
    gateway = Gateway(settings, "caller", partial(find_actor, settings.name, CONTROLLER), is_driver=is_driver)
    try:
        await gateway.catch_up()
    except BaseException:
        await gateway.close()
        raise
    return gateway


def require_one_response(spec: ModelSpec, caller: str = "this call") -> None:
    if spec.decoupled:
        raise Unsupported(
            f"{caller} doesn't support models with decoupled transaction policy, such as {spec.name!r}; "
            "use a gRPC stream or generate_stream"
        )


class _Members:
    """Gives ensembles the models of their steps, through a gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def spec_of(self, step: EnsembleStep) -> ModelSpec:
        return self._gateway.resolve(step.model, step.version).spec

    def is_ready(self, step: EnsembleStep) -> bool:
        return self._gateway.model_is_ready(step.model, step.version)

    def could_step(self, step: EnsembleStep) -> bool:
        return self._gateway.plan(step.model).leads_to_sequences

    def reach_of(self, step: EnsembleStep) -> Reach:
        return self._gateway.reach_of(step.model)

    def submit_step(self, step: EnsembleStep, request: Request, reply: Reply, deadline: float) -> None:
        if self.could_step(step) and not reply.is_current(monotonic()):
            raise NOT_CURRENT.to_error()
        served = self._gateway.resolve(step.model, step.version)
        scope = Scope(bool(step.version), in_ensemble=True, lot=reply.find_lot())
        self._gateway.submit(served, request, reply, deadline, scope)


def _applied_after(before: Applied, result: Result) -> Applied:
    """A call of several requests is applied in part if one of them is and another is not."""
    if isinstance(result, Failure) and result.applied is Applied.NO:
        return Applied.UNKNOWN if before else Applied.NO
    return max(before, result.applied)


def _finish_trace(trace: Trace, export: Export | None, result: Result) -> None:
    if isinstance(result, Response):
        result.trace = result.trace or trace
        result.trace.finished = time.time()
    if export:
        export(result)
