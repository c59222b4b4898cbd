"""One client's graph, and what TensorFlow's master service does with it."""

import itertools
import threading
import uuid
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shoal_cluster.backends.graph import Graph, Subgraph, to_tensor, translating_errors
from shoal_cluster.errors import Aborted, InvalidRequest, NotFound, TooLarge
from shoal_cluster.sequences.sessions import MAX_CALLABLES
from shoal_cluster.tensorflow import tensor_proto
from shoal_cluster.tensors import Array
from shoal_protos import tensorflow_pb2 as pb


class GraphSession:
    """Several threads may call it at once, since one step may wait for another, as at a queue."""

    def __init__(self, request: pb.CreateSessionRequest, max_bytes: int) -> None:
        config = tf.compat.v1.ConfigProto.FromString(request.config)
        config.allow_soft_placement = True  # The client's graph may name jobs and tasks, and there is one process.
        self._graph = Graph(config)
        self._max_bytes = max_bytes
        self._changing = threading.Lock()
        self._version = 0
        self._handles = itertools.count()
        self._callables: dict[int, Subgraph] = {}
        self._import(request.graph_def)

    def extend(self, request: pb.ExtendSessionRequest) -> pb.ExtendSessionResponse:
        with self._changing:
            if request.current_graph_version != self._version:
                raise Aborted(f"the graph is at version {self._version}, not {request.current_graph_version}")
            self._import(request.graph_def)
            self._version += 1
            return pb.ExtendSessionResponse(new_graph_version=self._version)

    def run_step(self, request: pb.RunStepRequest) -> pb.RunStepResponse:
        names = tuple(feed.name for feed in request.feed)
        subgraph = self._graph.subgraph(names, tuple(request.fetch), tuple(request.target), request.options)
        metadata = tf.compat.v1.RunMetadata()
        fetched = subgraph(self._arrays((feed.name, feed.tensor) for feed in request.feed), metadata)
        tensors = [pb.NamedTensor(name=n, tensor=_encode(a)) for n, a in zip(request.fetch, fetched, strict=True)]
        return pb.RunStepResponse(tensor=tensors, metadata=metadata.SerializeToString())

    def make_callable(self, request: pb.MakeCallableRequest) -> pb.MakeCallableResponse:
        with self._changing:
            if len(self._callables) >= MAX_CALLABLES:
                raise TooLarge(f"the session has {MAX_CALLABLES} callables; release some")
            subgraph = Subgraph(self._graph.session, request.options.SerializeToString())
            self._callables[handle := next(self._handles)] = subgraph
            return pb.MakeCallableResponse(handle=handle)

    def run_callable(self, request: pb.RunCallableRequest) -> pb.RunCallableResponse:
        if (subgraph := self._callables.get(request.handle)) is None:
            raise InvalidRequest(f"this session has no callable {request.handle}; it was released, or never made")
        feeds = self._arrays((f"feed {index}", feed) for index, feed in enumerate(request.feed))
        return pb.RunCallableResponse(fetch=map(_encode, subgraph(feeds)))

    def release_callable(self, request: pb.ReleaseCallableRequest) -> pb.Nothing:
        self._callables.pop(request.handle, None)
        return pb.Nothing()

    def list_devices(self, request: pb.SessionRef) -> pb.ListDevicesResponse:
        response = pb.ListDevicesResponse()
        for device in self._graph.session.list_devices():
            response.local_device.add(
                name=device.name,
                device_type=device.device_type,
                memory_limit=device.memory_limit_bytes,
                incarnation=device.incarnation % 2**64,
            )
        return response

    def _arrays(self, feeds: Iterable[tuple[str, pb.TensorProto]]) -> list[Array]:
        return [tensor.to_array() for tensor in tensor_proto.decode_all(feeds, self._max_bytes)]

    def _import(self, serialized: bytes) -> None:
        """An extension has only the new nodes, whose inputs may be old ones."""
        addition, graph = tf.compat.v1.GraphDef.FromString(serialized), self._graph.session.graph
        old, new = {operation.name for operation in graph.get_operations()}, {node.name for node in addition.node}
        if repeated := sorted(old & new):
            raise InvalidRequest(f"the graph already has a node {repeated[0]!r}")
        for node in addition.node:
            node.attr.pop("_class", None)  # Importing refuses to colocate with an old node, and need not here.
        inputs = {name for node in addition.node for name in node.input if name.lstrip("^").partition(":")[0] in old}
        try:
            with graph.as_default(), translating_errors():
                tf.import_graph_def(addition, {name: _stand_in(graph, name) for name in inputs}, name="")
        except (KeyError, ValueError) as error:
            kind = NotFound if "not registered" in str(error) else InvalidRequest
            raise kind(f"the graph cannot be imported: {error}") from None


def _stand_in(graph: Any, name: str) -> Any:
    """Only a tensor can be mapped, so a control input gets one that waits for its operation."""
    if not name.startswith("^"):
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    with graph.control_dependencies([graph.get_operation_by_name(name[1:])]):
        return tf.constant(0, name=f"after_{uuid.uuid4().hex}")


def _encode(array: Array) -> pb.TensorProto:
    return tensor_proto.encode(to_tensor(array))
