"""A running server, as a Python object."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy.typing as npt

from shoal.client.channels import Channels, mint_request_id
from shoal.client.sessions import Session
from shoal.kserve.grpc_codec import set_parameters
from shoal_cluster.errors import InvalidRequest
from shoal_cluster.request import Parameters
from shoal_cluster.tensors import Array, Tensor, to_tensor
from shoal_protos import kserve_pb2 as pb


def connect(address: str | Sequence[str] = "localhost:8001", *, retry_for_s: float = 20) -> "Server":
    """Attaches to a server by the gRPC address of one router, or of several to fail over between.

    A call that finds no router, or is refused as unavailable, is repeated for up to `retry_for_s`. Keep that
    below the server's retry window.
    """
    if not address:
        raise InvalidRequest("connect needs at least one address")
    return Server(Channels([address] if isinstance(address, str) else list(address), retry_for_s))


class Server:
    """Safe to share between threads."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels

    def infer(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        version: int | None = None,
        outputs: Sequence[str] = (),
        priority: int = 0,
        correlation_id: int | str = 0,
        start: bool = False,
        end: bool = False,
        request_id: int | str | None = None,
        parameters: Parameters | None = None,
        timeout_s: float | None = None,
    ) -> dict[str, Array]:
        """Runs one request. A step of a sequence gets a `request_id` unless it has one, so its retries are safe."""
        if request_id is None:
            request_id = mint_request_id() if correlation_id else 0
        request = pb.InferRequest(model_name=model, model_version="" if version is None else str(version))
        for name, value in inputs.items():
            tensor = to_tensor(name, value)
            request.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
            request.raw_input_contents.append(bytes(tensor.data))
        for name in outputs:
            request.outputs.add(name=name)
        steering: Parameters = {"priority": priority, "request_id": request_id, "sequence_id": correlation_id}
        steering |= {"sequence_start": start, "sequence_end": end}
        set_parameters(request, (parameters or {}) | {name: value for name, value in steering.items() if value})
        reply = self._channels.call(
            "/inference.GRPCInferenceService/ModelInfer",
            request,
            pb.InferResponse,
            timeout_s,
            repeatable=bool(request_id or not correlation_id),
        )
        return {
            output.name: Tensor(output.datatype, tuple(output.shape), data).to_array()
            for output, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }

    def create_session(self, model: str, version: int | None = None) -> Session:
        """The session stays on the version that it starts with, whatever is loaded later."""
        return Session(self._channels, model, version)

    def close(self) -> None:
        """Disconnects. The server goes on."""
        self._channels.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
