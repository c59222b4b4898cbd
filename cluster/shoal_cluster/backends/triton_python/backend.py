"""Drives a `TritonPythonModel` through the calls that Triton would make."""

import asyncio
import functools
import inspect
import json
import logging
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from shoal_cluster.backends.base import Backend, ModelContext
from shoal_cluster.backends.coroutines import ModelLoop
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python import utils
from shoal_cluster.backends.triton_python.calls import RESCHEDULE, InferenceRequest
from shoal_cluster.backends.triton_python.messages import InferenceResponse, TritonError
from shoal_cluster.backends.triton_python.parents import OpenBatch, ParentBatch, parent_batch
from shoal_cluster.backends.triton_python.rescheduling import NOT_ITERATIVE, Rescheduler
from shoal_cluster.config.document import config_to_json
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Code, ModelError
from shoal_cluster.core.request import Failure, Request, Result, SequenceId
from shoal_cluster.scheduling.failed_batches import failed_with_others
from shoal_protos.model_config_pb2 import ModelConfig

_log = logging.getLogger(__name__)


class TritonPythonBackend(Backend):
    """The backend that runs a `TritonPythonModel`."""

    answers_late = tells_requests_apart = True

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: Any) -> None:
        super().__init__(config, context)
        if not hasattr(model_class, "execute"):
            raise ModelError("TritonPythonModel has no execute method; add one")
        self._model_class = model_class
        self._async = ModelLoop()
        self.has_readiness_check = bool(getattr(model_class, "is_ready", None))

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        if hook := getattr(self._model_class, "auto_complete_config", None):
            draft = utils.ModelConfig(json.dumps(config_to_json(config)))
            completed = (hook(draft) or draft).as_dict()
            written = ModelConfig(optimization=config.optimization if config.HasField("optimization") else None)
            config.CopyFrom(json_format.ParseDict(completed | {"optimization": None}, ModelConfig()))
            config.MergeFrom(written)

    def load(self, spec: ModelSpec) -> None:
        context = self.context
        self._outputs, self._decoupled = list(spec.outputs), spec.decoupled
        spec.checks_outputs &= "shoal.check_outputs" in spec.config.parameters  # Triton checks nothing.
        if spec.config.batch_input or spec.config.batch_output:
            _log.warning("model %r: batch_input and batch_output have no effect on a TritonPythonModel", spec.name)
        self._model = self._model_class()
        self._rescheduler = Rescheduler(spec, functools.partial(self._call_hook, "execute")) if spec.iterative else None
        self.iterations = self._rescheduler.iterations if self._rescheduler else None
        self.opens_streams_at_once = bool(self._rescheduler)
        self._call_hook(
            "initialize",
            {
                "model_config": json.dumps(config_to_json(spec.config)),
                "model_name": context.name,
                "model_version": str(context.version),
                "model_repository": str(context.directory.parent),
                "model_instance_name": context.instance,
                "model_instance_kind": context.kind,
                "model_instance_device_id": str(context.device_id),
            },
        )
        self.has_readiness_check = bool(getattr(self._model, "is_ready", None))  # `initialize` may have set it.

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        if self._rescheduler:
            return self._rescheduler.run(requests, execution)
        opened = OpenBatch(execution, self.context.name, requests, blocks=not self._decoupled)
        parent_batch.set(opened.batch)
        try:
            results = self._execute(requests, opened)
        except BaseException:
            opened.finished(range(len(requests)))
            raise
        finally:
            opened.batch.has_returned = True
            parent_batch.set(None)
        opened.finished([index for index, result in enumerate(results) if result])
        return results

    def _execute(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        calls = [InferenceRequest.received(r, self._outputs, execution, index) for index, r in enumerate(requests)]
        if self._decoupled:
            self._start_streams(calls, execution)
            return [None] * len(calls)
        try:
            responses = self._call_hook("execute", list(calls))
        except Exception:
            if not all(call.sender and call.sender.has_answered for call in calls):
                raise
            _log.exception("model %r raised after it had answered", self.context.name)
            responses = None
        if responses is None:
            responses = [None] * len(calls)
        if not isinstance(responses, (list, tuple)):
            raise ModelError(f"Expected a list in the execute return, found {type(responses).__name__}")
        if len(responses) != len(calls):
            raise ModelError(
                f"Number of InferenceResponse objects do not match the number of InferenceRequest objects: execute "
                f"returned {len(responses)} responses for {len(calls)} requests"
            )
        results: list[Result | None] = []
        for call, response in zip(calls, responses, strict=True):
            if call.release_flags == RESCHEDULE:
                results.append(Failure(Code.INVALID_ARGUMENT, NOT_ITERATIVE))
            elif call.sender and call.sender.has_answered:
                results.append(call.sender.result_after_execute())
            elif isinstance(response, InferenceResponse):
                results.append(response.to_result())
            elif response is None and (call.sender or execution.takes_late_results):
                results.append(call.get_response_sender().result_after_execute())
            else:
                raise ModelError(f"execute returned a {type(response).__name__}; return InferenceResponse objects")
        return results

    def is_healthy(self) -> bool:
        return self._call_outside_batches("is_ready") is not False

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:
        self._call_outside_batches("sequence_ended", sequence_id, reason)

    def close(self) -> None:
        self._call_outside_batches("finalize")

    def _start_streams(self, calls: list[InferenceRequest], execution: Execution) -> None:
        senders = [call.get_response_sender(decoupled=True) for call in calls]

        def abort(error: BaseException | None) -> None:
            if not error:
                return
            _log.error("model %r failed", self.context.name, exc_info=error)
            for index, sender in enumerate(senders):
                if sender.closed:
                    continue
                if len(senders) == 1:
                    sender.send(InferenceResponse(error=TritonError(f"{type(error).__name__}: {error}")), flags=1)
                else:  # The message may quote another client's input.
                    sender.closed = True
                    execution.spoil(index, failed_with_others(self.context.name))

        try:
            if inspect.iscoroutine(result := self._model.execute(calls)):
                # The next batch does not wait for this one.
                asyncio.run_coroutine_threadsafe(result, self._async.loop).add_done_callback(
                    lambda done: abort(done.exception())
                )
            elif result is not None:
                raise ModelError("a decoupled model's execute must return None; use each request's response sender")
            elif any(call.release_flags == RESCHEDULE for call in calls):
                raise ModelError(NOT_ITERATIVE)
        except BaseException:
            for sender in senders:
                sender.closed = True  # The batch's failure is the final response of each request.
            raise

    def _call_hook(self, name: str, *arguments: object) -> Any:
        method = getattr(self._model, name, None)
        return self._async.call(method, *arguments) if method else None

    def _call_outside_batches(self, name: str, *arguments: object) -> Any:
        """A decoupled request may be open meanwhile, and must not be taken for the one that makes the hook's calls."""
        parent_batch.set(nobody := ParentBatch(self.context.name, (), ()))
        try:
            return self._call_hook(name, *arguments)
        finally:
            nobody.has_returned = True
            parent_batch.set(None)
