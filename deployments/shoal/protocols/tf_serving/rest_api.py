"""Serves TensorFlow Serving's REST API, under /v1/models."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from shoal.protocols.context import ApiContext
from shoal.protocols.openai.calls import model_entry, served_name
from shoal.protocols.parameters import text
from shoal.protocols.tf_serving import rest_tensors
from shoal.protocols.tf_serving.service import Service, scope_of
from shoal.transports.api import Api
from shoal.transports.http import JSON, STATUSES, Encoded, Exchange
from shoal.transports.http_routes import Route, accepted_encoding, compress, parse_json
from shoal.transports.offload import HEAVY_BYTES, helpers
from shoal_cluster.backends.tensorflow.prediction import Prediction
from shoal_cluster.backends.tensorflow.tasks import model_spec_of
from shoal_cluster.config import signatures
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Code, InvalidRequest
from shoal_cluster.core.request import Failure
from shoal_cluster.core.tensors import Tensor, size_of
from shoal_cluster.runtime.process import spawn
from shoal_protos import serving_pb2 as pb
from shoal_protos.tensorflow_pb2 import Signature

_MODEL = r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?"
_BODY = msgspec.json.Decoder(dict[str, Any])
# TensorFlow Serving answers UNKNOWN with 500, which also covers a step that may have been applied.
_STATUSES = STATUSES | {Code.ALREADY_EXISTS: 409, Code.CANCELLED: 499, Code.UNKNOWN: 500, Code.DATA_LOSS: 500}


def decode_predict(body: Mapping[str, Any], signature: Signature) -> dict[str, Tensor]:
    if ("instances" in body) == ("inputs" in body):
        raise InvalidRequest('the body needs either "instances" or "inputs"')
    if not (aliases := sorted(signature.inputs)):
        raise InvalidRequest("the signature has no inputs; call it over gRPC")
    values = _from_rows(body["instances"], aliases) if "instances" in body else _by_alias(body["inputs"], aliases)
    if missing := [alias for alias in aliases if alias not in values]:
        raise InvalidRequest(f"input {missing[0]!r} is missing; send each of {aliases}")
    return {a: rest_tensors.decode(a, tensor_proto.datatype_of(signature.inputs[a]), values[a]) for a in aliases}


def encode_predict(outputs: Mapping[str, Tensor], *, by_rows: bool) -> bytes:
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


class TfServingRestApi(Api):
    """The HTTP routes of TensorFlow Serving."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway
        self._service = Service(context.gateway, context.controller)

    def routes(self) -> list[Route]:
        routes = [
            Route.post(f"{_MODEL}:predict", "Runs a model, in TensorFlow Serving's format", _handler(self._predict)),
            Route.post(f"{_MODEL}:classify", "Classifies examples", _handler(partial(self._task, signatures.CLASSIFY))),
            Route.post(f"{_MODEL}:regress", "Scores examples", _handler(partial(self._task, signatures.REGRESS))),
            Route.get(_MODEL, "Gives the state of a model's versions", _handler(self._status)),
            Route.get(f"{_MODEL}/metadata", "Describes a model's signatures", _handler(self._metadata)),
            Route.get("/v1/models", "Lists the models", _handler(self._list)),
            *(Route(method, "/v1/models/.*", _malformed, fallback=True) for method in ("GET", "POST")),
        ]
        return list(map(Route.open_to_pages, routes))

    async def _predict(self, exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> Encoded:
        served = self._service.choose(model_spec, exchange)
        prediction, by_rows = await helpers.decode(len(body), _decode_prediction, served.spec, body)
        if len(body) >= HEAVY_BYTES:  # A helper may have taken long enough for the model to be replaced.
            served = self._service.resolve(model_spec) if scope_of(model_spec).pinned else self._gateway.renewed(served)
        outputs = prediction.outputs(await self._service.run(served, model_spec, prediction.request, exchange))
        return await exchange.encode(
            size_of(outputs), _encode_prediction, outputs, by_rows, accepted_encoding(exchange)
        )

    async def _task(self, method: str, exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> Encoded:
        model_spec.signature_name, examples = await helpers.decode(len(body), _decode_examples, body)
        task = pb.Task(model_spec=model_spec, method_name=method)
        (done,) = await self._service.run_tasks([task], examples, exchange)
        return await exchange.encode(done.ByteSize(), _encode_results, method, done, accepted_encoding(exchange))

    async def _status(self, exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> Encoded:
        name, model_spec.name = model_spec.name, served_name(self._gateway, model_spec.name)
        response = await self._service.status(model_spec)
        _hide_reasons(exchange, response.model_version_status)
        status = _to_dict(response)
        return _as_json(exchange, status if scope_of(model_spec).pinned else status | model_entry(name))

    async def _metadata(self, exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> Encoded:
        spec = self._service.resolve(model_spec).spec
        metadata = {"signature_def": _to_dict(signatures.signatures_of(spec))}
        return _as_json(exchange, {"model_spec": _to_dict(model_spec_of(spec)), "metadata": metadata})

    async def _list(self, exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> Encoded:
        statuses = (await self._service.statuses()).items()
        _hide_reasons(exchange, (status for _, own in statuses for status in own))
        models = [{"name": name, "model_version_status": list(map(_to_dict, own))} for name, own in statuses]
        # OpenAI's clients ask for the same path, and read the other two keys.
        loaded = list(map(model_entry, self._gateway.models()))
        return _as_json(exchange, {"models": models, "object": "list", "data": loaded})


def _hide_reasons(exchange: Exchange, statuses: Iterable[pb.VersionStatus]) -> None:
    """The reason for a failed load may quote the server's paths and logs, which are not for another origin's page."""
    for version in statuses if exchange.cors_lines else ():
        version.status.error_message = ""


def _handler(method: Callable[[Exchange, pb.ModelSpec, bytes], Awaitable[Encoded]]) -> Callable[..., None]:
    async def answer(exchange: Exchange, model_spec: pb.ModelSpec, body: bytes) -> None:
        try:
            exchange.respond(200, *await method(exchange, model_spec, body))
        except Exception as error:
            exchange.fail(Failure.of(error), _STATUSES)

    def handle(exchange: Exchange, model: str = "", version: str = "", label: str = "") -> None:
        model_spec = pb.ModelSpec(name=model)
        if version:
            model_spec.version.value = int(version)
        elif label:
            model_spec.version_label = label
        exchange.on_hangup = spawn(answer(exchange, model_spec, exchange.body)).cancel

    return handle


def _malformed(exchange: Exchange) -> None:
    raise InvalidRequest(
        "use GET M, GET M/metadata, or POST M:predict, M:classify or M:regress, "
        "where M is /v1/models/NAME, perhaps followed by /versions/NUMBER or /labels/LABEL"
    )


def _parse(data: bytes) -> tuple[dict[str, Any], str]:
    """Returns a body and the name of its signature."""
    body = parse_json(data, _BODY)
    if type(signature := body.get("signature_name", "")) is not str:
        raise InvalidRequest("signature_name must be a string")
    return body, text("signature_name", signature)


def _decode_prediction(spec: ModelSpec, data: bytes) -> tuple[Prediction, bool]:
    body, name = _parse(data)
    signature = signatures.find(spec, name)
    return Prediction(spec, signature, decode_predict(body, signature), ()), "instances" in body


def _encode_prediction(outputs: dict[str, Tensor], by_rows: bool, encoding: bytes) -> Encoded:
    return compress(encoding, [encode_predict(outputs, by_rows=by_rows)], JSON)


def _decode_examples(data: bytes) -> tuple[str, pb.Input]:
    body, signature = _parse(data)
    if type(body.get("examples")) is not list:
        raise InvalidRequest('the body needs a list of "examples"')
    examples = pb.Input.WithContext(
        examples=map(rest_tensors.example, body["examples"]), context=rest_tensors.example(body.get("context", {}))
    )
    return signature, pb.Input(example_list_with_context=examples)


def _encode_results(method: str, done: pb.TaskResult, encoding: bytes) -> Encoded:
    rows: list[Any] = _floats([row.value for row in done.regression_result.regressions])
    if method == signatures.CLASSIFY:
        for row in done.classification_result.classifications:
            scores = _floats([entry.score for entry in row.classes])
            rows.append([[entry.label, score] for entry, score in zip(row.classes, scores, strict=True)])
    return compress(encoding, [rest_tensors.dump({"results": rows})], JSON)


def _floats(values: list[float]) -> list[float]:
    rounded: list[float] = rest_tensors.shortened(np.array(values, np.float32)).tolist()
    return rounded


def _as_json(exchange: Exchange, value: object) -> Encoded:
    return compress(accepted_encoding(exchange), [json.dumps(value).encode()], JSON)


def _to_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
