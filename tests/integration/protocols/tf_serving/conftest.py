import grpc
import pytest
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from tests.integration.protocols.tf_serving.calls import examples, named, predict_request
from tests.integration.protocols.tf_serving.exports import Zoo, export_tf1, write_warmup
from tests.support.models import XY, scaler, write_model
from tests.support.pipelines import DECOUPLED, REPEAT
from tests.support.serving import Served

SIGNS_CONFIG = """max_batch_size: 8 dynamic_batching {}
input { name: "example" data_type: TYPE_STRING dims: 1 }
output { name: "label" data_type: TYPE_STRING dims: 1 }
output { name: "value" data_type: TYPE_FP32 dims: 1 }"""
SIGNS = """
    import numpy as np
    import shoal

    class Signs(shoal.Model):
        signatures = {
            "classify": shoal.Signature.classify("example", classes="label", scores="value"),
            "regress": shoal.Signature.regress("example", "value"),
        }

        def infer(self, inputs):
            x = np.array([shoal.parse_example(row[0])["x"] for row in inputs["example"]], np.float32)
            return {"label": np.where(x < 0, "minus", "plus"), "value": abs(x)}
"""
IN_FOURS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 200000 }"


@pytest.fixture(scope="package")
def zoo(tmp_path_factory):
    vocabulary = tmp_path_factory.mktemp("assets") / "words.txt"
    vocabulary.write_text("ant\nbee\n")
    return Zoo(vocabulary)


@pytest.fixture(scope="package")
def listed(tmp_path_factory):
    """Returns a folder of models that only TensorFlow Serving's list names."""
    folder = tmp_path_factory.mktemp("listed")
    for version in (1, 2):
        write_model(folder, "scale", XY, scaler(version), version)
    # The file starts with a byte order mark, as Notepad saves it.
    (folder / "models.config").write_text(
        f"""\ufeffmodel_config_list {{ config {{  # größer
          name: "scale" base_path: "{folder}/scale/" model_platform: "tensorflow"
          model_version_policy {{ all {{}} }} version_labels {{ key: "stable" value: 1 }} }} }}""",
        newline="\r\n",
    )
    (folder / "batching.config").write_text("max_batch_size { value: 4 } batch_timeout_micros { value: 200000 }")
    return folder


@pytest.fixture(scope="package")
def server(tmp_path_factory, zoo, listed):
    repository = tmp_path_factory.mktemp("models")
    zoo.export(repository / "zoo/00000007")
    regress = {"model_spec": named("zoo", "regress"), "input": examples(1)}
    write_warmup(repository / "zoo/00000007", predict_log=predict_request("zoo", "count"), regress_log=regress)
    export_tf1(repository / "old/1/model.savedmodel", 0.5)
    (repository / "old/config.pbtxt").write_text(f'platform: "tensorflow_savedmodel" {IN_FOURS}')
    write_model(repository, "signs", SIGNS_CONFIG, SIGNS)
    write_model(repository, "repeat", XY + DECOUPLED, REPEAT)
    write_model(repository, "table", XY.replace("max_batch_size: 8", "").replace("-1", "[-1, -1]"), scaler(2))
    flags = [
        f"--model_config_file={listed}/models.config",
        "--enable_batching",
        f"--batching_parameters_file={listed}/batching.config",
        "--port=0",
        "--allow-graph-sessions",
        "--max-graph-sessions=2",
        "--grpc-max-input-size=5000000",
        "--max-stream-bytes=520000000",
        "--stream-idle-secs=3",
    ]
    with Served(repository, *flags) as served:
        yield served


@pytest.fixture(scope="package")
def channel(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return prediction_service_pb2_grpc.PredictionServiceStub(channel)


@pytest.fixture
def models(channel):
    return model_service_pb2_grpc.ModelServiceStub(channel)
