from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import predict_pb2

import shoal
from tests.integration.protocols.tf_serving.calls import arrays, floats, named, predict_request, refusal
from tests.integration.protocols.tf_serving.exports import TYPES
from tests.support.clients import infer

X = floats([[1, -2, 3, 0.5]])


def test_predict_gives_what_tensorflow_computes_in_typed_fields(stub, zoo):
    response = stub.Predict(predict_request("zoo", x=X))
    np.testing.assert_allclose(response.outputs["y"].float_val, zoo.serving_default(X)["y"][0], rtol=1e-6)
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("zoo", 7, "serving_default")
    assert list(stub.Predict(predict_request("zoo", only=["same"], x=X)).outputs) == ["same"]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_encoding_reads_as_tensorflow_reads_it(stub, dtype):
    values = tf.constant([["a", ""], ["bc", "é"]]) if dtype == "string" else tf.cast([[1, 0], [3, 100]], dtype)
    raw = TensorProto.FromString(tf.io.serialize_tensor(values).numpy())
    one_for_all = tf.make_tensor_proto(values[1, 0].numpy(), shape=[3])
    for proto in (raw, tf.make_tensor_proto(values), one_for_all, TensorProto(dtype=raw.dtype)):
        answer = stub.Predict(predict_request("zoo", dtype, x=proto)).outputs["y"]
        expected = tf.io.parse_tensor(proto.SerializeToString(), dtype).numpy()
        assert not answer.tensor_content
        np.testing.assert_array_equal(tf.make_ndarray(answer), expected)


def test_assets_defaults_and_warmup_records(stub, zoo):
    assert arrays(stub.Predict(predict_request("zoo", "look_up", words=["bee", "cow"])))["ids"].tolist() == [1, -1]
    np.testing.assert_array_equal(arrays(stub.Predict(predict_request("zoo", "scale", x=X)))["y"], zoo.scale(X)["y"])
    assert arrays(stub.Predict(predict_request("zoo", "count")))["calls"] == 2


def test_concurrent_calls_share_a_batch_and_odd_ones_run_alone(server, stub):
    before = server.statistics("old")["execution_count"]
    inputs = [floats([[n]]) for n in range(4)] + [floats(4), floats([1, 2, 5]), floats(np.ones((9, 1)))]
    calls = [stub.Predict.future(predict_request("old", x=x)) for x in inputs]
    for x, call in zip(inputs, calls, strict=True):
        np.testing.assert_array_equal(arrays(call.result())["y"], x * 0.5 + 2, strict=True)
    assert server.statistics("old")["execution_count"] - before == 4


def test_an_output_that_turns_out_to_have_no_batch_axis_is_computed_for_each_request(stub):
    calls = [stub.Predict.future(predict_request("zoo", "total", x=X + 10 * n)) for n in range(4)]
    assert [arrays(call.result())["y"].tolist() for call in calls] == [(X[0] + 10 * n).tolist() for n in range(4)]


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (predict_pb2.PredictRequest(), "INVALID_ARGUMENT"),
        (predict_request("nope", x=X), "NOT_FOUND"),
        (predict_request("zoo", version=0, x=X), "NOT_FOUND"),
        (predict_request("zoo", version="canary", x=X), "INVALID_ARGUMENT"),
        (predict_request("zoo", "nope", x=X), "FAILED_PRECONDITION"),
        (predict_request("zoo", "__saved_model_init_op"), "FAILED_PRECONDITION"),
        (predict_request("zoo"), "INVALID_ARGUMENT"),
        (predict_request("zoo", x=X, extra=X), "INVALID_ARGUMENT"),
        (predict_request("zoo", x=X.astype(float)), "INVALID_ARGUMENT"),
        (predict_request("zoo", x=X[:, :3]), "INVALID_ARGUMENT"),
        (predict_request("zoo", only=["y", "y"], x=X), "INVALID_ARGUMENT"),
        (predict_request("zoo", only=["z"], x=X), "INVALID_ARGUMENT"),
        (predict_request("zoo", x=tf.make_tensor_proto(1.0, shape=[2**28, 4])), "INVALID_ARGUMENT"),
        (predict_request("scale", x=floats([1])), "INVALID_ARGUMENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_upstreams_codes(stub, request_, code):
    assert refusal(stub.Predict, request_) == code


def test_other_backends_answer_by_version_and_by_label(stub):
    answers = [stub.Predict(predict_request("scale", version=v, x=floats([[5]]))) for v in (None, 1, "stable")]
    assert [(a.model_spec.version.value, *a.outputs["y"].float_val) for a in answers] == [(2, 10), (1, 5), (1, 5)]


def test_an_idempotency_key_is_honoured(stub):
    request, key = predict_request("zoo", "count"), [("idempotency-key", "once")]
    first, again, other = (
        stub.Predict(request, metadata=key),
        stub.Predict(request, metadata=key),
        stub.Predict(request),
    )
    assert arrays(first)["calls"] == arrays(again)["calls"] == arrays(other)["calls"] - 1


def test_metadata_is_the_saved_models_own(server, stub):
    def signatures(model):
        response = stub.GetModelMetadata(
            metadata_pb2.GetModelMetadataRequest(model_spec=named(model), metadata_field=["signature_def"])
        )
        found = metadata_pb2.SignatureDefMap()
        assert response.metadata["signature_def"].Unpack(found)
        return dict(found.signature_def)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        saved = tf.compat.v1.saved_model.load(session, ["serve"], str(server.repository / "zoo/00000007"))
    assert signatures("zoo") == dict(saved.signature_def)
    assert signatures("scale")["serving_default"].inputs["x"].dtype == tf.float32.as_datatype_enum
    assert (
        refusal(stub.GetModelMetadata, metadata_pb2.GetModelMetadataRequest(model_spec=named("zoo")))
        == "INVALID_ARGUMENT"
    )


def test_saved_models_answer_kserve_calls_in_both_layouts(server, zoo):
    with server.grpc_client() as client:
        np.testing.assert_allclose(infer(client, "zoo", {"x": X}).as_numpy("y"), zoo.serving_default(X)["y"], rtol=1e-6)
    assert server.y("old", 4) == 4


def test_the_python_client_names_signatures_and_labels(server):
    with shoal.connect(server.grpc) as connection:
        assert connection.predict("zoo", {"words": ["ant"]}, signature="look_up", outputs=["ids"]) == {"ids": [0]}
        assert connection.predict("scale", {"x": floats([[5]])}, version="stable") == {"y": [[5]]}
        with pytest.raises(shoal.FailedPrecondition):
            connection.predict("zoo", {}, signature="nope")


def test_the_router_has_not_imported_tensorflow(server):
    assert "libtensorflow" not in Path(f"/proc/{server.status()['routers'][0]['pid']}/maps").read_text()
