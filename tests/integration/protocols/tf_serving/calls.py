"""Requests for the stock stubs."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import inference_pb2, input_pb2, predict_pb2


def named(name, signature="", version=None):
    choice = (
        {}
        if version is None
        else {"version_label": version}
        if isinstance(version, str)
        else {"version": {"value": version}}
    )
    return {"name": name, "signature_name": signature, **choice}


def predict_request(name, signature="", version=None, only=(), options=None, **inputs):
    protos = {alias: v if hasattr(v, "tensor_shape") else tf.make_tensor_proto(v) for alias, v in inputs.items()}
    return predict_pb2.PredictRequest(
        model_spec=named(name, signature, version), inputs=protos, output_filter=only, predict_streamed_options=options
    )


def arrays(response):
    return {alias: tf.make_ndarray(proto) for alias, proto in response.outputs.items()}


def example(**features):
    return tf.train.Example(features={"feature": {k: {"float_list": {"value": [v]}} for k, v in features.items()}})


def examples(*values):
    return input_pb2.Input(example_list={"examples": [example(x=value) for value in values]})


def multi_request(examples, *tasks):
    return inference_pb2.MultiInferenceRequest(
        input=examples, tasks=[{"model_spec": spec, "method_name": f"tensorflow/serving/{m}"} for m, spec in tasks]
    )


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code().name


def floats(values):
    return np.array(values, np.float32)
