"""Serves `inference.GRPCInferenceService`."""

from functools import partial

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.kserve import grpc_codec, management
from shoal.protocols.kserve.grpc_stream import InferenceStream
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Region, Regions
from shoal.protocols.parameters import apply_metadata
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.grpc_methods import Call, Methods, Rpc, abort_with
from shoal.transports.offload import HEAVY_BYTES, helpers
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Result
from shoal_cluster.routing.gateway import require_one_response
from shoal_cluster.routing.scope import Scope
from shoal_cluster.runtime.process import spawn
from shoal_protos import kserve_pb2 as pb

_MISSES_PER_FORM = 16
_MAX_FORMS = 1024


class KServeGrpcApi(Api):
    """The gRPC methods of KServe v2 and of Triton's extensions."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway
        self._controller = context.controller
        self._regions = Regions.of(context.gateway.settings, context.folder)
        self._forms: dict[int, grpc_codec.Form] = {}
        """By the size of their requests."""
        self._misses = 0

    def methods(self) -> Methods:
        anyone, admin = Permission.NONE, Permission.MANAGE
        stream = partial(InferenceStream, self._gateway, self._regions)
        traces = partial(management.trace_settings_by_grpc, self._controller)
        logs = partial(management.log_settings_by_grpc, self._controller)
        return Methods.of(
            "inference.GRPCInferenceService",
            Rpc("ModelInfer", pb.InferRequest, pb.InferResponse, self._infer),
            Rpc("ModelStreamInfer", pb.InferRequest, pb.StreamResponse, stream, takes_stream=True, sends_stream=True),
            Rpc.of("ServerLive", pb.Empty, pb.Liveness, self._live, anyone),
            Rpc.of("ServerReady", pb.Empty, pb.Readiness, self._ready, anyone),
            Rpc.of("ServerMetadata", pb.Empty, pb.ServerMetadata, self._server_metadata),
            Rpc.of("ModelReady", pb.ModelRef, pb.Readiness, self._model_ready),
            Rpc.of("ModelMetadata", pb.ModelRef, pb.ModelMetadata, self._metadata),
            Rpc.of("ModelConfig", pb.ModelRef, pb.ConfigResponse, self._config),
            Rpc.of("ModelStatistics", pb.ModelRef, pb.StatisticsResponse, self._statistics),
            Rpc.of("RepositoryIndex", pb.IndexRequest, pb.IndexResponse, self._index),
            Rpc.of("RepositoryModelLoad", pb.ControlRequest, pb.Empty, self._load, admin),
            Rpc.of("RepositoryModelUnload", pb.ControlRequest, pb.Empty, self._unload, admin),
            Rpc.of("SystemSharedMemoryStatus", pb.RegionRef, pb.RegionsResponse, self._region_status, admin),
            Rpc.of("SystemSharedMemoryRegister", pb.Region, pb.Empty, self._register, admin),
            Rpc.of("SystemSharedMemoryUnregister", pb.RegionRef, pb.Empty, self._unregister, admin),
            Rpc.of("TraceSetting", pb.TraceSettings, pb.TraceSettings, traces, admin),
            Rpc.of("LogSettings", pb.LogSettings, pb.LogSettings, logs, admin),
            # No CUDA region can be registered, but clients list and clear them even when they use none.
            Rpc("CudaSharedMemoryStatus", pb.RegionRef, pb.Empty, lambda call, _: call.finish(b"")),
            Rpc("CudaSharedMemoryUnregister", pb.RegionRef, pb.Empty, lambda call, _: call.finish(b"")),
        )

    async def _simplify_and_infer(self, call: Call, payload: bytes) -> None:
        try:
            _, simpler = await helpers.decode(len(payload), grpc_codec.with_raw_inputs, payload)
            if isinstance(simpler, Exception):
                raise simpler
            self._infer(call, simpler, simplified=True)
        except Exception as error:
            abort_with(call, error)

    def _infer(self, call: Call, payload: bytes, *, simplified: bool = False) -> None:
        if (form := self._forms.get(len(payload))) and (request := form.fill(payload)):
            served, version = self._gateway.resolve(form.model, form.version), form.version
            options = OutputOptions(served.spec)
        elif len(payload) >= HEAVY_BYTES and not simplified and grpc_codec.is_heavy(payload):
            call.on_cancel = spawn(self._simplify_and_infer(call, payload)).cancel
            return
        else:
            message, views = grpc_codec.parse(payload)
            served, version = self._gateway.resolve(message.model_name, message.model_version), message.model_version
            request, options = grpc_codec.decode(served.spec, message, views, self._regions)
            self._misses += 1
            # Making a form costs more than parsing, so requests that all differ must not each make one.
            if self._misses % _MISSES_PER_FORM == 0 and (form := grpc_codec.form_of(payload, message, request)):
                if len(self._forms) == _MAX_FORMS:
                    self._forms.clear()
                self._forms[len(payload)] = form
        require_one_response(served.spec, "ModelInfer RPC")
        apply_metadata(request, call, served)
        reply = _InferReply(call, options, sender=call.sender)
        call.on_cancel = reply.cancel
        self._gateway.submit(served, request, reply, call.deadline, Scope(bool(version)))

    async def _live(self, request: pb.Empty) -> pb.Liveness:
        return pb.Liveness(live=True)

    async def _ready(self, request: pb.Empty) -> pb.Readiness:
        return pb.Readiness(ready=self._gateway.is_ready())

    async def _server_metadata(self, request: pb.Empty) -> pb.ServerMetadata:
        return management.server_metadata(self._gateway.settings)

    async def _model_ready(self, request: pb.ModelRef) -> pb.Readiness:
        return pb.Readiness(ready=self._gateway.model_is_ready(request.name, request.version))

    async def _metadata(self, request: pb.ModelRef) -> pb.ModelMetadata:
        return management.model_metadata(self._gateway, request.name, request.version)

    async def _config(self, request: pb.ModelRef) -> pb.ConfigResponse:
        return pb.ConfigResponse(config=self._gateway.resolve(request.name, request.version).spec.config)

    async def _statistics(self, request: pb.ModelRef) -> pb.StatisticsResponse:
        return await management.statistics(self._controller, request.name, request.version)

    async def _index(self, request: pb.IndexRequest) -> pb.IndexResponse:
        entries = await self._controller.index(only_ready=request.ready)
        return pb.IndexResponse(models=[pb.IndexResponse.Entry(**msgspec.structs.asdict(entry)) for entry in entries])

    async def _load(self, request: pb.ControlRequest) -> pb.Empty:
        await management.load(
            self._controller, self._gateway.settings, request.model_name, grpc_codec.values_of(request.parameters)
        )
        return pb.Empty()

    async def _unload(self, request: pb.ControlRequest) -> pb.Empty:
        await management.unload(self._controller, request.model_name, grpc_codec.values_of(request.parameters))
        return pb.Empty()

    async def _region_status(self, request: pb.RegionRef) -> pb.RegionsResponse:
        regions = self._regions.status(request.name)
        return pb.RegionsResponse(
            regions={region.name: pb.Region(**msgspec.structs.asdict(region)) for region in regions}
        )

    async def _register(self, request: pb.Region) -> pb.Empty:
        self._regions.register(Region(request.key, request.byte_size, request.offset, request.name))
        return pb.Empty()

    async def _unregister(self, request: pb.RegionRef) -> pb.Empty:
        self._regions.unregister(request.name)
        return pb.Empty()


class _InferReply(Reply):
    """Writes the result of a ModelInfer call."""

    call: Call
    options: OutputOptions

    def write(self, result: Result) -> None:
        if isinstance(result, Failure):
            self.call.abort(result)
        else:
            self.call.finish(grpc_codec.encode(result, self.options))
