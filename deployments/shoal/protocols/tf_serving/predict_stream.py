"""Serves PredictStreamed, where a request and its response may each be split over several messages."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from shoal.protocols.parameters import apply_metadata
from shoal.protocols.tf_serving.service import Service, scope_of
from shoal.transports.grpc_methods import StreamCall, abort_with
from shoal_cluster.backends.tensorflow import splitting
from shoal_cluster.backends.tensorflow.tasks import model_spec_of
from shoal_cluster.backends.tensorflow.turns import Turn, TurnAssembler, require_not_cancelled
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Applied, Cancelled, DeadlineExceeded, FailedPrecondition, TooLarge
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.runtime.process import spawn
from shoal_protos import serving_pb2 as pb

_PIECE_BYTES = 2 * 2**20  # Clients take messages of 4 MiB unless they are told otherwise.
_WHOLE_BYTES = 2**18  # This fits one message even in typed fields, where a byte can take ten.
_MAX_WAITING_REQUESTS = 16
_RESPONSE_BYTES = 256


class StreamMemory:
    """Counts the bytes that all the PredictStreamed calls of one router hold, against their limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0


class PredictStream:
    """One PredictStreamed call, which joins split requests, runs them in order and sends their responses."""

    def __init__(self, service: Service, memory: StreamMemory, call: StreamCall) -> None:
        self._service = service
        self._settings = service.gateway.settings
        self._memory = memory
        self._call = call
        self._held = 0
        self._has_failed = False
        self._assembler: TurnAssembler | None = None
        self._ready: asyncio.Queue[Turn | Exception | None] = asyncio.Queue()
        self._idle: asyncio.Timeout | None = None
        self._task = spawn(self._serve())
        self._task.add_done_callback(lambda _: self._release(self._held))
        call.on_cancel = self._task.cancel

    def receive(self, payload: bytes) -> None:
        if self._has_failed or self._task.cancelling() or self._task.done():
            return
        try:
            require_not_cancelled(message := pb.PredictRequest.FromString(payload))
            request = (self._assembler or self._begin(message)).add(message)
        except Exception as error:
            self._fail(error)
            return
        if request:
            self._ready.put_nowait(request)
            self._call.set_reading(self._ready.qsize() < _MAX_WAITING_REQUESTS)
        if self._idle and not self._idle.expired():
            self._idle.reschedule(asyncio.get_running_loop().time() + self._settings.stream_idle_secs)

    def half_close(self) -> None:
        try:
            if self._assembler is None:
                raise FailedPrecondition("the stream was closed without a request; send at least one")
            self._assembler.close()
        except Exception as error:
            self._fail(error)
        self._ready.put_nowait(None)

    def _begin(self, message: pb.PredictRequest) -> TurnAssembler:
        """Resolves the model from the first message. The stream then stays on that version."""
        self._served: ServedModel = self._service.choose(message.model_spec)
        self._scope = scope_of(message.model_spec)
        self._single = message.predict_streamed_options.return_single_response
        self._assembler = TurnAssembler(self._served.spec, self._settings.grpc_max_input_size, self._reserve)
        return self._assembler

    def _fail(self, error: Exception) -> None:
        """An error waits behind requests that could reach a sequence, so that it cannot deny what they have done."""
        self._has_failed = True
        could_step = self._assembler and self._service.gateway.plan(self._served.spec.name).leads_to_sequences
        if could_step and not isinstance(error, Cancelled):
            self._ready.put_nowait(error)
        else:
            abort_with(self._call, error)
            self._task.cancel()

    async def _serve(self) -> None:
        try:
            while request := await self._next_request():
                if isinstance(request, Exception):
                    raise request
                self._call.set_reading(True)
                await self._answer(request)
                self._call.applied = Applied.NO
                self._release(request.size_bytes)
            self._call.finish()
        except Exception as error:
            abort_with(self._call, error)

    async def _next_request(self) -> Turn | Exception | None:
        async with self._idle_timeout() as self._idle:
            try:
                return await self._ready.get()
            finally:
                self._idle = None

    async def _answer(self, request: Turn) -> None:
        """Runs one request. Only its last response has a model_spec, which tells the client that it is complete."""
        spec, last = self._served.spec, {}
        async with contextlib.aclosing(self._outputs(request)) as responses:
            if spec.decoupled and self._single:
                last = await self._joined(responses, request)
            else:
                async for outputs in responses:
                    if spec.decoupled:
                        await self._send(self._response(outputs))
                    else:
                        self._hold(request, last := outputs)
        if not self._single and sum(len(tensor.data) for tensor in last.values()) > _WHOLE_BYTES:
            await self._send_in_pieces(last)
            last = {}
        response = self._response(last)
        response.model_spec.CopyFrom(model_spec_of(spec, request.signature_name))
        await self._send(response)

    async def _outputs(self, request: Turn) -> AsyncGenerator[dict[str, Tensor], None]:
        spec = self._served.spec
        served = self._service.resolve(model_spec_of(spec))  # The same version may have been loaded anew.
        prediction = request.assemble(spec)
        apply_metadata(prediction.request, self._call, served, keyed=False)
        responses = self._service.gateway.responses(
            served, prediction.request, self._call.deadline, self._scope, self._call
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                if outputs := prediction.outputs(response):
                    yield outputs
                response.acknowledge()

    async def _joined(self, responses: AsyncGenerator[dict[str, Tensor], None], request: Turn) -> dict[str, Tensor]:
        pieces: dict[str, list[Tensor]] = {}
        async for outputs in responses:
            self._hold(request, outputs)
            for alias, tensor in outputs.items():
                pieces.setdefault(alias, []).append(tensor)
        return {alias: splitting.join(alias, own, 0) for alias, own in pieces.items()}

    async def _send_in_pieces(self, outputs: dict[str, Tensor]) -> None:
        for alias, tensor in outputs.items():
            axis, pieces = splitting.cut(tensor, _PIECE_BYTES)
            for piece in pieces:
                response = pb.PredictResponse(outputs={alias: tensor_proto.encode(piece)})
                if axis is not None:
                    response.outputs[alias].tensor_shape.dim[axis].name = splitting.SPLIT_AXIS
                await self._send(response)

    def _response(self, outputs: dict[str, Tensor]) -> pb.PredictResponse:
        typed = not self._settings.enable_serialization_as_tensor_content
        return pb.PredictResponse(outputs={alias: tensor_proto.encode(t, typed=typed) for alias, t in outputs.items()})

    async def _send(self, response: pb.PredictResponse) -> None:
        self._call.send(response.SerializeToString())
        self._call.when_writable((taken := asyncio.Event()).set)
        async with self._idle_timeout():
            await taken.wait()

    @contextlib.asynccontextmanager
    async def _idle_timeout(self) -> AsyncGenerator[asyncio.Timeout, None]:
        try:
            async with asyncio.timeout(idle_s := self._settings.stream_idle_secs) as timeout:
                yield timeout
        except TimeoutError:
            raise DeadlineExceeded(
                f"the client neither sent nor read for {idle_s:g} s; raise --stream-idle-secs"
            ) from None

    def _hold(self, request: Turn, outputs: dict[str, Tensor]) -> None:
        self._reserve(size_bytes := sum(len(tensor.data) + _RESPONSE_BYTES for tensor in outputs.values()))
        request.size_bytes += size_bytes

    def _reserve(self, size_bytes: int) -> None:
        if self._memory.held + size_bytes > self._memory.limit:
            raise TooLarge(f"streams may hold {self._memory.limit} bytes in all; send less or raise --max-stream-bytes")
        self._release(-size_bytes)

    def _release(self, size_bytes: int) -> None:
        self._held -= size_bytes
        self._memory.held -= size_bytes
