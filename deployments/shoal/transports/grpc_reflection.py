"""Serves gRPC reflection. It lists upstream's services and methods, with Shoal's wire-compatible messages."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from shoal.transports.grpc_methods import Methods, Rpc, StreamCall
from shoal_protos import serving_pb2 as serving
from shoal_protos import tensorflow_pb2 as master

_PATHS = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]


def reflection_of(methods: Methods) -> Methods:
    """Returns the reflection service that describes `methods`."""
    pool = descriptor_pool.DescriptorPool()
    for service, rpcs in methods.services.items():
        kinds: list[Any] = [kind for rpc in rpcs for kind in (rpc.request, rpc.response)]
        for file in dict.fromkeys(kind.DESCRIPTOR.file for kind in kinds):
            _add_with_imports(pool, file)
        pool.Add(_describe_service(service, rpcs))
    servicer = ReflectionServicer(list(methods.services), pool)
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


def _describe_service(service: str, rpcs: Iterable[Rpc]) -> descriptor_pb2.FileDescriptorProto:
    package, _, name = service.rpartition(".")
    file = descriptor_pb2.FileDescriptorProto(name=f"{service}.proto", package=package, syntax="proto3")
    described, imports = file.service.add(name=name), set()
    for rpc in rpcs:
        request, response = rpc.request.DESCRIPTOR, rpc.response.DESCRIPTOR
        imports |= {request.file.name, response.file.name}
        described.method.add(
            name=rpc.name,
            input_type=f".{request.full_name}",
            output_type=f".{response.full_name}",
            client_streaming=rpc.takes_stream,
            server_streaming=rpc.sends_stream,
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
