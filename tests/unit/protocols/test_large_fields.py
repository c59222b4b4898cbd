"""Large tensors pass protobuf by, and the messages are the same as if they had not."""

from pathlib import Path

import numpy as np
import pytest

from shoal.protocols import large_fields
from shoal.protocols.kserve import grpc_codec
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.tf_serving.serving_api import LARGE_INPUTS, encode_prediction
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import LARGE_BYTES, Tensor
from shoal_protos import kserve_pb2, serving_pb2
from tests.support.models import XY
from tests.support.specs import spec_of

LARGE, SMALL = (Tensor.from_array(np.arange(count, dtype=np.float32)) for count in (LARGE_BYTES, 3))
TENSORS = {"a": LARGE, "b": SMALL, "c": Tensor.from_array(np.ones(LARGE_BYTES))}


def test_a_large_kserve_input_is_a_view_of_the_received_message():
    inputs = [{"name": name, "datatype": t.datatype, "shape": t.shape} for name, t in TENSORS.items()]
    raw = [tensor.data for tensor in TENSORS.values()]
    payload = kserve_pb2.InferRequest(inputs=inputs, raw_input_contents=raw).SerializeToString()
    request, _ = grpc_codec.decode(spec_of(XY), *grpc_codec.parse(payload), Regions(Path(), False, 0))
    assert request.inputs == TENSORS
    assert request.inputs["a"].data.obj is payload is request.inputs["c"].data.obj


def test_a_large_predict_input_is_a_view_of_the_received_message():
    protos = {name: tensor_proto.encode(tensor) for name, tensor in TENSORS.items()}
    payload = serving_pb2.PredictRequest(inputs=protos).SerializeToString()
    request, views = large_fields.parse(serving_pb2.PredictRequest, payload, LARGE_INPUTS)
    tensors = {name: tensor_proto.decode(name, proto, 0, views) for name, proto in request.inputs.items()}
    assert tensors == TENSORS and tensors["a"].data.obj is payload


def test_large_kserve_outputs_are_written_in_their_places():
    response, options = Response(TENSORS, {"p": 1}), OutputOptions(spec_of(XY), "id")
    unary = kserve_pb2.InferResponse.FromString(grpc_codec.encode(response, options))
    streamed = kserve_pb2.StreamResponse.FromString(grpc_codec.encode_for_stream(response, options)).infer_response
    for message in (unary, streamed):
        assert message.raw_output_contents == [tensor.data for tensor in TENSORS.values()]
        assert (message.id, message.parameters["p"].int64_param) == ("id", 1)


@pytest.mark.parametrize("typed", [False, True])
def test_large_predict_outputs_are_written_in_their_places(typed):
    others = {str(dtype): Tensor.from_array(np.ones(LARGE_BYTES, dtype)) for dtype in (bool, np.int64, np.float16, "S")}
    outputs, named = TENSORS | others, serving_pb2.ModelSpec(name="m")
    protos = {name: tensor_proto.encode(tensor, typed=typed) for name, tensor in outputs.items()}
    response = serving_pb2.PredictResponse.FromString(encode_prediction(outputs, named, typed=typed))
    assert response == serving_pb2.PredictResponse(outputs=protos, model_spec=named)
