"""Decodes and encodes the bodies of a REST `:predict` call, in the row or the columnar format."""

import json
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


def encode(outputs: Mapping[str, Tensor], *, by_rows: bool) -> str:
    if not by_rows:
        return f'{{"outputs":{_join_outputs({alias: rest_tensors.encode(alias, t) for alias, t in outputs.items()})}}}'
    if len(sizes := {tensor.shape[:1] for tensor in outputs.values()}) != 1 or sizes == {()}:
        raise InvalidRequest(
            'the outputs do not all have the same number of rows; send "inputs" instead of "instances"'
        )
    rows = zip(*(rest_tensors.encode_rows(alias, tensor) for alias, tensor in outputs.items()), strict=True)
    return f'{{"predictions":[{",".join(_join_outputs(dict(zip(outputs, row, strict=True))) for row in rows)}]}}'


def _by_alias(value: Any, aliases: list[str]) -> Mapping[str, Any]:
    if type(value) is dict and not (rest_tensors.is_base64(value) and aliases != ["b64"]):
        return value
    if len(aliases) > 1:
        raise InvalidRequest(f"the signature has several inputs; send an object with the keys {aliases}")
    return {aliases[0]: value}


def _from_rows(instances: Any, aliases: list[str]) -> dict[str, list[Any]]:
    if type(instances) is not list or not instances:
        raise InvalidRequest('"instances" must be a list with at least one item')
    rows, wanted = [_by_alias(instance, aliases) for instance in instances], set(aliases)
    if any(row.keys() != wanted for row in rows):
        raise InvalidRequest(f"every instance must have exactly the keys {aliases}")
    return {alias: [row[alias] for row in rows] for alias in aliases}


def _join_outputs(encoded: Mapping[str, str]) -> str:
    """Joins encoded outputs into a JSON object. A single output is returned without its name."""
    if len(encoded) == 1:
        return next(iter(encoded.values()))
    return f"{{{','.join(f'{json.dumps(alias)}:{value}' for alias, value in encoded.items())}}}"
