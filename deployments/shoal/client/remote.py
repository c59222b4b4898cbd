"""The client's gRPC connection, which retries on the next router after a transient error when that is safe."""

import asyncio
import itertools
import json
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import grpc
import msgspec
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue

from shoal.client.connection import Remote
from shoal.protocols.kserve.grpc_codec import POLICY, set_parameters, values_of
from shoal.protocols.parameters import MINTED_KEY, SPLIT_ROWS
from shoal.transports.grpc_methods import APPLIED, RETRY_AFTER
from shoal_cluster.backends.tensorflow import splitting
from shoal_cluster.config.spec import Capacity
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Applied, Code, OutcomeUnknown, ShoalError, Unsupported, error_for
from shoal_cluster.core.request import Failure, KeyOrigin, Parameters, Request, RequestId, Response, mint_request_id
from shoal_cluster.core.tensors import Shape, Tensor
from shoal_cluster.core.trace import Trace
from shoal_protos import kserve_pb2 as kserve
from shoal_protos import serving_pb2 as pb
from shoal_protos import tensorflow_pb2 as tensorflow
from shoal_protos.serving_pb2 import ModelSpec

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_KSERVE, _MASTER = "/inference.GRPCInferenceService/", "/tensorflow.MasterService/"
_PREDICT_STREAMED = "/tensorflow.serving.PredictionService/PredictStreamed"
_FIRST_BACKOFF_S = 0.02
_MAX_BACKOFF_S = 1
_MAX_FETCH_BYTES = 2**31
# A router that is shutting down cancels the calls that reach it in its last moment.
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_LOST = (*_TRANSIENT, grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL)
# These come after a request's key has been looked up, or would have met its first attempt too.
_CONCLUSIVE = (Code.INVALID_ARGUMENT, Code.ABORTED)
_NEVER_SENT = ("failed to connect", "DNS resolution failed", "errors resolving")
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A frozen router keeps its connections open, and only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 2000),  # Despite its name, this is the connect timeout.
]
_PIECE_BYTES = 4_000_000
_MAX_OUTPUT_BYTES = 2**40


class RemoteConnection:
    """A connection that calls one or more routers over gRPC."""

    def __init__(self, remote: Remote) -> None:
        self._addresses = remote.addresses
        self._retry_for_s = remote.retry_for_s
        self._metadata = [("authorization", f"Bearer {remote.token}")] if remote.token else []
        self._credentials = remote.tls and remote.tls.grpc_credentials()
        self._channels: dict[tuple[int, ModuleType], Any] = {}
        self._current = 0
        self._decoupled: set[str] = set()

    async def responses(
        self, model: str, version: str, request: Request, release_inputs: Callable[[], None]
    ) -> AsyncGenerator[Response, None]:
        payload = _encode(model, version, request)
        release_inputs()
        idempotent = request.request_id or request.number is not None or not request.sequence_id
        retry_for_s = min(self._retry_for_s, request.timeout_us / 1e6 or self._retry_for_s) if idempotent else 0
        metadata = [*self._metadata, (SPLIT_ROWS, "true")] if request.may_split else self._metadata
        attempts = _Attempts(metadata, _minted_key_of(request), request.doubted_since)
        if model not in self._decoupled:
            try:
                reply = await self._with_retries(
                    lambda c: c.unary_unary(f"{_KSERVE}ModelInfer")(payload, metadata=attempts.metadata()),
                    retry_for_s,
                    attempts=attempts,
                )
                yield _decode(kserve.InferResponse.FromString(reply))
                return
            except Unsupported as error:
                if "decoupled" not in str(error):
                    raise
                self._decoupled.add(model)

        async def open_stream(channel: Any) -> tuple[Any, bytes]:
            method = channel.unary_stream(f"{_KSERVE}ModelStreamInfer")
            stream = method(payload, metadata=[*attempts.metadata(), ("triton_grpc_error", "true")])
            try:
                return stream, await stream.read()
            except asyncio.CancelledError:
                stream.cancel()
                raise

        stream, reply = await self._with_retries(open_stream, retry_for_s, attempts=attempts)
        try:
            while not (response := _decode(kserve.StreamResponse.FromString(reply).infer_response)).final:
                yield response
                reply = await stream.read()
            yield response
        except grpc.RpcError as failure:
            raise _error(failure, has_effect=True) from None
        finally:
            stream.cancel()

    async def predict(
        self, model_spec: ModelSpec, inputs: dict[str, Tensor], outputs: Sequence[str]
    ) -> dict[str, Tensor]:
        attempts = _Attempts(self._metadata, mint_request_id())

        async def run_stream(channel: Any) -> dict[str, Tensor]:
            stream = channel.stream_stream(_PREDICT_STREAMED)(
                _split_messages(model_spec, inputs, outputs), metadata=attempts.metadata()
            )
            try:
                return await asyncio.to_thread(_outputs_of, stream)
            finally:
                stream.cancel()

        # This uses a blocking channel, because grpc.aio loses the status of a call that is refused while it writes.
        return await self._with_retries(run_stream, self._retry_for_s, grpc, attempts=attempts)

    async def datatypes(self, model: str, version: str) -> dict[str, str]:
        asked = kserve.ModelRef(name=model, version=version)
        metadata = await self._call(f"{_KSERVE}ModelMetadata", asked, kserve.ModelMetadata)
        return {tensor.name: tensor.datatype for tensor in metadata.inputs}

    async def capacity(self, model: str, version: str) -> Capacity:
        answer = await self._call(
            "/shoal.Operations/Capacity", kserve.ModelRef(name=model, version=version), StringValue
        )
        return msgspec.json.decode(answer.value, type=Capacity)

    async def refer_to(self, reference: Any, datatype: str, shape: Shape | None) -> Tensor:
        raise Unsupported("an ObjectRef means nothing over gRPC; use shoal.connect() from inside the Ray cluster")

    async def open_session(self, model: str, version: str) -> str:
        request = tensorflow.CreateSessionRequest(target=f"model:{model}/{version}".rstrip("/"))
        return (await self._call(f"{_MASTER}CreateSession", request, tensorflow.CreateSessionResponse)).session_handle

    async def close_session(self, session: str) -> None:
        request = tensorflow.SessionRef(session_handle=session)
        await self._call(f"{_MASTER}CloseSession", request, tensorflow.Nothing)

    async def make_callable(self, session: str, feed: Sequence[str], fetch: Sequence[str]) -> int:
        options = tensorflow.CallableOptions(feed=feed, fetch=fetch)
        request = tensorflow.MakeCallableRequest(session_handle=session, options=options, request_id=mint_request_id())
        return (await self._call(f"{_MASTER}MakeCallable", request, tensorflow.MakeCallableResponse)).handle

    async def run_callable(self, session: str, handle: int, feeds: list[Tensor], request_id: int) -> list[Tensor]:
        request = tensorflow.RunCallableRequest(
            session_handle=session, handle=handle, feed=map(tensor_proto.encode, feeds), request_id=request_id
        )
        path = f"{_MASTER}RunCallable"
        reply = await self._call(path, request, tensorflow.RunCallableResponse, request_id != 0, has_effect=True)
        return [tensor_proto.decode("fetch", proto, _MAX_FETCH_BYTES) for proto in reply.fetch]

    async def release_callable(self, session: str, handle: int) -> None:
        request = tensorflow.ReleaseCallableRequest(session_handle=session, handle=handle)
        await self._call(f"{_MASTER}ReleaseCallable", request, tensorflow.Nothing)

    async def load(self, model: str) -> None:
        await self._call(f"{_KSERVE}RepositoryModelLoad", kserve.ControlRequest(model_name=model), kserve.Empty, False)

    async def load_class(self, model: str, config: str, model_class: type) -> None:
        raise Unsupported("a server takes no code over gRPC; use shoal.connect() from inside the Ray cluster")

    async def unload(self, model: str) -> None:
        await self._call(
            f"{_KSERVE}RepositoryModelUnload", kserve.ControlRequest(model_name=model), kserve.Empty, False
        )

    async def split(self, model: str, weights: dict[str, float]) -> None:
        (request := Struct()).update({"model": model, "weights": weights})
        await self._call("/shoal.Operations/Traffic", request, kserve.Empty)

    async def roll_back(self, model: str) -> None:
        await self._call("/shoal.Operations/Rollback", StringValue(value=model), kserve.Empty, False)

    async def status(self) -> Any:
        return json.loads((await self._call("/shoal.Operations/Status", kserve.Empty(), StringValue)).value)

    async def close(self) -> None:
        while self._channels:
            if closing := self._channels.popitem()[1].close():  # Only an aio channel has anything to await.
                await closing

    def _open(self, address: str, api: ModuleType) -> Any:
        if self._credentials:
            return api.secure_channel(address, self._credentials, _OPTIONS)
        return api.insecure_channel(address, _OPTIONS)

    async def _call(
        self, path: str, request: Message, reply: type[M], idempotent: bool = True, *, has_effect: bool = False
    ) -> M:
        payload = request.SerializeToString()
        return reply.FromString(
            await self._with_retries(
                lambda c: c.unary_unary(path)(payload, metadata=self._metadata),
                self._retry_for_s * idempotent,
                has_effect=has_effect,
            )
        )

    async def _with_retries(
        self,
        call: Callable[[Any], Awaitable[T]],
        retry_for_s: float,
        api: ModuleType = grpc.aio,
        *,
        has_effect: bool = False,
        attempts: "_Attempts | None" = None,
    ) -> T:
        """`has_effect` or `attempts` says that the call may advance a sequence, even if its answer is lost."""
        began, routers, doubt = time.monotonic(), len(self._addresses), None
        for attempt in itertools.count():
            current = self._current
            if (current, api) not in self._channels:
                self._channels[current, api] = self._open(self._addresses[current], api)
            sent = time.monotonic()
            try:
                return await call(self._channels[current, api])
            except grpc.RpcError as failure:
                error, transient = _error(failure, has_effect or bool(attempts)), failure.code() in _TRANSIENT
            if isinstance(error, OutcomeUnknown):
                transient, doubt = True, error
            if attempts and error.applied:
                attempts.doubted_since = min(attempts.doubted_since, sent)
            if transient:
                self._current = (current + 1) % routers
            if not transient or time.monotonic() >= began + retry_for_s:
                break
            await asyncio.sleep(min(_FIRST_BACKOFF_S * 2 ** min(attempt // routers, 10), _MAX_BACKOFF_S))
        # A later refusal says nothing of an earlier attempt.
        if doubt and not (error.applied or error.code in _CONCLUSIVE):
            raise doubt from error
        raise error


class _Attempts:
    """The metadata of a request's attempts. One without a key gets a minted one, as its model may call a sequence."""

    def __init__(self, metadata: list[tuple[str, str]], key: RequestId, doubted_since: float | None = None) -> None:
        self._metadata = metadata
        self._key = key
        self.doubted_since = math.inf if doubted_since is None else doubted_since
        """When the first attempt was sent that may have had an effect."""

    def metadata(self) -> list[tuple[str, str]]:
        if not self._key:
            return self._metadata
        age = "" if self.doubted_since == math.inf else f" {(time.monotonic() - self.doubted_since) * 1e3:.0f}"
        return [*self._metadata, (MINTED_KEY, f"{self._key}{age}")]


def _minted_key_of(request: Request) -> RequestId:
    if request.key_origin is KeyOrigin.MINTED:
        return request.request_id
    return 0 if request.request_id or request.sequence_id else mint_request_id()


def _encode(model: str, version: str, request: Request) -> bytes:
    message = kserve.InferRequest(model_name=model, model_version=version, id=request.id)
    for policy, inputs in {"": request.inputs, **(request.by_policy or {})}.items():
        for name, tensor in inputs.items():
            entry = message.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
            message.raw_input_contents.append(bytes(tensor.data))
            if policy:
                entry.parameters[POLICY].string_param = policy
    for name in request.outputs:
        message.outputs.add(name=name)
    reserved: Parameters = {
        "priority": request.priority,
        "timeout": request.timeout_us,
        "request_id": request.request_id if request.has_client_key else 0,
        "sequence_id": request.sequence_id,
        "sequence_start": request.start,
        "sequence_end": request.end,
        "shoal.trace": request.trace is not None,
        "triton_enable_empty_final_response": True,
    }
    set_parameters(message, (request.parameters or {}) | {name: value for name, value in reserved.items() if value})
    if request.number is not None:
        set_parameters(message, {"sequence_step": request.number})
    return message.SerializeToString()


def _decode(message: kserve.InferResponse) -> Response:
    entries = zip(message.outputs, message.raw_output_contents, strict=True)
    outputs = {entry.name: Tensor(entry.datatype, tuple(entry.shape), data) for entry, data in entries}
    parameters = values_of(message.parameters)
    final, trace = parameters.pop("triton_final_response", True), parameters.pop("shoal.trace", None)
    trace = trace and msgspec.json.decode(trace, type=Trace)
    return Response(outputs, parameters, int(message.model_version), trace, final)


def _error(failure: grpc.RpcError, has_effect: bool) -> ShoalError:
    code, details = Code(failure.code().value[0]), failure.details()
    trailers = dict(list(failure.trailing_metadata() or ()))
    if applied := trailers.get(APPLIED):
        return error_for(code, details, Applied[applied.upper()], int(trailers.get(RETRY_AFTER, 0)) / 1e3)
    if has_effect and failure.code() in _LOST and not details.startswith(_NEVER_SENT):
        return Failure.unknown(f"the router did not answer ({details})").to_error()
    return error_for(code, details)


def _split_messages(model_spec: pb.ModelSpec, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Iterator[bytes]:
    """Yields the messages of one split request. Each is encoded only when it is about to be sent."""
    cuts = {alias: splitting.cut(tensor, _PIECE_BYTES) for alias, tensor in inputs.items()}
    axes = {alias: axis for alias, (axis, _) in cuts.items() if axis is not None}
    options = pb.StreamOptions(request_state=pb.StreamOptions.SPLIT, split_dimensions=axes)
    yield pb.PredictRequest(
        model_spec=model_spec, output_filter=outputs, predict_streamed_options=options
    ).SerializeToString()
    for alias, (_, pieces) in cuts.items():
        for piece in pieces:
            message = pb.PredictRequest(inputs={alias: tensor_proto.encode(piece)}, predict_streamed_options=options)
            yield message.SerializeToString()
    yield pb.PredictRequest(predict_streamed_options={"request_state": "END_SPLIT"}).SerializeToString()


def _outputs_of(responses: Iterable[bytes]) -> dict[str, Tensor]:
    joiner = splitting.Joiner()
    for payload in responses:
        for alias, proto in pb.PredictResponse.FromString(payload).outputs.items():
            marked = (axis for axis, dim in enumerate(proto.tensor_shape.dim) if dim.name == splitting.SPLIT_AXIS)
            joiner.add(alias, tensor_proto.decode(alias, proto, _MAX_OUTPUT_BYTES), next(marked, 0))
    return joiner.outputs()
