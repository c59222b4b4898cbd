"""Inputs and clients that would harm the others if nothing contained them, and the models that they go to."""

import contextlib
import gzip
import json
import socket
import struct

import grpc
import numpy as np
import requests

from shoal_protos import kserve_pb2 as pb
from tests.support.models import XY, option, write_model

SEGFAULT, HANG, RAISE, INVALID, REFUSE, EXIT = range(-1, -7, -1)
FRAGILE = """
    import ctypes, itertools, logging, os
    import shoal

    class Fragile(shoal.Model):
        def load(self, context):
            logging.info("info from %s", context.name)
            logging.getLogger("library").debug("debug from %s", context.name)

        def infer(self, inputs):
            for row, (first, *_) in enumerate(inputs["x"].tolist()):
                if first == -1:
                    ctypes.string_at(0)
                elif first == -2:
                    sum(itertools.count())  # It never lets go of the GIL.
                elif first == -3:
                    raise ValueError("a secret")
                elif first == -4:
                    raise shoal.InvalidRequest("text too long")
                elif first == -5:
                    self.refuse(row, "no negatives")
                elif first == -6:
                    os._exit(1)
            return {"y": 2 * inputs["x"]}
"""
_BULKY = """
    import time
    import numpy as np
    import shoal

    class Bulky(shoal.Model):
        def infer(self, inputs):
            size, seconds = inputs["x"][0, :2]
            time.sleep(float(seconds))
            return {"y": np.ones((len(inputs["x"]), max(int(size) // 4, 1)), np.float32)}
"""
_ECHO = """
    import shoal

    class Echo(shoal.Model):
        def infer(self, inputs):
            return {"y": inputs["x"]}
"""
_INFER, _STREAM = (f"/inference.GRPCInferenceService/{name}" for name in ("ModelInfer", "ModelStreamInfer"))


def write_fragile(repository, name="fragile", instances=2, extra=""):
    config = f"{XY} instance_group {{ count: {instances} }} {option('shoal.max_execution_secs', 3)}"
    write_model(repository, name, config + (extra or "dynamic_batching {}"), FRAGILE)


def write_roomy_models(repository):
    """`bulky` takes the size of its reply and a time to sleep. `echo` and `words` return what they get."""
    write_model(repository, "bulky", XY, _BULKY)
    write_model(repository, "echo", XY, _ECHO)
    write_model(repository, "words", XY.replace("FP32", "STRING"), _ECHO)


def json_body(values, datatype="FP32"):
    tensor = {"name": "x", "datatype": datatype, "shape": [1, len(values)], "data": values}
    return json.dumps({"inputs": [tensor]}, separators=(",", ":")).encode()


def raw_message(model, array):
    tensor = pb.Tensor(name="x", datatype="FP32", shape=array.shape)
    return pb.InferRequest(model_name=model, inputs=[tensor], raw_input_contents=[array.tobytes()]).SerializeToString()


def channel_to(router, *options):
    """Returns a channel with a connection of its own."""
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(router.grpc, [*own, *options])


def _connect(router):
    host, port = router.http.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def _head(model, length):
    return b"POST /v2/models/%b/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (model.encode(), length)


@contextlib.contextmanager
def unread_stream(router, count, reply_bytes, busy_s=0, options=()):
    """Sends tiny requests on one gRPC stream. Yields its responses, which wait until someone reads them."""
    first, later = (raw_message("bulky", np.float32([[reply_bytes, seconds]])) for seconds in (busy_s, 0))
    with channel_to(router, *options) as channel:
        responses = channel.stream_stream(_STREAM)(iter([first, *[later] * (count - 1)]))
        yield responses  # A call that nothing refers to is cancelled.


@contextlib.contextmanager
def unread_pipelines(router, connections, reply_bytes, count=200):
    body = json.dumps(json.loads(json_body([reply_bytes, 0])) | {"parameters": {"binary_data_output": True}}).encode()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(_connect(router)) for _ in range(connections)]
        for connection in sockets:
            connection.sendall((_head("bulky", len(body)) + body) * count)
        yield sockets


@contextlib.contextmanager
def stalled_uploads(router, count, size_bytes):
    with contextlib.ExitStack() as stack:
        sockets, data = [stack.enter_context(_connect(router)) for _ in range(count)], bytes(size_bytes - 1)
        for connection in sockets:
            connection.sendall(_head("bulky", size_bytes))
            connection.sendall(data)
        yield sockets


def burst(router, count, size_bytes, connections=1, busy_s=0):
    """Sends large unary calls all at once, and returns their status codes."""
    array = np.zeros((1, size_bytes // 4), np.float32)
    array[0, 1] = busy_s
    message = raw_message("bulky", array)
    with contextlib.ExitStack() as stack:
        methods = [stack.enter_context(channel_to(router)).unary_unary(_INFER) for _ in range(connections)]
        calls = [methods[number % connections].future(message, timeout=300) for number in range(count)]
        return [call.code() for call in calls]


def heavy_requests(router, scale=1.0):
    """Returns legal requests that are slow to convert, by name. Each is a function that returns the reply's size."""
    floats, strings, zeros = (int(count * scale) for count in (2_000_000, 1_000_000, 30_000_000))
    values = np.random.default_rng(0).random(floats).round(7).tolist()

    def post(path, body, **headers):
        def send():
            response = requests.post(f"http://{router.http}{path}", body, headers={"Accept-Encoding": None} | headers)
            assert response.ok, response.text[:200]
            return len(response.content)

        return send

    def call(message):
        def send(payload=message.SerializeToString()):  # noqa: B008
            with channel_to(router) as channel:
                return len(channel.unary_unary(_INFER)(payload, timeout=120))

        return send

    words = pb.Tensor(name="x", datatype="BYTES", shape=[1, strings])
    typed = pb.Tensor(name="x", datatype="FP32", shape=[1, floats * 5], contents={"fp32_contents": values * 5})
    packed = gzip.compress(json_body([0] * zeros))
    return {
        "JSON": post("/v2/models/echo/infer", json_body(values)),
        "TensorFlow's REST": post("/v1/models/echo:predict", json.dumps({"instances": [values]}, separators=",:")),
        "generate": post("/v2/models/echo/generate", json.dumps({"x": values})),
        "gzip of zeros": post("/v2/models/bulky/infer", packed, **{"Content-Encoding": "gzip"}),
        "strings in JSON": post("/v2/models/words/infer", json_body(["ab"] * strings, "BYTES")),
        "strings in raw gRPC": call(
            pb.InferRequest(
                model_name="words", inputs=[words], raw_input_contents=[(struct.pack("<I", 2) + b"ab") * strings]
            )
        ),
        "typed gRPC": call(pb.InferRequest(model_name="echo", inputs=[typed])),
    }
