"""A router's calls to homes: the steps of sequences, and stateless requests that carry a key."""

import asyncio
import hashlib
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import cast

import msgspec

from shoal_cluster.admission import Footprint
from shoal_cluster.clockwork import Clockwork
from shoal_cluster.errors import Code, Unavailable
from shoal_cluster.links.pool import LinkPool
from shoal_cluster.replication.views import Send
from shoal_cluster.request import Cancel, Failure, Piece, Reply, Request, RequestId, Response, Result, bundle
from shoal_cluster.routes import Routes
from shoal_cluster.routing.model_route import ModelRoute
from shoal_cluster.scheduling.messages import Layout
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.client import HomeClient, Pending
from shoal_cluster.settings import Settings
from shoal_cluster.store.registry import GcsRegistry

_DECODER = msgspec.msgpack.Decoder(m.Answers | m.NotHere)
_canonical = msgspec.msgpack.Encoder(order="sorted").encode
_PIECE_BYTES = 256
_TOO_LONG = Failure(Code.INTERNAL, "the responses to a request with a request_id must fit --retry-bytes")
_NOT_RUN = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)


class Scope(msgspec.Struct, frozen=True):
    """What a request is made within, beyond its model."""

    pinned: bool = False
    session: str = ""
    callable: int | None = None


def key_of(request_id: RequestId, within: object) -> bytes:
    return m.encode((within, request_id)) if request_id else b""


def fingerprint_of(*payload: object) -> bytes:
    return hashlib.sha256(_canonical(payload)).digest()[:16]


class Homes:
    def __init__(self, router: str, settings: Settings, need_stores: Callable[[], object]) -> None:
        self._router = router
        self.settings = settings
        self._need_stores = need_stores
        self._routes = Routes()
        self._clients: dict[str, HomeClient] = {}
        self._stores: dict[str, Send] = {}
        self._clockwork = Clockwork(self._advance)
        self._registry = GcsRegistry(settings.name, self._clockwork.poke)
        self._links = LinkPool(
            _DECODER,
            use_socket=settings.local_link == "socket",
            opened=lambda store, channel: self._stores.update({store: channel.send}),
            received=lambda store, message: self._clients[message.model].receive(message, monotonic()),
            closed=self._disconnected,
            then=self._clockwork.poke,
        )

    def update(self, routes: Routes) -> None:
        self._routes = routes
        self._links.update(routes.stores)
        for client in self._clients.values():
            client.routes = routes

    def step(self, route: ModelRoute, request: Request, footprint: Footprint, reply: Reply, scope: Scope) -> Cancel:
        operation = m.Step(
            route.revision,
            scope.pinned,
            request.sequence_id,
            request.start,
            request.end,
            request.priority,
            request.timeout_us / 1e6,
            cast(Layout, footprint.layout),
            m.encode(request),
        )
        within = [scope.session] if scope.session else request.sequence_id
        client, pending = self._call(
            route, request, footprint, operation, cast(Callable[..., None], reply), scope, within
        )
        return partial(self._withdraw, client, pending)

    def run_once(
        self, route: ModelRoute, request: Request, footprint: Footprint, reply: Reply, scope: Scope, deadline: float
    ) -> Cancel:
        claim = _Claim(self, route, request, footprint, reply, deadline)
        within = [scope.session] if scope.session else request.sequence_id or None
        claim.client, claim.pending = self._call(route, request, footprint, m.Claim(), claim.answered, scope, within)
        return claim.cancel

    async def ask(
        self, model: str, operation: m.Operation, scope: Scope, key: bytes = b"", fingerprint: bytes = b""
    ) -> m.Binding:
        answers: asyncio.Queue[m.Answer] = asyncio.Queue()
        call = partial(self._client(model).call, operation, answers.put_nowait, monotonic())
        call(key, fingerprint, scope.session, scope.callable)
        if isinstance(answer := await answers.get(), Failure):
            raise answer.to_error()
        assert isinstance(answer, m.Binding)
        return answer

    def poke(self) -> None:
        self._clockwork.poke()

    def _call(
        self,
        route: ModelRoute,
        request: Request,
        footprint: Footprint,
        operation: m.Operation,
        answered: Callable[[m.Answer], None],
        scope: Scope,
        within: object,
    ) -> tuple[HomeClient, Pending]:
        if route.bytes_at_home and route.bytes_at_home + footprint.size_bytes > self.settings.max_queue_bytes:
            raise Unavailable("Exceeds maximum queue size; retry later or raise --max-queue-bytes")
        key, fingerprint = key_of(request.request_id, within), b""
        if key:
            # Whatever could change the answer, and not the ID, priority or timeout, which a retry may change.
            payload = (
                request.inputs,
                request.by_policy,
                sorted(request.outputs),
                request.parameters,
                request.start,
                request.end,
            )
            fingerprint = fingerprint_of(*payload, scope.callable, route.spec.version if scope.pinned else 0)
        client = self._client(route.spec.name)
        pending = client.call(operation, answered, monotonic(), key, fingerprint, scope.session, scope.callable)
        route.bytes_at_home += footprint.size_bytes
        pending.finished = partial(_release, route, footprint.size_bytes)
        return client, pending

    def _withdraw(self, client: HomeClient, pending: Pending) -> None:
        client.withdraw(pending, monotonic())
        self._clockwork.poke()

    def _client(self, model: str) -> HomeClient:
        self._clockwork.poke()
        if (client := self._clients.get(model)) is None:
            patience_s = min(self.settings.instance_wait_secs, self.settings.retry_window_secs / 2)
            client = self._clients[model] = HomeClient(model, self._router, self._registry, self._stores, patience_s)
            client.routes = self._routes
            if not self._routes.stores:
                self._need_stores()
        return client

    def _advance(self, now: float) -> float:
        return min([client.advance(now) for client in list(self._clients.values())], default=math.inf)

    def _disconnected(self, store: str) -> None:
        del self._stores[store]
        for client in self._clients.values():
            client.store_disconnected(store)


def _release(route: ModelRoute, size_bytes: int) -> None:
    route.bytes_at_home -= size_bytes


class _Claim:
    """A keyed stateless request: claimed at the home, run through this router's batcher, settled at the home."""

    client: HomeClient
    pending: Pending

    def __init__(
        self, homes: Homes, route: ModelRoute, request: Request, footprint: Footprint, reply: Reply, deadline: float
    ) -> None:
        self._homes = homes
        self._run = partial(route.submit_once, request, footprint, self._ran, deadline)
        self._reply: Reply | None = reply
        self._pieces: list[Result] = []
        self._bytes = 0
        self._recall: Callable[[bool], bool] | None = None

    def answered(self, answer: m.Answer) -> None:
        if isinstance(answer, m.Granted):
            self._recall = self._recall or self._run()
        elif isinstance(answer, Response | Failure):
            if self._recall:
                self._recall(True)
            self._finish(answer)

    def cancel(self) -> None:
        """One that has started is settled all the same, because the client's retry is about to ask for it."""
        self._reply = None
        if self._recall is None or self._recall(False):
            self.client.withdraw(self.pending, monotonic())
            self._homes.poke()

    def _ran(self, result: Result) -> None:
        self._homes.poke()
        if isinstance(result, Piece):  # Nothing may leave before all of it is safe.
            self._bytes += sum(len(tensor.data) for tensor in result.outputs.values()) + _PIECE_BYTES
            self._pieces.append(result)
            if self._bytes <= self._homes.settings.retry_bytes:
                result.taken()
            elif self._recall:
                self._recall(True)
                self._ran(_TOO_LONG)
        elif isinstance(result, Failure) and result.code in _NOT_RUN:
            self.client.withdraw(self.pending, monotonic())
            self._finish(result)
        else:
            self.client.settle(self.pending, m.encode(bundle([*self._pieces, result])))

    def _finish(self, result: Result) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply(result)
