"""The requests that a recording holds, and how to send them with stock clients."""

import queue
from dataclasses import dataclass, field

import grpc
import numpy as np
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from shoal_protos import tensorflow_pb2
from tests.support.clients import facts, inputs_for

# No key or session may expire while a slow machine loads the other models.
FLAGS = ("--retry-window-secs=3600", "--session-idle-secs=3600")


@dataclass
class Call:
    """One request. A session's has the handles of the session and of its callable."""

    model: str
    x: float
    sequence_id: int | str = 0
    start: bool = False
    key: int | str = 0
    parameters: dict = field(default_factory=dict)
    handles: tuple[str, int] | None = None

    def send(self, server):
        """Returns the `y` of each response, or the text of the error."""
        if self.handles:
            return self._run_callable(server)
        with server.grpc_client() as client:
            replies = self.open_stream(client)
            values = []
            while not isinstance(reply := replies.get(timeout=90), InferenceServerException):
                if (y := reply.as_numpy("y")) is not None:
                    values.append(y.item())
                if facts(reply)["triton_final_response"]:
                    return values
            return reply.message()

    def open_stream(self, client):
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer(
            self.model,
            inputs_for(tritonclient.grpc, {"x": np.float32([[self.x]])}),
            sequence_id=self.sequence_id,
            sequence_start=self.start,
            parameters=self.parameters | ({"request_id": self.key} if self.key else {}),
            enable_empty_final_response=True,
        )
        return replies

    def _run_callable(self, server):
        session, handle = self.handles
        shape = {"dim": [{"size": 1}, {"size": 1}]}
        feed = {"dtype": "DT_FLOAT", "tensor_shape": shape, "tensor_content": np.float32(self.x).tobytes()}
        request = tensorflow_pb2.RunCallableRequest(
            session_handle=session, handle=handle, feed=[feed], request_id=self.key
        )
        with grpc.insecure_channel(server.grpc) as channel:
            reply = channel.unary_unary("/tensorflow.MasterService/RunCallable")(request.SerializeToString(), 90)
        (fetch,) = tensorflow_pb2.RunCallableResponse.FromString(reply).fetch
        return list(fetch.float_val) or np.frombuffer(fetch.tensor_content, np.float32).tolist()
