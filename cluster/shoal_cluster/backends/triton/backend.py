"""Drives a `TritonPythonModel` through the calls that Triton would make."""

import asyncio
import inspect
import json
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from shoal_cluster.backends.base import Backend, ModelContext
from shoal_cluster.backends.triton import utils
from shoal_cluster.backends.triton.messages import InferenceRequest, InferenceResponse
from shoal_cluster.config.document import to_json
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.errors import ModelError
from shoal_cluster.request import Request, Result, SequenceId
from shoal_protos.model_config_pb2 import ModelConfig


class TritonPythonBackend(Backend):
    keeps_state = True

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: Any) -> None:
        super().__init__(config, context)
        if not hasattr(model_class, "execute"):
            raise ModelError("TritonPythonModel has no execute method; add one")
        self._model_class = model_class
        self._async = asyncio.Runner()

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        if hook := getattr(self._model_class, "auto_complete_config", None):
            draft = utils.ModelConfig(json.dumps(to_json(config)))
            completed = (hook(draft) or draft).as_dict()
            config.CopyFrom(json_format.ParseDict(completed, ModelConfig()))

    def load(self, spec: ModelSpec) -> None:
        context = self.context
        self._outputs = list(spec.outputs)
        self._model = self._model_class()
        self._call_if_there(
            "initialize",
            {
                "model_config": json.dumps(to_json(spec.config)),
                "model_name": context.name,
                "model_version": str(context.version),
                "model_repository": str(context.directory.parent),
                "model_instance_name": context.instance,
                "model_instance_kind": context.kind,
                "model_instance_device_id": str(context.device_id),
            },
        )

    def run(self, requests: Sequence[Request]) -> Sequence[Result]:
        calls = [InferenceRequest(request, self._outputs) for request in requests]
        responses = self._call_if_there("execute", list(calls))
        if not isinstance(responses, list | tuple) or len(responses) != len(calls):
            got = f"{len(responses)} responses" if isinstance(responses, list) else type(responses).__name__
            raise ModelError(f"execute returned {got} for {len(calls)} requests; return a list with one for each")
        results = []
        for call, response in zip(calls, responses, strict=True):
            if response is None and call.sender:
                response = call.sender.response
            if not isinstance(response, InferenceResponse):
                raise ModelError(f"execute returned a {type(response).__name__}; return InferenceResponse objects")
            results.append(response.to_result())
        return results

    def is_healthy(self) -> bool:
        return self._call_if_there("is_ready") is not False

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:
        self._call_if_there("sequence_ended", sequence_id, reason)

    def close(self) -> None:
        self._call_if_there("finalize")

    def _call_if_there(self, name: str, *arguments: object) -> Any:
        method = getattr(self._model, name, None)
        result = method(*arguments) if method else None
        return self._async.run(result) if inspect.iscoroutine(result) else result
