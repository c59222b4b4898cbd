"""A gateway's calls to the homes of models: the steps of sequences, and stateless requests that have a key."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, cast

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.store.registry import GcsRegistry
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.messages import Layout, Pong
from shoal_cluster.scheduling.queue import MEMORY_FULL, Phase
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.scheduling.scheduler import NOT_RUN, PendingRequest
from shoal_cluster.scheduling.validation import BatchingInfo
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.client import HomeClient, Pending
from shoal_cluster.sequences.replication.views import Send

_DECODER = msgspec.msgpack.Decoder(m.Answers | m.NotHere)
_RESPONSE_BYTES = 256  # This is roughly what a stored response costs beyond its tensors.
_TOO_LONG = Failure(Code.INTERNAL, "the responses to a request with a request_id must fit --retry-bytes")


class Scope(msgspec.Struct, frozen=True):
    """Says whether a request names its version, and to which session and callable it belongs."""

    pinned: bool = False
    session: str = ""
    callable: int | None = None


class Homes:
    """Holds a gateway's client for the home of each model, and its links to the stores on which the homes run."""

    def __init__(self, router: str, settings: Settings, need_stores: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._router = router
        self.settings = settings
        self._need_stores = need_stores
        self._asking_for_stores: asyncio.Task[object] | None = None
        self._routing_table = RoutingTable()
        self._clients: dict[str, HomeClient] = {}
        self._stores: dict[str, Send] = {}
        self.ticker = Ticker(self._advance)
        self._registry = GcsRegistry(settings.name, self.ticker.wake)
        self._links = LinkPool(
            _DECODER,
            settings,
            opened=lambda store, channel: self._stores.update({store: channel.send}),
            received=self._received,
            closed=self._disconnected,
            wake=self.ticker.wake,
            pause=lambda store, paused: True,  # Calls to a home are simply sent again on the new channel.
        )

    def update(self, routing_table: RoutingTable) -> None:
        self._routing_table = routing_table
        self._links.update(routing_table.stores)
        for client in self._clients.values():
            client.routing_table = routing_table

    def close(self) -> None:
        self._links.update({})
        for client in list(self._clients.values()):
            client.close()
        self.ticker.stop()
        self._registry.close()
        if self._asking_for_stores:
            self._asking_for_stores.cancel()

    def step(
        self, served: ServedModel, request: Request, batching: BatchingInfo, reply: Reply, scope: Scope, deadline: float
    ) -> None:
        """Sends one step of a sequence to the model's home."""
        request.deadline = None if deadline == math.inf else deadline - monotonic()
        operation = m.Step(
            served.revision,
            scope.pinned,
            request.sequence_id,
            request.start,
            request.end,
            request.priority,
            request.timeout_us / 1e6,
            cast(Layout, batching.layout),
            m.encode(request),
        )
        within = [scope.session] if scope.session else request.sequence_id
        client, call = self._call(served, request, batching, operation, partial(_send_answer, reply), scope, within)
        reply.on_cancel = partial(self.withdraw, client, call)

    def run_once(
        self, served: ServedModel, request: Request, batching: BatchingInfo, reply: Reply, scope: Scope, deadline: float
    ) -> None:
        """Runs a stateless request unless the model's home has an answer under its key."""
        keyed = _KeyedRequest(self, partial(served.submit, request, batching, deadline=deadline), reply)
        within = [scope.session] if scope.session else request.sequence_id or None
        keyed.client, keyed.call = self._call(served, request, batching, m.Claim(), keyed.answered, scope, within)
        reply.on_cancel = keyed.cancel

    async def ask(
        self, model: str, operation: m.Operation, scope: Scope, key: bytes = b"", fingerprint: bytes = b""
    ) -> m.Binding:
        """Makes a call about a session or a callable."""
        answers: asyncio.Queue[m.Answer] = asyncio.Queue()
        call = partial(self._client(model).call, operation, answers.put_nowait, monotonic())
        call(key, fingerprint, scope.session, scope.callable)
        if isinstance(answer := await answers.get(), Failure):
            raise answer.to_error()
        assert isinstance(answer, m.Binding)
        return answer

    def fallbacks(self) -> dict[str, str]:
        return self._links.fallbacks()

    def withdraw(self, client: HomeClient, call: Pending) -> None:
        client.withdraw(call, monotonic())
        self.ticker.wake()

    def _call(
        self,
        served: ServedModel,
        request: Request,
        batching: BatchingInfo,
        operation: m.Operation,
        answered: Callable[[m.Answer], None],
        scope: Scope,
        within: object,
    ) -> tuple[HomeClient, Pending]:
        if served.bytes_at_home and served.bytes_at_home + batching.size_bytes > self.settings.max_queue_bytes:
            raise MEMORY_FULL.to_error()
        key, fingerprint = m.key_of(request.request_id, within), b""
        if key:
            # This is all that could change the answer. A retry may change the ID, the priority and the timeout.
            payload = (
                request.inputs,
                request.by_policy,
                sorted(request.outputs),
                request.parameters,
                request.start,
                request.end,
            )
            fingerprint = m.fingerprint_of(*payload, scope.callable, served.spec.version if scope.pinned else 0)
        client = self._client(served.spec.name)
        call = client.call(operation, answered, monotonic(), key, fingerprint, scope.session, scope.callable)
        served.bytes_at_home += batching.size_bytes
        call.finished = partial(_release, served, batching.size_bytes)
        return client, call

    def _client(self, model: str) -> HomeClient:
        self.ticker.wake()
        if (client := self._clients.get(model)) is None:
            patience_s = min(self.settings.instance_wait_secs, self.settings.retry_window_secs / 2)
            client = self._clients[model] = HomeClient(model, self._router, self._registry, self._stores, patience_s)
            client.routing_table = self._routing_table
            if not self._routing_table.stores and (not self._asking_for_stores or self._asking_for_stores.done()):
                self._asking_for_stores = spawn(self._need_stores())
        return client

    def _advance(self, now: float) -> float:
        return min([client.advance(now) for client in list(self._clients.values())], default=math.inf)

    def _received(self, store: str, message: m.Answers | m.NotHere | Pong) -> None:
        if not isinstance(message, Pong):
            self._clients[message.model].receive(message, monotonic())

    def _disconnected(self, store: str) -> None:
        del self._stores[store]
        for client in self._clients.values():
            client.store_disconnected(store)


class _KeyedRequest:
    """A stateless request with a key, which is claimed at the home, run by this gateway, and settled at the home."""

    client: HomeClient
    call: Pending

    def __init__(self, homes: Homes, submit: Callable[[Reply], PendingRequest | None], reply: Reply) -> None:
        self._homes = homes
        self._submit = submit
        self._reply = reply
        self._results: list[Result] = []
        self._bytes = 0
        self._run: Reply | None = None
        self._pending: PendingRequest | None = None

    def answered(self, answer: m.Answer) -> None:
        if not isinstance(answer, m.Granted):
            if self._run:
                self._run.cancel()
            _send_answer(self._reply, answer)
        elif not self._run:
            self._run = CallbackReply(self._ran)
            self._pending = self._submit(self._run)

    def cancel(self) -> None:
        """A request that has started is still settled, because the client's retry is about to ask for its answer."""
        if self._run is None or (self._pending and self._pending.phase <= Phase.HELD):
            if self._run:
                self._run.cancel()
            self._homes.withdraw(self.client, self.call)

    def _ran(self, result: Result) -> None:
        if isinstance(result, Response) and not result.final:  # No response may leave before all of them are stored.
            self._bytes += sum(len(tensor.data) for tensor in result.outputs.values()) + _RESPONSE_BYTES
            self._results.append(Response(result.outputs, result.parameters, result.version, final=False))
            if self._bytes <= self._homes.settings.retry_bytes:
                result.acknowledge()
            elif self._run:
                self._run.cancel()
                self._ran(_TOO_LONG)
        elif isinstance(result, Failure) and result.code in NOT_RUN:
            self._homes.withdraw(self.client, self.call)
            self._reply.send(result)
        else:
            self.client.settle(self.call, m.encode_results([*self._results, result]))
            self._homes.ticker.wake()


def _send_answer(reply: Reply, answer: m.Answer) -> None:
    for result in answer.responses if isinstance(answer, m.Responses) else (answer,):
        reply.send(cast(Result, result))


def _release(served: ServedModel, size_bytes: int) -> None:
    served.bytes_at_home -= size_bytes
