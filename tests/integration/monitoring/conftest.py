import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.models import XY, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.serving import Served
from tests.support.stateful import IMPLICIT, IO, STATE, sequences

ODD_NAME = '<img src=x onerror=alert(1)> "größe"'
LOUD = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            pb.Logger.log_verbose("a verbose remark")
            raise ValueError("first line\\nERROR forged \\x1b[2J")
"""


@pytest.fixture(scope="package")
def collector():
    """An OTLP endpoint, whose `spans` fill up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            listener.spans += [s for r in export.resource_spans for scope in r.scope_spans for s in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.spans = []
        threading.Thread(target=listener.serve_forever).start()
        yield listener
        listener.shutdown()


@pytest.fixture(scope="package")
def server(tmp_path_factory, collector):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, ODD_NAME, XY + 'instance_group { host_policy: "small" }', scaler(2))
    write_model(repository, "probe", XY + "dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
    write_model(repository, "sum", IO + sequences(STATE % ""), IMPLICIT)
    write_model(repository, "loud", XY.replace("FP32", "STRING", 1), LOUD)
    (write_model(repository, "twice", ensemble("probe x>half", "probe half>y")) / "1/model.py").unlink()
    flags = [
        "--routers=2",
        "--model-control-mode=explicit",
        "--load-model=*",
        "--allow-file-upload",
        "--log-format=json",
        "--host-policy=small,cpus=0.1",
        f"--trace-config=opentelemetry,url=http://127.0.0.1:{collector.server_port}/v1/traces",
        "--trace-config=rate=0",
    ]
    with Served(repository, *flags) as served:
        yield served
