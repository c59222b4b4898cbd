"""Runs SavedModels of TensorFlow 1 and 2."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from shoal_cluster.backends.base import ArrayBackend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.completion import TensorMetadata, can_batch, complete_config, keeps_rows_in_trial
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.tensorflow import graph
from shoal_cluster.backends.tensorflow.graph import Graph, to_tensor
from shoal_cluster.backends.tensorflow.header import folder_of, kserve_signature, require_listed, tags_of
from shoal_cluster.backends.tensorflow.tasks import Tasks
from shoal_cluster.backends.tensorflow.turns import TurnAssembler
from shoal_cluster.config import signatures
from shoal_cluster.config.defaults import SAVED_MODEL_FILES
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import ConfigError, ShoalError
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import DTYPES, Array, join_array
from shoal_protos import serving_pb2 as pb
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.tensorflow_pb2 import Signature, Signatures, TensorInfo

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_WARMUP_RECORDS = 1000
_MAX_WARMUP_BYTES = 2**31
_log = logging.getLogger(__name__)


class SavedModelBackend(ArrayBackend):
    """The backend that runs a SavedModel in a TensorFlow session.

    A KServe request names tensors by the aliases of one signature. A TensorFlow Serving request arrives with its
    aliases already resolved to the names of tensors in the graph.
    """

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        self._has_serving_layout = config.default_model_filename in SAVED_MODEL_FILES
        self._folder = folder_of(config, context)
        self._graph = Graph(_session_config(context))
        try:
            with self._graph.session.graph.as_default():
                loaded = tf.compat.v1.saved_model.load(self._graph.session, tags_of(context), str(self._folder))
        except Exception as error:  # TensorFlow's exceptions have no common base class.
            raise ConfigError(f"TensorFlow cannot open {self._folder}; copy or export it again: {error}") from None
        known = {name: Signature.FromString(s.SerializeToString()) for name, s in loaded.signature_def.items()}
        self._signatures = Signatures(signature_def=known)
        self._kserve = kserve_signature(known, context)
        served = [self._kserve] if config.HasField("sequence_batching") else known.values()
        fetches = [i.name for s in served if s is not known.get(signatures.INITIALIZER) for i in s.outputs.values()]
        self.own_state = graph.own_state_of(self._graph.session.graph, loaded.graph_def, fetches)

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        if config.input and config.output:
            return
        inputs, outputs = _kserve_tensors(self._kserve.inputs), _kserve_tensors(self._kserve.outputs)
        if config.max_batch_size and not can_batch(inputs, outputs):
            _log.warning("model %r is not batched: its signature has a tensor without a free first size", config.name)
            config.max_batch_size = 0
        # TensorFlow Serving batches only when it is asked to.
        asked = not self._has_serving_layout or config.HasField("dynamic_batching")

        def keeps_rows() -> bool:
            may_try = self.own_state is not OwnState.CERTAIN  # A trial would change the variables.
            return may_try and keeps_rows_in_trial(inputs, lambda arrays: self.compute(arrays, list(outputs)).values())

        complete_config(config, inputs, outputs, default_max_batch_size if asked else 0, keeps_rows)
        if not all(info.tensor_shape.dim for info in self._kserve.outputs.values()):
            config.parameters["shoal.check_outputs"].string_value = "false"  # Old exports omit the shapes.

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        if spec.is_graph:
            spec.signatures = self._signatures.SerializeToString(deterministic=True)
        require_listed(self._kserve, spec.config)
        self._warm_up()

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        signature, feeds = self._kserve, {}
        for alias, info in signature.inputs.items():
            if alias in inputs:
                # A config cannot describe a scalar, so it has dims: [1] for one.
                is_scalar = inputs[alias].shape == (1,) and not info.tensor_shape.ListFields()
                feeds[info.name] = inputs[alias].reshape(()) if is_scalar else inputs[alias]
            elif alias in signature.defaults:
                feeds[info.name] = tensor_proto.decode(alias, signature.defaults[alias], _MAX_WARMUP_BYTES).to_array()
        subgraph = self._graph.subgraph(tuple(feeds), tuple(signature.outputs[alias].name for alias in outputs))
        return dict(zip(outputs, map(np.atleast_1d, subgraph(list(feeds.values()))), strict=True))

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        """Runs a batch. If it fails, each request runs again alone, so that a bad example fails only its sender."""
        if self.spec.stateful:  # A failed batch may have changed the state, so the instance must see it raise.
            return super().run(requests, execution)
        together = (
            self._run_on_graph if requests[0].addressing else lambda some: ArrayBackend.run(self, some, execution)
        )
        if len(requests) == 1 or self.own_state is not OwnState.CERTAIN:  # A second run would write twice.
            try:
                return together(requests)
            except ShoalError as error:
                if len(requests) == 1:
                    return [Failure.of(error)]
        return [self.run([request], execution)[0] for request in requests]

    def close(self) -> None:
        self._graph.session.close()

    def _run_on_graph(self, requests: Sequence[Request]) -> Sequence[Result | None]:
        first = requests[0]
        subgraph = self._graph.subgraph(tuple(first.inputs), first.outputs)
        if len(requests) == 1:
            fetched = subgraph([tensor.take_array() for tensor in first.inputs.values()])
            return [Response(dict(zip(first.outputs, map(to_tensor, fetched), strict=True)))]
        edges = list(itertools.accumulate(map(self.spec.rows_in, requests), initial=0))
        fetched = subgraph(
            [
                join_array(tensor.datatype, (edges[-1], *tensor.shape[1:]), [r.inputs[name].data for r in requests])
                for name, tensor in first.inputs.items()
            ]
        )
        if any(array.shape[:1] != (edges[-1],) for array in fetched):
            raise ShoalError("an output does not have a row for each input row")
        return [
            Response({name: to_tensor(array[start:end]) for name, array in zip(first.outputs, fetched, strict=True)})
            for start, end in itertools.pairwise(edges)
        ]

    def _warm_up(self) -> None:
        if not (path := self._folder / _WARMUP_FILE).exists() or not self.spec.is_graph:
            return
        try:
            for record in itertools.islice(tf.compat.v1.io.tf_record_iterator(str(path)), _MAX_WARMUP_RECORDS):
                for request in _requests_in(self.spec, pb.WarmupRecord.FromString(record)):
                    self._run_on_graph([request])
        except Exception as error:
            raise ConfigError(f"a record of {_WARMUP_FILE} failed; correct or remove it: {error}") from None


def _session_config(context: ModelContext) -> object:
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=context.whole_number("TF_NUM_INTRA_THREADS") or context.threads,
        inter_op_parallelism_threads=context.whole_number("TF_NUM_INTER_THREADS") or context.threads,
        allow_soft_placement=True,
        gpu_options={"allow_growth": True},
    )
    if context.kind == "CPU":
        config.device_count["GPU"] = 0
    elif context.kind == "GPU":
        if context.device_id >= len(tf.config.list_physical_devices("GPU")):
            raise NoGpu(f"TensorFlow sees no GPU {context.device_id}; install tensorflow in place of tensorflow-cpu")
        config.gpu_options.visible_device_list = str(context.device_id)
    return config


def _kserve_tensors(infos: Mapping[str, TensorInfo]) -> dict[str, TensorMetadata]:
    """Returns the tensors that KServe can carry. A tensor of unknown rank is described as a vector."""
    return {
        alias: TensorMetadata(datatype, (-1,) if info.tensor_shape.unknown_rank else tensor_proto.shape_of(info))
        for alias, info in sorted(infos.items())
        if info.name and (datatype := tensor_proto.datatype_of(info)) in DTYPES
    }


def _requests_in(spec: ModelSpec, record: pb.WarmupRecord) -> Iterator[Request]:
    kind = record.WhichOneof("log_type")
    if kind in ("predict_log", "predict_streamed_log"):
        turns = TurnAssembler(spec, _MAX_WARMUP_BYTES, lambda size_bytes: None)
        messages = record.predict_streamed_log.request or [record.predict_log.request]
        yield from (turn.assemble(spec).request for turn in map(turns.add, messages) if turn)
    elif kind == "multi_inference_log":
        multi = record.multi_inference_log.request
        yield Tasks(spec, multi.tasks, multi.input, _MAX_WARMUP_BYTES).request
    elif kind:
        single, method = (
            getattr(record, kind).request,
            signatures.CLASSIFY if kind == "classify_log" else signatures.REGRESS,
        )
        task = pb.Task(model_spec=single.model_spec, method_name=method)
        yield Tasks(spec, [task], single.input, _MAX_WARMUP_BYTES).request
    else:
        raise ConfigError("it is not a Predict, Classify, Regress or MultiInference request")
