"""The responses that a gateway remembers for models with `response_cache`."""

import hashlib
from collections import OrderedDict

import msgspec

from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import Tensor, size_of

_ENTRY_BYTES = 1024  # This is roughly the memory of an entry without its tensors.


def cache_key(revisions: str, request: Request) -> bytes | None:
    """Returns None for a request whose response must not be shared. Triton's key ignores shapes and parameters."""
    if request.by_policy or request.trace or any(tensor.reference for tensor in request.inputs.values()):
        return None
    facts = (revisions, request.inputs, request.outputs, request.parameters, request.addressing)
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic")).digest()


class ResponseCache:
    """A bounded table of responses, which drops the one that was used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self._room_bytes = self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        response = self._entries[key][0]
        return Response(dict(response.outputs), response.parameters, response.version)

    def put(self, key: bytes, response: Response) -> None:
        size_bytes = _ENTRY_BYTES + size_of(response.outputs) + len(msgspec.msgpack.encode(response.parameters))
        if key in self._entries or size_bytes > self._max_bytes:
            return
        self._room_bytes -= size_bytes
        while self._room_bytes < 0:
            self._room_bytes += self._entries.popitem(last=False)[1][1]
        # A view would keep its whole batch alive.
        outputs = {name: Tensor(t.datatype, t.shape, bytes(t.data)) for name, t in response.outputs.items()}
        self._entries[key] = Response(outputs, response.parameters, response.version), size_bytes
