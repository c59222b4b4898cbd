import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2 as their_health
from tritonclient.grpc import service_pb2 as theirs

from shoal_protos import health_pb2, kserve_pb2
from tests.support.models import ROOT

METHODS = {
    "ServerLive": ("Empty", "Liveness"),
    "ServerReady": ("Empty", "Readiness"),
    "ServerMetadata": ("Empty", "ServerMetadata"),
    "ModelReady": ("ModelRef", "Readiness"),
    "ModelMetadata": ("ModelRef", "ModelMetadata"),
    "ModelConfig": ("ModelRef", "ConfigResponse"),
    "ModelStatistics": ("ModelRef", "StatisticsResponse"),
    "ModelInfer": ("InferRequest", "InferResponse"),
    "ModelStreamInfer": ("InferRequest", "StreamResponse"),
    "RepositoryIndex": ("IndexRequest", "IndexResponse"),
    "RepositoryModelLoad": ("ControlRequest", "Empty"),
    "SystemSharedMemoryStatus": ("RegionRef", "RegionsResponse"),
    "SystemSharedMemoryRegister": ("Region", "Empty"),
    "SystemSharedMemoryUnregister": ("RegionRef", "Empty"),
    "RepositoryModelUnload": ("ControlRequest", "Empty"),
}


def outline(message):
    """Everything about a message that the wire, the text format or JSON can see."""
    return {
        field.number: (
            field.name,
            field.type,
            field.is_repeated,
            field.containing_oneof and field.containing_oneof.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and outline(field.message_type),
        )
        for field in message.fields
    }


@pytest.mark.parametrize("name", METHODS)
def test_messages_match_tritons(name):
    method = theirs.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[name]
    ours = [outline(getattr(kserve_pb2, message).DESCRIPTOR) for message in METHODS[name]]
    assert ours == [outline(method.input_type), outline(method.output_type)]


def test_health_messages_match_the_standard():
    assert outline(health_pb2.CheckRequest.DESCRIPTOR) == outline(their_health.HealthCheckRequest.DESCRIPTOR)
    assert outline(health_pb2.CheckResponse.DESCRIPTOR) == outline(their_health.HealthCheckResponse.DESCRIPTOR)


def test_generated_code_is_up_to_date(tmp_path):
    protos = ROOT / "protos"
    sources = sorted(protos.glob("shoal_protos/*.proto"))
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", f"--python_out={tmp_path}", *sources], check=True
    )
    for source in sources:
        generated = f"shoal_protos/{source.stem}_pb2.py"
        assert (tmp_path / generated).read_text() == (protos / generated).read_text()
