"""Decodes and encodes the bodies of a REST `:predict` call, in the row or the columnar format."""

from collections.abc import Mapping
from typing import Any

from shoal.protocols.tf_serving import rest_tensors
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Tensor
from shoal_protos.tensorflow_pb2 import Signature


def decode(body: Mapping[str, Any], signature: Signature) -> dict[str, Tensor]:
    if ("instances" in body) == ("inputs" in body):
        raise InvalidRequest('the body needs either "instances" or "inputs"')
    if not (aliases := sorted(signature.inputs)):
        raise InvalidRequest("the signature has no inputs; call it over gRPC")
    values = _from_rows(body["instances"], aliases) if "instances" in body else _by_alias(body["inputs"], aliases)
    if missing := [alias for alias in aliases if alias not in values]:
        raise InvalidRequest(f"input {missing[0]!r} is missing; send each of {aliases}")
    return {a: rest_tensors.decode(a, tensor_proto.datatype_of(signature.inputs[a]), values[a]) for a in aliases}


def encode(outputs: Mapping[str, Tensor], *, by_rows: bool) -> bytes:
    """A single output is written without its name."""
    if by_rows and (len(sizes := {tensor.shape[:1] for tensor in outputs.values()}) != 1 or sizes == {()}):
        raise InvalidRequest(
            'the outputs do not all have the same number of rows; send "inputs" instead of "instances"'
        )
    named = {alias: rest_tensors.encode(alias, tensor) for alias, tensor in outputs.items()}
    values = next(iter(named.values())) if len(named) == 1 else named
    if by_rows and len(named) > 1:
        values = [dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True)]
    return rest_tensors.dump({"predictions" if by_rows else "outputs": values})


def _by_alias(value: Any, aliases: list[str]) -> Mapping[str, Any]:
    if type(value) is dict and not (rest_tensors.is_base64(value) and aliases != ["b64"]):
        return value
    if len(aliases) > 1:
        raise InvalidRequest(f"the signature has several inputs; send an object with the keys {aliases}")
    return {aliases[0]: value}


def _from_rows(instances: Any, aliases: list[str]) -> dict[str, list[Any]]:
    if type(instances) is not list or not instances:
        raise InvalidRequest('"instances" must be a list with at least one item')
    if len(aliases) == 1 and dict not in set(map(type, instances)):
        return {aliases[0]: instances}
    rows, wanted = [_by_alias(instance, aliases) for instance in instances], set(aliases)
    if any(row.keys() != wanted for row in rows):
        raise InvalidRequest(f"every instance must have exactly the keys {aliases}")
    return {alias: [row[alias] for row in rows] for alias in aliases}
