"""Serves gRPC reflection. It lists upstream's services and methods, with Shoal's wire-compatible messages."""

from collections.abc import Iterable

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from shoal.transports.grpc_methods import Methods, StreamCall
from shoal_protos import health_pb2 as health
from shoal_protos import kserve_pb2 as kserve
from shoal_protos import serving_pb2 as serving
from shoal_protos import tensorflow_pb2 as master

SERVICES: dict[str, dict[str, tuple[type[Message], type[Message]]]] = {
    "inference.GRPCInferenceService": {
        "ServerLive": (kserve.Empty, kserve.Liveness),
        "ServerReady": (kserve.Empty, kserve.Readiness),
        "ServerMetadata": (kserve.Empty, kserve.ServerMetadata),
        "ModelReady": (kserve.ModelRef, kserve.Readiness),
        "ModelMetadata": (kserve.ModelRef, kserve.ModelMetadata),
        "ModelConfig": (kserve.ModelRef, kserve.ConfigResponse),
        "ModelStatistics": (kserve.ModelRef, kserve.StatisticsResponse),
        "ModelInfer": (kserve.InferRequest, kserve.InferResponse),
        "ModelStreamInfer": (kserve.InferRequest, kserve.StreamResponse),
        "RepositoryIndex": (kserve.IndexRequest, kserve.IndexResponse),
        "RepositoryModelLoad": (kserve.ControlRequest, kserve.Empty),
        "RepositoryModelUnload": (kserve.ControlRequest, kserve.Empty),
        "SystemSharedMemoryStatus": (kserve.RegionRef, kserve.RegionsResponse),
        "SystemSharedMemoryRegister": (kserve.Region, kserve.Empty),
        "SystemSharedMemoryUnregister": (kserve.RegionRef, kserve.Empty),
        "CudaSharedMemoryStatus": (kserve.RegionRef, kserve.Empty),
        "CudaSharedMemoryUnregister": (kserve.RegionRef, kserve.Empty),
        "TraceSetting": (kserve.TraceSettings, kserve.TraceSettings),
        "LogSettings": (kserve.LogSettings, kserve.LogSettings),
    },
    "tensorflow.serving.PredictionService": {
        "Predict": (serving.PredictRequest, serving.PredictResponse),
        "PredictStreamed": (serving.PredictRequest, serving.PredictResponse),
        "Classify": (serving.ExamplesRequest, serving.ClassifyResponse),
        "Regress": (serving.ExamplesRequest, serving.RegressResponse),
        "MultiInference": (serving.MultiInferenceRequest, serving.MultiInferenceResponse),
        "GetModelMetadata": (serving.MetadataRequest, serving.MetadataResponse),
    },
    "tensorflow.serving.ModelService": {
        "GetModelStatus": (serving.StatusRequest, serving.StatusResponse),
        "HandleReloadConfigRequest": (serving.ReloadRequest, serving.ReloadResponse),
    },
    "tensorflow.MasterService": {
        "CreateSession": (master.CreateSessionRequest, master.CreateSessionResponse),
        "ExtendSession": (master.ExtendSessionRequest, master.ExtendSessionResponse),
        "RunStep": (master.RunStepRequest, master.RunStepResponse),
        "MakeCallable": (master.MakeCallableRequest, master.MakeCallableResponse),
        "RunCallable": (master.RunCallableRequest, master.RunCallableResponse),
        "ReleaseCallable": (master.ReleaseCallableRequest, master.Nothing),
        "ListDevices": (master.SessionRef, master.ListDevicesResponse),
        "CloseSession": (master.SessionRef, master.Nothing),
    },
    "grpc.health.v1.Health": {
        "Check": (health.CheckRequest, health.CheckResponse),
        "Watch": (health.CheckRequest, health.CheckResponse),
    },
    "shoal.Operations": {"Status": (Empty, StringValue), "Traffic": (Struct, Empty), "Rollback": (StringValue, Empty)},
}
_PATHS = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]


def reflection_of(methods: Methods) -> Methods:
    """Returns the reflection service that describes `methods`. Raises KeyError if SERVICES lacks one of them."""
    pool = descriptor_pool.DescriptorPool()
    for file in (health, kserve, serving):
        _add_with_imports(pool, file.DESCRIPTOR)
    for known in (Empty, Struct):
        _add_with_imports(pool, known.DESCRIPTOR.file)
    for service in SERVICES:
        pool.Add(_describe_service(service, [*methods.unary, *methods.streaming], methods.streaming))
    servicer = ReflectionServicer(list(SERVICES), pool)
    return Methods(streaming=dict.fromkeys(_PATHS, lambda call: _Reflection(servicer, call)))


class _Reflection:
    """The handler of one reflection stream, which passes each request to grpcio's servicer."""

    def __init__(self, servicer: ReflectionServicer, call: StreamCall) -> None:
        self._servicer = servicer
        self._call = call

    def receive(self, payload: bytes) -> None:
        for response in self._servicer.ServerReflectionInfo([ServerReflectionRequest.FromString(payload)], None):
            self._call.send(response.SerializeToString())

    def half_close(self) -> None:
        self._call.finish()


def _describe_service(
    service: str, paths: Iterable[str], streaming: Iterable[str]
) -> descriptor_pb2.FileDescriptorProto:
    package, _, name = service.rpartition(".")
    file = descriptor_pb2.FileDescriptorProto(name=f"{service}.proto", package=package, syntax="proto3")
    described, imports = file.service.add(name=name), set()
    for path in (path for path in paths if path.startswith(f"/{service}/")):
        method = path.rpartition("/")[2]
        request, response = (kind.DESCRIPTOR for kind in SERVICES[service][method])
        imports |= {request.file.name, response.file.name}
        described.method.add(
            name=method,
            input_type=f".{request.full_name}",
            output_type=f".{response.full_name}",
            client_streaming=path in streaming and method != "Watch",
            server_streaming=path in streaming,
        )
    if name == "PredictionService":  # GetModelMetadata's reply names this type in an Any field.
        master.Signatures.DESCRIPTOR.CopyToProto(signatures := file.message_type.add())
        signatures.name, signatures.field[0].type_name = "SignatureDefMap", signatures.nested_type[0].name
        imports.add(master.DESCRIPTOR.name)
    file.dependency.extend(sorted(imports))
    return file


def _add_with_imports(pool: descriptor_pool.DescriptorPool, file: FileDescriptor) -> None:
    for imported in file.dependencies:
        _add_with_imports(pool, imported)
    described = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    # Shoal's messages hold examples as bytes. They are described as messages so that grpcurl users can type them.
    if file is serving.DESCRIPTOR:
        (examples,) = (message for message in described.message_type if message.name == "Input")
        for field in (field for kind in examples.nested_type for field in kind.field):
            field.type, field.type_name = field.TYPE_MESSAGE, f".{master.Example.DESCRIPTOR.full_name}"
    pool.Add(described)
