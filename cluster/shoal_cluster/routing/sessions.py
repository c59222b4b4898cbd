"""Sessions and callables at a router. The model's home holds their records, and the router only caches them."""

import base64
import hashlib
import math
import secrets
from collections import OrderedDict
from collections.abc import Sequence

from shoal_cluster.core.errors import Aborted, InvalidRequest, ModelError, NotFound, Unavailable
from shoal_cluster.core.request import Request, RequestId, SequenceId
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.messages import fingerprint_of, key_of

_MAX_CACHED_BINDINGS = 50_000
_SECRET_BYTES = 16
_MAX_FETCHES = 1024


def new_handle(owner: str) -> str:
    """Returns a random secret followed by the name of a model or actor, from which any router finds the session."""
    return base64.urlsafe_b64encode(secrets.token_bytes(_SECRET_BYTES) + owner.encode()).decode()


def owner_of(handle: str) -> str:
    """Returns the name of the model or actor in a handle, or an empty string if the handle is malformed."""
    try:
        return base64.urlsafe_b64decode(handle)[_SECRET_BYTES:].decode()
    except ValueError:
        return ""


class SessionRouter:
    """Opens, runs and closes the sessions that are bound to a served model."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._bindings: OrderedDict[Scope, m.Binding] = OrderedDict()

    async def open(self, model: str, version: str = "") -> str:
        served = self._gateway.resolve(model, version)
        handle = new_handle(model)
        await self._ask(m.OpenSession(served.revision), Scope(session=handle))
        return handle

    async def close(self, session: str) -> None:
        await self._ask(m.CloseSession(), Scope(session=session))

    async def require(self, session: str) -> None:
        await self._ask(m.Describe(), Scope(session=session))

    async def make_callable(
        self, session: str, feed: Sequence[str], fetch: Sequence[str], request_id: RequestId
    ) -> int:
        served, _ = await self._resolve(Scope(session=session))
        operation = m.MakeCallable(*_checked_names(served, feed, fetch))
        scope = Scope(session=session, callable=secrets.randbits(62) + 1)
        return (await self._ask(operation, scope, key_of(request_id, [session]), fingerprint_of(operation))).callable

    async def release_callable(self, session: str, handle: int) -> None:
        await self._ask(m.ReleaseCallable(), Scope(session=session, callable=handle))

    async def run(self, session: str, handle: int, feeds: Sequence[Tensor], request_id: RequestId) -> list[Tensor]:
        scope = Scope(session=session, callable=handle)
        served, binding = await self._resolve(scope)
        if len(feeds) != len(binding.feed):
            raise InvalidRequest(
                f"the callable takes {len(binding.feed)} feeds, {list(binding.feed)}, not {len(feeds)}"
            )
        request = Request(dict(zip(binding.feed, feeds, strict=True)), tuple(dict.fromkeys(binding.fetch)))
        request.request_id = request_id
        if served.spec.stateful:
            request.sequence_id = _sequence_id(served, session)
        outputs = (await self._gateway.infer(served, request, math.inf, scope)).outputs
        if missing := [name for name in binding.fetch if name not in outputs]:
            raise ModelError(f"model {served.spec.name!r} did not produce {missing}")
        return [outputs[name] for name in binding.fetch]

    async def _resolve(self, scope: Scope) -> tuple[ServedModel, m.Binding]:
        binding = self._bindings.get(scope)
        if binding is None or self._gateway.revision(binding.revision) is None:
            binding = self._bindings[scope] = await self._ask(m.Describe(), scope)
            if len(self._bindings) > _MAX_CACHED_BINDINGS:
                self._bindings.popitem(last=False)
        if (served := self._gateway.revision(binding.revision)) is None:
            raise Unavailable("this router does not have the session's version of the model yet; try again")
        return served, binding

    async def _ask(self, operation: m.Operation, scope: Scope, key: bytes = b"", fingerprint: bytes = b"") -> m.Binding:
        if not self._gateway.versions(model := owner_of(scope.session)):
            raise Aborted("the session is not found (the handle is not this server's, or its model was unloaded)")
        return await self._gateway.homes.ask(model, operation, scope, key, fingerprint)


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
