"""Translates Classify, Regress and MultiInference calls to requests, and their responses back."""

from collections.abc import Sequence

from shoal_cluster.backends.tensorflow.prediction import request_for
from shoal_cluster.config import signatures
from shoal_cluster.config.signatures import CLASSIFY, DEFAULT, REGRESS
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import Array, Tensor, check_string_count, pack_strings, show_shape
from shoal_protos import serving_pb2 as pb
from shoal_protos.tensorflow_pb2 import Example, Signature


class Tasks:
    """One or more Classify or Regress tasks over one list of examples, which run as a single request."""

    def __init__(self, spec: ModelSpec, tasks: Sequence[pb.Task], examples: pb.Input, max_bytes: int) -> None:
        """Raises InvalidRequest or Unsupported, in the order in which TensorFlow Serving checks."""
        self._spec = spec
        self._tasks: dict[str, tuple[str, Signature]] = {}
        for task in tasks:
            if task.model_spec.name != tasks[0].model_spec.name:
                raise InvalidRequest(f"every task must name model {spec.name!r}, as the first does")
            if (name := task.model_spec.signature_name or DEFAULT) in self._tasks:
                raise InvalidRequest(f"two tasks use signature {name!r}; use each once")
            signature = signatures.find(spec, name)
            _check_signature(name, task.method_name, signature)
            self._tasks[name] = task.method_name, signature
        serialized = _serialize(examples, max_bytes)
        self._count, data = len(serialized), pack_strings(serialized)
        feeds, fetches = [], []
        for method, signature in self._tasks.values():
            info = signature.inputs["inputs"]
            # A config describes one string for each row as a column, with dims: [1].
            columns = () if spec.is_graph else (1,) * (len(info.tensor_shape.dim) - 1)
            feeds.append((info, Tensor("BYTES", (self._count, *columns), data)))
            aliases = ("classes", "scores") if method == CLASSIFY else ("outputs",)
            fetches += [signature.outputs[alias] for alias in aliases if alias in signature.outputs]
        self.request = request_for(spec, feeds, fetches)

    def results(self, response: Response) -> list[pb.TaskResult]:
        results = []
        for name, (method, signature) in self._tasks.items():
            outputs = {a: response.outputs[i.name] for a, i in signature.outputs.items() if i.name in response.outputs}
            result = pb.TaskResult(model_spec=model_spec_of(self._spec, name))
            if method == CLASSIFY:
                result.classification_result.CopyFrom(self._classifications(outputs))
            else:
                result.regression_result.CopyFrom(self._regressions(outputs["outputs"]))
            results.append(result)
        return results

    def _classifications(self, outputs: dict[str, Tensor]) -> pb.Classifications:
        types = {"classes": "BYTES", "scores": "FP32"}
        tables = {alias: self._table(alias, outputs[alias], types[alias]) for alias in types if alias in outputs}
        if len(widths := {table.shape[1] for table in tables.values()}) != 1:
            raise InvalidRequest("the outputs 'classes' and 'scores' must have the same number of columns")
        (width,), result = widths, pb.Classifications()
        labels = tables["classes"].tolist() if "classes" in tables else [[b""] * width] * self._count
        scores = tables["scores"].tolist() if "scores" in tables else [[0] * width] * self._count
        for row in zip(labels, scores, strict=True):
            classes = result.classifications.add().classes
            for label, score in zip(*row, strict=True):
                classes.add(label=label.decode(errors="replace"), score=score)
        return result

    def _regressions(self, values: Tensor) -> pb.Regressions:
        column = values.with_shape((*values.shape, 1)) if len(values.shape) == 1 else values
        if (table := self._table("outputs", column, "FP32")).shape[1] != 1:
            raise InvalidRequest(
                f"output 'outputs' has shape {show_shape(values.shape)}, not one value for each example"
            )
        return pb.Regressions(regressions=[{"value": value} for value in table[:, 0].tolist()])

    def _table(self, alias: str, tensor: Tensor, datatype: str) -> Array:
        if tensor.datatype != datatype or len(tensor.shape) != 2 or tensor.shape[0] != self._count:
            raise InvalidRequest(
                f"output {alias!r} is {tensor.datatype}{show_shape(tensor.shape)}, "
                f"but this method needs {datatype} with a row for each of the {self._count} examples"
            )
        return tensor.to_array()


def model_spec_of(spec: ModelSpec, signature: str = "") -> pb.ModelSpec:
    return pb.ModelSpec(name=spec.name, version={"value": spec.version}, signature_name=signature)


def _check_signature(name: str, method: str, signature: Signature) -> None:
    outputs = set(signature.outputs)
    if method == CLASSIFY:
        fitting, wanted = len(outputs) <= 2 and bool(outputs & {"classes", "scores"}), "'classes', 'scores' or both"
    elif method == REGRESS:
        fitting, wanted = outputs == {"outputs"}, "'outputs'"
    else:
        raise Unsupported(f"a task's method_name must be {CLASSIFY!r} or {REGRESS!r}, not {method!r}")
    if not fitting or set(signature.inputs) != {"inputs"}:
        raise InvalidRequest(
            f"{method} needs a signature from 'inputs' to {wanted}, "
            f"but {name!r} goes from {sorted(signature.inputs)} to {sorted(outputs)}; use Predict"
        )


def _serialize(examples: pb.Input, max_bytes: int) -> list[bytes]:
    """Returns each example with the context's features.

    Protobuf parses two concatenated messages as one, in which the second's features replace the first's.
    """
    context = examples.example_list_with_context.context
    own = examples.example_list.examples[:] or examples.example_list_with_context.examples[:]
    if not own:
        raise InvalidRequest("the input is empty; send at least one example")
    check_string_count("examples", len(own))
    if len(context) * len(own) > max_bytes:
        raise InvalidRequest("the context, repeated for each example, is larger than --grpc-max-input-size")
    for example in (context, *own):
        Example.FromString(example)  # A malformed example must fail here, before it joins a batch.
    return [context + example for example in own]
