"""Runs the calls of TensorFlow's master service on a graph that a client has sent."""

import itertools
import threading
import uuid
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shoal_cluster.backends.tensorflow.graph import Graph, Subgraph, to_tensor, translating_errors
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Aborted, InvalidRequest, NotFound, TooLarge
from shoal_cluster.core.tensors import Array
from shoal_cluster.sequences.journal import MAX_CALLABLES
from shoal_protos import tensorflow_pb2 as pb


class GraphSession:
    """One client's TensorFlow session.

    Several threads may call it at once, because one step may wait for another, for example at a queue operation.
    """

    def __init__(self, request: pb.CreateSessionRequest, max_bytes: int) -> None:
        config = tf.compat.v1.ConfigProto.FromString(request.config)
        config.allow_soft_placement = True
        self._graph = Graph(config)
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._version = 0
        self._handles = itertools.count()
        self._callables: dict[int, Subgraph] = {}
        self._imported_names: dict[str, str] = {}
        self._import(request.graph_def)

    def extend(self, request: pb.ExtendSessionRequest) -> pb.ExtendSessionResponse:
        with self._lock:
            if request.current_graph_version != self._version:
                raise Aborted(f"the graph is at version {self._version}, not {request.current_graph_version}")
            self._import(request.graph_def)
            self._version += 1
            return pb.ExtendSessionResponse(new_graph_version=self._version)

    def run_step(self, request: pb.RunStepRequest) -> pb.RunStepResponse:
        groups = ([feed.name for feed in request.feed], request.fetch, request.target)
        subgraph = self._graph.subgraph(*(tuple(map(self._imported_name, names)) for names in groups), request.options)
        metadata = tf.compat.v1.RunMetadata()
        fetched = subgraph(self._arrays((feed.name, feed.tensor) for feed in request.feed), metadata)
        tensors = [pb.NamedTensor(name=n, tensor=_encode(a)) for n, a in zip(request.fetch, fetched, strict=True)]
        return pb.RunStepResponse(tensor=tensors, metadata=metadata.SerializeToString())

    def make_callable(self, request: pb.MakeCallableRequest) -> pb.MakeCallableResponse:
        with self._lock:
            if len(self._callables) >= MAX_CALLABLES:
                raise TooLarge(f"the session has {MAX_CALLABLES} callables; release some")
            for names in (request.options.feed, request.options.fetch, request.options.target):
                names[:] = list(map(self._imported_name, names))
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
        """Adds nodes to the graph. Their inputs may be nodes that were added earlier."""
        addition, graph = tf.compat.v1.GraphDef.FromString(serialized), self._graph.session.graph
        names = [node.name for node in addition.node]
        if repeated := sorted(self._imported_names.keys() & names):
            raise InvalidRequest(f"the graph already has a node {repeated[0]!r}")
        inputs = {name for node in addition.node for name in node.input if _node_of(name) in self._imported_names}
        try:
            for node in itertools.chain(addition.node, *(function.node_def for function in addition.library.function)):
                _place_locally(node)
            with graph.as_default(), translating_errors():
                input_map = {name: _input_tensor(graph, self._imported_name(name)) for name in inputs}
                operations = tf.import_graph_def(addition, input_map, names, name="") or ()
        except (KeyError, ValueError) as error:
            kind = NotFound if "not registered" in str(error) else InvalidRequest
            raise kind(f"the graph cannot be imported: {error}") from None
        self._imported_names |= {name: operation.name for name, operation in zip(names, operations, strict=True)}

    def _imported_name(self, name: str) -> str:
        """Translates a client's name. Importing renames a node whose name is the scope of an older node."""
        return name.replace(node := _node_of(name), self._imported_names.get(node, node), 1)


def _node_of(name: str) -> str:
    return name.removeprefix("^").partition(":")[0]


def _place_locally(node: Any) -> None:
    """Removes the node's job and task, because there is only one process.

    It also removes colocation constraints, which an import cannot resolve against earlier nodes.
    """
    node.device = tf.DeviceSpec.from_string(node.device).replace(job=None, replica=None, task=None).to_string()
    node.attr.pop("_class", None)


def _input_tensor(graph: Any, name: str) -> Any:
    """Returns the tensor for an input map. For a control input, that is a constant that waits for the operation."""
    if not name.startswith("^"):
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    with graph.control_dependencies([graph.get_operation_by_name(name[1:])]):
        return tf.constant(0, name=f"after_{uuid.uuid4().hex}")


def _encode(array: Array) -> pb.TensorProto:
    return tensor_proto.encode(to_tensor(array))
