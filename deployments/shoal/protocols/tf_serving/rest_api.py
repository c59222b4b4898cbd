"""Serves TensorFlow Serving's REST API, under /v1/models."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from shoal.protocols.context import ApiContext
from shoal.protocols.parameters import text
from shoal.protocols.tf_serving import rest_predict, rest_tensors
from shoal.protocols.tf_serving.service import Service
from shoal.transports.api import Api
from shoal.transports.http import JSON, STATUSES, Exchange
from shoal.transports.http_routes import Route, compress_if_asked, parse_json
from shoal_cluster.backends.tensorflow.prediction import Prediction
from shoal_cluster.backends.tensorflow.tasks import model_spec_of
from shoal_cluster.config import signatures
from shoal_cluster.core.errors import Code, InvalidRequest, ShoalError
from shoal_cluster.core.request import Failure
from shoal_cluster.runtime.process import spawn
from shoal_protos import serving_pb2 as pb

_MODEL = r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?"
_BODY = msgspec.json.Decoder(dict[str, Any])
# TensorFlow Serving answers UNKNOWN with 500, which also covers a step that may have been applied.
_STATUSES = STATUSES | {Code.ALREADY_EXISTS: 409, Code.CANCELLED: 499, Code.UNKNOWN: 500, Code.DATA_LOSS: 500}


class TfServingRestApi(Api):
    """The HTTP routes of TensorFlow Serving."""

    def __init__(self, context: ApiContext) -> None:
        self._service = Service(context.gateway, context.controller)

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{_MODEL}:predict", _handler(self._predict)),
            Route("POST", f"{_MODEL}:classify", _handler(partial(self._task, signatures.CLASSIFY))),
            Route("POST", f"{_MODEL}:regress", _handler(partial(self._task, signatures.REGRESS))),
            Route("GET", _MODEL, _handler(self._status)),
            Route("GET", f"{_MODEL}/metadata", _handler(self._metadata)),
            Route("GET", "/v1/models", _handler(self._list)),
            *(Route(method, "/v1/.*", _malformed, fallback=True) for method in ("GET", "POST")),
        ]

    async def _predict(self, exchange: Exchange, model_spec: pb.ModelSpec, body: dict[str, Any]) -> str:
        served = self._service.resolve(model_spec)
        signature = signatures.find(served.spec, model_spec.signature_name)
        prediction = Prediction(served.spec, signature, rest_predict.decode(body, signature), ())
        response = await self._service.run(served, model_spec, prediction.request, exchange)
        return rest_predict.encode(prediction.outputs(response), by_rows="instances" in body)

    async def _task(self, method: str, exchange: Exchange, model_spec: pb.ModelSpec, body: dict[str, Any]) -> str:
        if type(body.get("examples")) is not list:
            raise InvalidRequest('the body needs a list of "examples"')
        examples = pb.Input.WithContext(
            examples=map(rest_tensors.example, body["examples"]), context=rest_tensors.example(body.get("context", {}))
        )
        task = pb.Task(model_spec=model_spec, method_name=method)
        (done,) = await self._service.run_tasks([task], pb.Input(example_list_with_context=examples), exchange)
        if method == signatures.REGRESS:
            return _results(_floats([row.value for row in done.regression_result.regressions]))
        rows = []
        for row in done.classification_result.classifications:
            scored = zip(row.classes, _floats([entry.score for entry in row.classes]), strict=True)
            rows.append(f"[{','.join(f'[{json.dumps(entry.label)},{score}]' for entry, score in scored)}]")
        return _results(rows)

    async def _status(self, exchange: Exchange, model_spec: pb.ModelSpec, body: object) -> str:
        return json.dumps(_to_dict(await self._service.status(model_spec)))

    async def _metadata(self, exchange: Exchange, model_spec: pb.ModelSpec, body: object) -> str:
        spec = self._service.resolve(model_spec).spec
        metadata = {"signature_def": _to_dict(signatures.signatures_of(spec))}
        return json.dumps({"model_spec": _to_dict(model_spec_of(spec)), "metadata": metadata})

    async def _list(self, exchange: Exchange, model_spec: pb.ModelSpec, body: object) -> str:
        statuses = (await self._service.statuses()).items()
        models = [{"name": name, "model_version_status": list(map(_to_dict, own))} for name, own in statuses]
        return json.dumps({"models": models})


def _handler(method: Callable[[Exchange, pb.ModelSpec, Any], Awaitable[str]]) -> Callable[..., None]:
    async def answer(exchange: Exchange, model_spec: pb.ModelSpec, body: dict[str, Any]) -> None:
        try:
            reply = await method(exchange, model_spec, body)
            exchange.respond(200, *compress_if_asked(exchange, [reply.encode()], JSON))
        except ShoalError as error:
            exchange.refuse(_STATUSES.get(error.code, 400), Failure.of(error).message)
        except Exception as error:
            exchange.fail_with(error)

    def handle(exchange: Exchange, model: str = "", version: str = "", label: str = "") -> None:
        body = parse_json(exchange.body, _BODY) if exchange.method == b"POST" else {}
        if type(signature := body.get("signature_name", "")) is not str:
            raise InvalidRequest("signature_name must be a string")
        model_spec = pb.ModelSpec(name=model, signature_name=text("signature_name", signature))
        if version:
            model_spec.version.value = int(version)
        elif label:
            model_spec.version_label = label
        exchange.on_hangup = spawn(answer(exchange, model_spec, body)).cancel

    return handle


def _malformed(exchange: Exchange) -> None:
    raise InvalidRequest(
        "use GET M, GET M/metadata, or POST M:predict, M:classify or M:regress, "
        "where M is /v1/models/NAME, perhaps followed by /versions/NUMBER or /labels/LABEL"
    )


def _floats(values: list[float]) -> list[str]:
    return rest_tensors.floats(np.array(values, np.float32))


def _results(rows: list[str]) -> str:
    return f'{{"results":[{",".join(rows)}]}}'


def _to_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
