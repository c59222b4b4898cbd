"""The requests, answers and states that the journal stores, which every later release must read.

They have structs of their own, so that a change to a message between processes cannot change them. Each is an array
of its fields, so a new field goes at the end and has a default.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import ENCODING_ERRORS, Addressing, Failure, KeyOrigin, Request, Response, Result
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.core.tensors import Buffer, Tensor
from shoal_cluster.core.trace import Trace
from shoal_cluster.scheduling.messages import wrong_type


class _Tensor(msgspec.Struct, array_like=True, gc=False):
    """A stored `Tensor`. Fingerprints cover its encoding, so it can gain no field."""

    datatype: str
    shape: tuple[int, ...]
    data: Buffer
    reference: bytes | None = None
    unused: int = 0


class _Request(msgspec.Struct, array_like=True, tag=6, gc=False):
    """A step, as its router sends it and as it is logged."""

    inputs: dict[str, _Tensor]
    outputs: tuple[str, ...]
    id: str
    parameters: dict[str, bool | int | float | str] | None
    priority: int
    timeout_us: int
    sequence_id: int | str
    start: bool
    end: bool
    request_id: int | str
    by_policy: dict[str, dict[str, _Tensor]] | None
    trace: Any
    deadline: float | None
    addressing: int
    traceparent: str
    key_origin: int
    session: str
    callers: tuple[str, ...] = ()
    incidental: tuple[str, ...] = ()
    tenant: tuple[str, float, int, int] | None = None


class _Response(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A stored `Response`."""

    outputs: dict[str, _Tensor]
    parameters: dict[str, bool | int | float | str] | None
    version: int
    trace: Any
    final: bool
    unused: None
    stepped: bool = False
    origin: dict[str, str] | None = None
    hides_failure: bool = False


class _Failure(msgspec.Struct, array_like=True, omit_defaults=True, tag=1, gc=False):
    """The failure of a request that has run."""

    code: int
    message: str
    is_in_doubt: bool
    had_no_effect: bool = False


class _Stream(msgspec.Struct, array_like=True, tag=5, gc=False):
    """All the responses of a decoupled model to one request."""

    responses: list[_Response]


encode = msgspec.msgpack.Encoder().encode
_decode_request = msgspec.msgpack.Decoder(_Request).decode
_decode_answer = msgspec.msgpack.Decoder(_Response | _Failure | _Stream).decode
_decode_state = msgspec.msgpack.Decoder(tuple[dict[str, _Tensor], bytes | None]).decode


def stored_tensors(tensors: Mapping[str, Tensor]) -> dict[str, _Tensor]:
    return {name: _Tensor(t.datatype, t.shape, t.data, t.reference) for name, t in tensors.items()}


def stored_by_policy(request: Request) -> dict[str, dict[str, _Tensor]] | None:
    if request.by_policy is None:
        return None
    return {policy: stored_tensors(own) for policy, own in request.by_policy.items()}


def encode_request(request: Request) -> bytes:
    return encode(
        _Request(
            stored_tensors(request.inputs),
            request.outputs,
            request.id,
            request.parameters,
            request.priority,
            request.timeout_us,
            request.sequence_id,
            request.start,
            request.end,
            request.request_id,
            stored_by_policy(request),
            request.trace,
            request.deadline,
            request.addressing,
            request.traceparent,
            request.key_origin,
            request.session,
            request.callers,
            request.incidental,
            (t.name, t.weight, t.priority, t.max_sequences) if (t := request.tenant) else None,
        )
    )


def decode_request(data: bytes) -> Request:
    stored = _decode_request(data)
    request = Request(
        inputs=_tensors(stored.inputs),
        outputs=stored.outputs,
        id=stored.id,
        parameters=stored.parameters,
        priority=stored.priority,
        timeout_us=stored.timeout_us,
        sequence_id=stored.sequence_id,
        start=stored.start,
        end=stored.end,
        request_id=stored.request_id,
        trace=stored.trace and msgspec.convert(stored.trace, Trace),
        deadline=stored.deadline,
        traceparent=stored.traceparent,
        session=stored.session,
        callers=stored.callers,
        incidental=stored.incidental,
        tenant=Tenant(*stored.tenant) if stored.tenant else None,
    )
    if stored.addressing or stored.key_origin:
        request.addressing, request.key_origin = Addressing(stored.addressing), KeyOrigin(stored.key_origin)
    if stored.by_policy:
        request.by_policy = {policy: _tensors(own) for policy, own in stored.by_policy.items()}
    return request


def encode_results(results: Sequence[Result]) -> bytes:
    """Encodes all the results of a request that was applied. If the last is a failure, the answer is that alone."""
    try:
        if isinstance(last := results[-1], Failure):
            return encode(_Failure(last.code, last.message, last.applied is Applied.UNKNOWN))
        if len(results) == 1:
            return encode(_stored_response(last))
        return encode(_Stream([_stored_response(result) for result in results if isinstance(result, Response)]))
    except ENCODING_ERRORS as error:
        return encode_results([wrong_type(error)])


def encode_plain_failure(failure: Failure) -> bytes:
    """Encodes the answer of a request that has failed without any effect."""
    return encode(_Failure(failure.code, failure.message, False, True))


def decode_results(data: bytes) -> Sequence[Result]:
    try:
        answer = _decode_answer(data)
    except msgspec.DecodeError as error:
        return [wrong_type(error).marked(Applied.YES)]
    if isinstance(answer, _Response):
        return (_response(answer),)
    if isinstance(answer, _Stream):
        return list(map(_response, answer.responses))
    failure = Failure(Code(answer.code), answer.message, Applied.UNKNOWN if answer.is_in_doubt else Applied.NO)
    return (failure if answer.is_in_doubt or answer.had_no_effect else failure.marked(Applied.YES),)


def encode_state(tensors: Mapping[str, Tensor], snapshot: bytes | None) -> bytes:
    return encode((stored_tensors(tensors), snapshot))


def decode_state(data: bytes) -> tuple[dict[str, Tensor], bytes | None]:
    tensors, snapshot = _decode_state(data)
    return _tensors(tensors), snapshot


def _tensors(stored: Mapping[str, _Tensor]) -> dict[str, Tensor]:
    return {name: Tensor(t.datatype, t.shape, t.data, t.reference) for name, t in stored.items()}


def _stored_response(response: Response) -> _Response:
    outputs = stored_tensors(response.outputs)
    return _Response(
        outputs,
        response.parameters,
        response.version,
        response.trace,
        response.final,
        None,
        response.stepped,
        response.origin,
        response.hides_failure,
    )


def _response(stored: _Response) -> Response:
    trace = stored.trace and msgspec.convert(stored.trace, Trace)
    return Response(
        _tensors(stored.outputs),
        stored.parameters,
        stored.version,
        trace,
        stored.final,
        None,
        stored.stepped,
        origin=stored.origin,
        hides_failure=stored.hides_failure,
    )
