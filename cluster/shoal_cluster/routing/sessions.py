"""Sessions and callables at a router. Their records are in the journal."""

import asyncio
import base64
import contextlib
import hashlib
import math
import secrets
from collections.abc import AsyncIterator, Sequence
from time import monotonic

import msgspec

from shoal_cluster.backends.tensorflow.splitting import Joiner
from shoal_cluster.core.errors import (
    Aborted,
    Applied,
    InvalidRequest,
    ModelError,
    NotFound,
    ShoalError,
    TooLarge,
    Unavailable,
)
from shoal_cluster.core.request import OTHER_PAYLOAD, Failure, Request, RequestId, SequenceId
from shoal_cluster.core.tenants import Tenant, name_of
from shoal_cluster.core.tensors import Tensor, size_of
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.journaled_model import JournaledModel
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.routing.tenancy import TenantGate
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.journal import MAX_CALLABLES, Claim, End, Found, Holder, Keep, Lookup, Receipt, SetCallable
from shoal_cluster.sequences.quota import Opening

_decode_callable = msgspec.msgpack.Decoder(tuple[tuple[str, ...], tuple[str, ...]]).decode
_SECRET_BYTES = 16
_MAX_FETCHES = 1024
_RESPONSE_BYTES = 256


def new_handle(owner: str) -> str:
    """Returns a random secret followed by the name of a model or actor, from which any router finds the session."""
    return base64.urlsafe_b64encode(secrets.token_bytes(_SECRET_BYTES) + owner.encode()).decode()


def bound_to(tenant: Tenant | None, handle: str) -> str:
    """Returns the name under which a client's handle is looked up, so that it means nothing to another tenant."""
    return handle.partition(" ")[0] + (f" {tenant.name}" if tenant else "")


def owner_of(handle: str) -> str:
    """Returns the name of the model or actor in a handle, or an empty string if the handle is malformed."""
    try:
        return base64.urlsafe_b64decode(bound_to(None, handle))[_SECRET_BYTES:].decode()
    except ValueError:
        return ""


class _Caller(msgspec.Struct):
    """Whoever runs a callable."""

    applied: Applied = Applied.NO
    sender: None = None


class SessionRouter:
    """Opens, runs and closes the sessions that are bound to a served model."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def open(self, model: str, version: str = "", tenant: Tenant | None = None) -> str:
        """Returns a handle. The other methods take that as `bound_to` gives it."""
        served, settings = self._gateway.resolve(model, version), self._gateway.settings
        served = served if version else self._gateway.by_weight(served)
        journal, handle = self._gateway.journaled[model], new_handle(model)
        await journal.ask(Lookup(b"", touch=False))  # It is answered once the journal has started.
        while not (info := self._gateway.journaled.table.journal):
            await journal.ask(Lookup(b"", touch=False))
        if journal.is_crowded:
            raise answers.JOURNAL_CROWDED.to_error()
        holder = str(Holder(info.deployment, served.info.content, served.spec.version, "", name_of(tenant)))
        ttl_ms, limit = math.ceil(settings.session_idle_secs * 1e3), settings.max_sessions
        claim = Claim(_scope(bound_to(tenant, handle)), 0, "", 0, True, "0.session", holder, ttl_ms, limit)
        async with self._within_quota(tenant, journal, claim.scope):
            if not await journal.ask(claim):
                raise Unavailable(f"the model has {limit} sessions; close some or raise --max-sessions")
        return handle

    @contextlib.asynccontextmanager
    async def _within_quota(self, tenant: Tenant | None, journal: JournaledModel, scope: bytes) -> AsyncIterator[None]:
        if not (tenant and tenant.max_sequences):
            yield
            return
        quota, decision = self._gateway.journaled.quota, asyncio.get_running_loop().create_future()
        quota.ask(opening := Opening(tenant, journal.journal, scope, lambda refusal, now: decision.set_result(refusal)))
        try:
            if refusal := await asyncio.shield(decision):
                raise refusal.to_error()
            yield
        finally:
            decision.add_done_callback(lambda _: quota.release(opening))

    async def close(self, session: str) -> None:
        while True:  # A step may move the session on between the two operations.
            journal, found = await self._find(session)
            row = found.rows[0]
            if await journal.ask(End(_scope(session), 0, row.token, row.position, "closed")):
                journal.router.session_ended(session, row, "closed")
                journal.ticker.wake()
                return

    async def require(self, session: str) -> None:
        await self._find(session)

    async def make_callable(
        self, session: str, feed: Sequence[str], fetch: Sequence[str], request_id: RequestId
    ) -> int:
        journal, found = await self._find(session)
        names = stored.encode(_checked_names(self._revision_of(session, found), feed, fetch))
        handle = secrets.randbits(62) + 1
        if request_id:
            key, fingerprint = answers.key_of(request_id), answers.digest_of(names)
            first = await journal.ask(Keep(_scope(session), key, fingerprint, "router", stored.encode(handle), 0))
            if isinstance(first, Receipt):
                if first.fingerprint != fingerprint or not first.answer:
                    raise (answers.EVICTED if first.fingerprint == fingerprint else OTHER_PAYLOAD).to_error()
                handle = msgspec.msgpack.decode(first.answer, type=int)
        if not await journal.ask(SetCallable(_scope(session), handle, names)):
            await self._find(session)
            raise Unavailable(f"the session has {MAX_CALLABLES} callables; release some")
        return handle

    async def release_callable(self, session: str, handle: int) -> None:
        journal, _ = await self._find(session)
        await journal.ask(SetCallable(_scope(session), handle, b""))

    async def run(
        self, session: str, handle: int, feeds: Sequence[Tensor], request_id: RequestId, gate: TenantGate | None = None
    ) -> list[Tensor]:
        _, found = await self._find(session, handle)
        if not found.callable:
            raise InvalidRequest(f"this session has no callable {handle}; it was released, or belongs to another")
        served, (feed, fetch) = self._revision_of(session, found), _decode_callable(found.callable)
        if len(feeds) != len(feed):
            raise InvalidRequest(f"the callable takes {len(feed)} feeds, {list(feed)}, not {len(feeds)}")
        request = Request(dict(zip(feed, feeds, strict=True)), tuple(dict.fromkeys(fetch)))
        request.request_id, request.session = request_id, _scope(session).hex()
        request.tenant = gate.admit(served, monotonic()) if gate else None
        if served.spec.stateful:
            request.sequence_id = _sequence_id(served, session)
        caller = _Caller()
        try:
            outputs = await self._outputs(served, request, Scope(False, session, handle), caller)
            if missing := [name for name in fetch if name not in outputs]:
                raise ModelError(f"model {served.spec.name!r} did not produce {missing}")
        except ShoalError as error:
            raise Failure.of(error).in_place_of(caller.applied).to_error() from None
        return [outputs[name] for name in fetch]

    async def _outputs(self, served: ServedModel, request: Request, scope: Scope, caller: _Caller) -> dict[str, Tensor]:
        """A call has one answer, so a streaming model's responses are joined along their first axis."""
        if not served.spec.decoupled:
            return (await self._gateway.infer(served, request, math.inf, scope, caller)).outputs
        joiner, room_bytes = Joiner(), self._gateway.settings.retry_bytes
        async with contextlib.aclosing(self._gateway.responses(served, request, math.inf, scope, caller)) as responses:
            async for response in responses:
                if (room_bytes := room_bytes - size_of(response.outputs) - _RESPONSE_BYTES) < 0:
                    raise TooLarge("the responses to a call in a session must fit --retry-bytes")
                for name, tensor in response.outputs.items():
                    joiner.add(name, tensor)
                response.acknowledge()
        return joiner.outputs()

    async def _find(self, session: str, handle: int = 0) -> tuple[JournaledModel, Found]:
        """Reads an open session, which starts its idle time again. Raises Aborted if there is none."""
        if not self._gateway.versions(model := owner_of(session)):
            raise Aborted("the session is not found (the handle is not this server's, or its model was unloaded)")
        journal = self._gateway.journaled[model]
        found: Found = await journal.ask(Lookup(_scope(session), callable=handle))
        if reason := found.rows[0].reason if found.rows else "unknown":
            raise answers.no_session(reason).to_error()
        return journal, found

    def _revision_of(self, session: str, found: Found) -> ServedModel:
        model, holder = owner_of(session), Holder.parse(found.rows[0].holder)
        if served := self._gateway.with_content(model, holder.revision):
            return served
        if (info := self._gateway.journaled.table.journal) and info.deployment == holder.deployment:
            raise Unavailable("this router does not have the session's version of the model yet; try again")
        raise answers.not_loaded(model, holder.version).to_error()


def _scope(session: str) -> bytes:
    return answers.scope_of(0, session)


def _checked_names(served: ServedModel, feed: Sequence[str], fetch: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    spec = served.spec
    for kind, names, known in (("input", feed, spec.inputs), ("output", fetch, spec.outputs)):
        if unknown := [name for name in names if name not in known]:
            raise NotFound(f"model {spec.name!r} has no {kind} {unknown[0]!r}; its {kind}s are {list(known)}")
    if len(set(feed)) != len(feed):
        raise InvalidRequest("a feed is named twice; name each once")
    if missing := [name for name, wanted in spec.inputs.items() if not wanted.optional and name not in feed]:
        raise InvalidRequest(f"model {spec.name!r} also needs the feeds {missing}")
    if not 0 < len(fetch) <= _MAX_FETCHES:
        raise InvalidRequest(f"name from 1 to {_MAX_FETCHES} fetches, out of {list(spec.outputs)}")
    return tuple(feed), tuple(fetch)


def _sequence_id(served: ServedModel, session: str) -> SequenceId:
    """Returns the correlation ID that the model sees for a session. It is a hash, because the handle is a secret."""
    digest = hashlib.sha256(session.encode()).digest()[:8]
    return digest.hex() if served.spec.sequence_id_type is str else int.from_bytes(digest) >> 1 | 1
