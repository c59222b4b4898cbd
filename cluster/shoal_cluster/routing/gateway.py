"""The one way in for every protocol: find a model, submit a request, ask about the server."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from shoal_cluster.admission import Footprint
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.controller.tallies import Share
from shoal_cluster.errors import Code, InvalidRequest, NotFound, ShoalError, Unavailable, Unsupported
from shoal_cluster.logs import apply_log_settings
from shoal_cluster.pipelines.graph import Step
from shoal_cluster.process import spawn
from shoal_cluster.request import Cancel, Failure, Piece, Reply, Request, Response, Result
from shoal_cluster.routes import IndexEntry, Report, Routes
from shoal_cluster.routing.homes import Homes, Scope
from shoal_cluster.routing.model_route import ModelRoute
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics
from shoal_cluster.settings import Settings
from shoal_cluster.subscription import Subscription
from shoal_cluster.trace import Trace
from shoal_cluster.tuning import Tuning

Follow: TypeAlias = Callable[[str, Request, Reply], Reply]

_CONTROLLER_TIMEOUT_S = 3
_STOPPING = Failure(Code.UNAVAILABLE, "Server is stopping")


class Gateway:
    def __init__(self, settings: Settings, role: str, find_controller: Callable[[], Any]) -> None:
        self.settings = settings
        self.stopping = False
        self.follow: Follow | None = None
        """Sees each request that comes from outside, and may have it traced."""
        self._revisions: dict[str, ModelRoute] = {}
        self._current: dict[str, dict[str, ModelRoute]] = {}
        """By model and version, highest version first."""
        self._counted: Statistics = {}
        self._counted_elsewhere: Statistics = {}
        self.subscription = Subscription(role, find_controller, self._apply, self._report)
        self.homes = Homes(self.subscription.name, self.settings, lambda: spawn(self.subscription.call("need_stores")))

    async def catch_up(self) -> None:
        """Returns when the routes reflect every load that has returned."""
        serial = await self.subscription.call("serial")
        while self.subscription.routes.serial < serial:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        for route in self._revisions.values():
            route.close(_STOPPING)
        await self.subscription.close()

    def resolve(self, model: str, version: str = "") -> ModelRoute:
        versions = self._current.get(model)
        if versions and not version:
            if len(versions) > 1 and (ready := next((r for r in versions.values() if r.ready), None)):
                return ready
            return next(iter(versions.values()))
        if versions and (route := versions.get(version)):
            return route
        if versions and (route := next((r for r in self._retired(model) if str(r.spec.version) == version), None)):
            return route
        raise self._why_not(model, version)

    def resolve_label(self, model: str, label: str) -> ModelRoute:
        self.resolve(model)
        for route in self._current[model].values():
            if label in route.route.version_labels:
                return route
        raise InvalidRequest(f"model {model!r} has no version with the label {label!r}")

    def revision(self, revision: str) -> ModelRoute | None:
        return self._revisions.get(revision)

    def submit(self, route: ModelRoute, request: Request, reply: Reply, deadline: float, scope: Scope) -> Cancel:
        """Raises if the request is wrong. Otherwise `reply` is called, perhaps before this returns."""
        return self._submit(route, request, reply, deadline, scope, self.follow)

    def _submit(
        self, route: ModelRoute, request: Request, reply: Reply, deadline: float, scope: Scope, follow: Follow | None
    ) -> Cancel:
        try:
            route, footprint = self._admit(route, request)
        except InvalidRequest as error:
            route.counts.record_failure(error.code)
            raise
        if follow:
            reply = follow(route.spec.name, request, reply)
        if trace := request.trace:
            trace.model, trace.version, trace.queued = route.spec.name, route.spec.version, time.time()
            reply = partial(_close_trace, trace, reply)
        if route.spec.decoupled:
            reply = partial(_unbundle, reply)
        if route.spec.stateful:
            request.deadline = None if deadline == math.inf else deadline - time.monotonic()
            return self.homes.step(route, request, footprint, reply, scope)
        if request.request_id or scope.session:
            return self.homes.run_once(route, request, footprint, reply, scope, deadline)
        return route.submit(request, footprint, reply, deadline)

    async def responses(
        self, route: ModelRoute, request: Request, deadline: float, scope: Scope
    ) -> AsyncGenerator[Response, None]:
        """`submit` for a coroutine. Closing it early cancels the request."""
        results: asyncio.Queue[Result] = asyncio.Queue()
        cancel, ended = self.submit(route, request, results.put_nowait, deadline, scope), False
        try:
            while not ended:
                ended = not isinstance(result := await results.get(), Piece)
                if isinstance(result, Failure):
                    raise result.to_error()
                yield result
        finally:
            if not ended:
                cancel()

    async def infer(self, route: ModelRoute, request: Request, deadline: float, scope: Scope) -> Response:
        require_one_response(route.spec)
        (response,) = [response async for response in self.responses(route, request, deadline, scope)]
        return response

    def versions(self, model: str) -> list[str]:
        return list(reversed(self._current.get(model, {})))

    def is_ready(self) -> bool:
        if self.stopping or not self.settings.strict_readiness:
            return not self.stopping
        routes = (route for versions in self._current.values() for route in versions.values())
        return not self.subscription.routes.failed and all(route.ready for route in routes)

    def model_is_ready(self, model: str, version: str = "") -> bool:
        try:
            return self.resolve(model, version).ready
        except ShoalError:
            return False

    async def statistics(self, model: str = "", version: str = "") -> list[tuple[str, int, Counts]]:
        """Of the whole cluster. While the controller is down, other routers' counts stand still."""
        if model:
            self.resolve(model, version)
        with contextlib.suppress(Unavailable):
            self._counted_elsewhere = await self._ask("statistics", self.subscription.name)
        total = add_statistics(add_statistics({}, self._counted), self._counted_elsewhere)
        return [
            (name, int(number), total[name][int(number)])
            for name in sorted(self._current)
            for number in self.versions(name)
            if model in ("", name) and version in ("", number)
        ]

    async def index(self, *, only_ready: bool = False) -> list[IndexEntry]:
        entries = self.subscription.routes.index
        with contextlib.suppress(Unavailable):
            entries = await self._ask("index")
        return [entry for entry in entries if entry.state == "READY" or not only_ready]

    async def load(self, model: str, config: str | None = None) -> None:
        await self.subscription.call("load", model, config)

    async def load_upload(self, model: str, config: str, files: dict[str, bytes]) -> None:
        await self.subscription.call("load_upload", model, config, files)

    async def unload(self, model: str, *, dependents: bool = False) -> None:
        await self.subscription.call("unload", model, dependents)

    async def replace_list(self, config: bytes) -> None:
        await self.subscription.call("replace_list", config)

    async def status(self) -> Any:
        return await self._ask("status")

    async def share_of_metrics(self) -> Share:
        about = self.subscription.about
        share: Share = await self._ask("share_of_metrics", about["node"], about.get("metrics", ""))
        return share

    async def tune(self, part: str, model: str, changes: Mapping[str, Any]) -> Tuning:
        tuning: Tuning = (
            await self.subscription.call("tune", part, model, changes) if changes else self.subscription.routes.tuning
        )
        return tuning

    async def stop_server(self) -> None:
        await self._ask("delete_application")

    async def _ask(self, method: str, *arguments: object) -> Any:
        return await self.subscription.call(method, *arguments, timeout_s=_CONTROLLER_TIMEOUT_S)

    def _retired(self, model: str) -> list[ModelRoute]:
        """The revisions that remain for the sake of their open sequences."""
        routes = self._revisions.values()
        return [
            route for route in routes if route.spec.name == model and route.spec.stateful and not route.route.current
        ]

    def _admit(self, route: ModelRoute, request: Request) -> tuple[ModelRoute, Footprint]:
        try:
            return route, route.admission.admit(request)
        except InvalidRequest:
            # The step may belong to a sequence on an earlier revision, whose tensors differ.
            for retired in self._retired(route.spec.name) if request.sequence_id and not request.start else ():
                with contextlib.suppress(InvalidRequest):
                    return retired, retired.admission.admit(request)
            raise

    def _why_not(self, model: str, version: str) -> ShoalError:
        entries = [entry for entry in self.subscription.routes.index if entry.name == model]
        if not entries:
            return NotFound(f"Request for unknown model: {model!r} is not found")
        if not version:
            return NotFound(f"Request for unknown model: {model!r} has no available versions")
        if any(entry.version == version for entry in entries):
            return Unavailable(f"Request for unknown model: {model!r} version {version} is not at ready state")
        return NotFound(f"Request for unknown model: {model!r} version {version!r} is not found")

    def _apply(self, routes: Routes) -> None:
        for revision in self._revisions.keys() - routes.revisions.keys():
            gone = self._revisions.pop(revision)
            gone.close(Failure(Code.UNAVAILABLE, f"model {gone.spec.name!r} was replaced or unloaded; try again"))
        apply_log_settings(routes.tuning.logs)
        self.homes.update(routes)
        self._current = {}
        for revision, route in sorted(routes.revisions.items(), key=lambda item: -item[1].version):
            if revision in self._revisions:
                self._revisions[revision].update(route)
            else:
                counts = self._counted.setdefault(route.model, {}).setdefault(route.version, Counts())
                self._revisions[revision] = ModelRoute(revision, route, counts, self.settings, _Members(self))
            if route.current:
                self._current.setdefault(route.model, {})[str(route.version)] = self._revisions[revision]

    def _report(self) -> Report:
        report = Report(statistics=self._counted)
        for revision, route in self._revisions.items():
            if route.scheduler.unfinished or route.bytes_at_home:
                report.in_use |= {revision, *route.busy_instances()}
                report.queues[revision] = route.scheduler.depths
        return report


def require_one_response(spec: ModelSpec) -> None:
    if spec.decoupled:
        raise Unsupported(
            f"this call doesn't support models with decoupled transaction policy, such as {spec.name!r}; "
            "use a gRPC stream or generate_stream"
        )


class _Members:
    """The models of ensembles' steps, as this gateway serves them."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def spec_of(self, step: Step) -> ModelSpec:
        return self._gateway.resolve(step.model, step.version).spec

    def is_ready(self, step: Step) -> bool:
        return self._gateway.model_is_ready(step.model, step.version)

    def submit_step(self, step: Step, request: Request, reply: Reply, deadline: float) -> Cancel:
        route = self._gateway.resolve(step.model, step.version)
        return self._gateway._submit(route, request, reply, deadline, Scope(bool(step.version)), None)


def _close_trace(trace: Trace, reply: Reply, result: Result) -> None:
    if type(result) is Response:
        result.trace = result.trace or trace
        result.trace.finished = time.time()
    reply(result)


def _unbundle(reply: Reply, result: Result) -> None:
    if isinstance(result, Response) and (earlier := result.earlier):
        result.earlier = None
        for response in earlier:
            reply(Piece.of(response))
    reply(result)
