import numpy as np
import pytest

from shoal_cluster.core.tensors import DTYPES
from tests.support.models import XY, onnx_model, option, scaler, write_model
from tests.support.pipelines import CALLER, DECOUPLED, REPEAT, ensemble
from tests.support.serving import Served
from tests.support.stateful import CONTROLS, IMPLICIT, IO, ONNX_SUM, PRIVATE, STATE, sequences

ECHO = """
    import shoal

    class Echo(shoal.Model):
        def infer(self, inputs):
            (array,) = inputs.values()
            return {f"out_{name}": inputs.get(name, array[:, :0].astype(dtype)) for name, dtype in self.dtypes.items()}

        def load(self, context):
            from shoal_cluster.core.tensors import DTYPES
            self.dtypes = DTYPES
"""
QUEUES = """dynamic_batching {
    priority_levels: 3 default_priority_level: 2
    priority_queue_policy { key: 3 value { max_queue_size: 10 } }
}"""
ONE_INSTANCE = "instance_group { count: 1 }"
LINK_PORTS = range(21000, 21200)
SETUPS = {
    "socket": ["--local-link=socket", "--node-link=socket"],
    "ray": ["--local-link=ray", "--node-link=ray"],
}


@pytest.fixture(scope="package", params=["socket", pytest.param("ray", marks=pytest.mark.long)])
def server(request, tmp_path_factory):
    """The two set-ups together cover both kinds of link."""
    repository = tmp_path_factory.mktemp("models")
    tensors = "".join(
        f'input {{ name: "{name}" {kind} optional: true }} output {{ name: "out_{name}" {kind} }}\n'
        for name in DTYPES
        for kind in [f"data_type: TYPE_{name.replace('BYTES', 'STRING')} dims: -1"]
    )
    write_model(repository, "echo", f"max_batch_size: 8 {tensors} dynamic_batching {{}}", ECHO)
    write_model(repository, "probe", XY + QUEUES + option("shoal.check_outputs", "true"))
    # Only the router may use this one: an instance that has had several senders is sent smaller batches.
    write_model(repository, "queues", XY + QUEUES)
    write_model(repository, "ordered", XY + "instance_group { count: 2 } dynamic_batching { preserve_ordering: true }")
    labelled = XY.replace('"y"', '"y" label_filename: "labels.txt"') + "version_policy { all {} }"
    for version in (1, 2):
        write_model(repository, "scale", labelled, scaler(version), version, {"labels.txt": b"ant\nbee\ncat\n"})
    graph = onnx_model("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
    write_model(repository, "negate", ONE_INSTANCE, graph)
    seed = 'initial_state { name: "seed" data_type: TYPE_FP32 dims: 1 data_file: "seed" }'
    files = {"initial_state/seed": np.float32(100).tobytes()}
    write_model(repository, "onnx_sum", IO + sequences(STATE % seed) + ONE_INSTANCE, onnx_model(ONNX_SUM), files=files)
    write_model(repository, "direct", IO + sequences(CONTROLS + STATE % "", "direct {}"), IMPLICIT)
    write_model(repository, "private", IO + sequences(CONTROLS, idle_s=2), PRIVATE)
    write_model(repository, "repeat", XY + DECOUPLED, REPEAT)
    write_model(repository, "repeat_steps", XY + DECOUPLED + sequences(""), REPEAT)
    write_model(repository, "caller", XY, CALLER)
    both = XY + 'output { name: "z" data_type: TYPE_FP32 dims: -1 }\n'
    for name, config in {
        "times4": ensemble("scale half>y", "scale x>half"),
        "nested": ensemble("times4 x>y", "probe x>z", tensors=both),
        "probed": ensemble("scale x>doubled", "probe doubled>y", extra="max_inflight_requests: 2"),
        "summed": ensemble("scale x>doubled", "onnx_sum doubled>y", tensors=IO),
        "streamed": ensemble("repeat x>each", "scale each>y"),
    }.items():
        (write_model(repository, name, config) / "1/model.py").unlink()
    flags = ("--allow-client-shm", "--http-max-input-size=8000000", f"--link-ports={LINK_PORTS[0]}-{LINK_PORTS[-1]}")
    with Served(repository, *flags, *SETUPS[request.param]) as served:
        yield served


@pytest.fixture
def grpc_client(server):
    with server.grpc_client() as client:
        yield client


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    with getattr(server, f"{request.param}_client")() as client:
        yield client
