"""Serves a model through an engine that speaks OpenAI's protocol. It computes, and Shoal decides what it gets."""

import abc
import contextlib
import os
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from google.protobuf import text_format

from shoal_cluster.backends.base import Backend, ModelContext, OwnState
from shoal_cluster.backends.coroutines import ModelLoop
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.hosted import resuming
from shoal_cluster.backends.hosted.child import Child, visible_gpus
from shoal_cluster.backends.hosted.choices import Events, ask_in_turn
from shoal_cluster.backends.hosted.client import EngineClient
from shoal_cluster.backends.hosted.prompts import FLAGS, Prompt, json_object
from shoal_cluster.backends.iterations import Stream
from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.python.streaming import AsyncGenerators
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.request import Request, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tenants import name_of
from shoal_protos.model_config_pb2 import ModelConfig

_INPUTS = dict.fromkeys(["text_input", "sampling_parameters", "openai_request"], "STRING")
_INPUTS |= dict.fromkeys(FLAGS, "BOOL") | {"seed": "INT64"}
_OUTPUTS = dict.fromkeys(["text_output", "finish_reason", "openai_response"], "STRING")
_OUTPUTS |= {"num_input_tokens": "UINT32", "num_output_tokens": "UINT32"}
_OUTPUTS |= {"prompt_tokens": "INT32", "completion_tokens": "INT32"}
_PRIORITIES = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
_SLOTS = "shoal.max_open_streams"
_COMPLETION_TOKENS = 16
_MAX_LOGPROBS = 20


class HostedBackend(Backend):
    """A subclass says how its engine is started."""

    opens_streams_at_once = True
    own_state = OwnState.NONE
    default_slots: int

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        self._async = ModelLoop()

    @abc.abstractmethod
    def command(self, socket: Path, slots: int) -> list[str]:
        """Returns the engine's command line."""

    def environment(self) -> dict[str, str]:
        """The socket's folder keeps others out, so an engine must not take a key from its environment."""
        kept = {name: value for name, value in os.environ.items() if name not in ("LLAMA_API_KEY", "VLLM_API_KEY")}
        return kept | visible_gpus(self.context) | {"DO_NOT_TRACK": "1"}

    def translate(self, body: dict[str, Any], tenant: str) -> None:
        """Changes a request's body into the engine's dialect."""

    def begin_with(self, text: str, body: dict[str, Any]) -> bool:
        """Changes a request's body so that its answer begins with a text. Returns False if the engine cannot."""
        return False

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        config.max_batch_size, config.model_transaction_policy.decoupled = 0, True
        listed = {tensor.name for tensor in config.input} | {tensor.name for tensor in config.output}
        for name in [name for name in _INPUTS if name not in listed]:
            config.input.add(name=name, data_type=f"TYPE_{_INPUTS[name]}", dims=[1], optional=True)
        for name in [name for name in _OUTPUTS if name not in listed]:
            config.output.add(name=name, data_type=f"TYPE_{_OUTPUTS[name]}", dims=[-1])
        for tensor in config.input:
            tensor.optional = True
        if not config.WhichOneof("scheduling_choice"):
            text_format.Merge(_PRIORITIES, config)
        if _SLOTS not in config.parameters:
            config.parameters[_SLOTS].string_value = str(self.default_slots)

    def load(self, spec: ModelSpec) -> None:
        if spec.stateful or not spec.decoupled or spec.max_batch_size or _SLOTS not in spec.config.parameters:
            raise ConfigError("this backend completes its own config; let it, and leave sequence_batching out")
        self._spec = spec
        slots = spec.options.max_open_streams
        folder = self.context.directory
        self._child = Child(lambda socket: self.command(socket, slots), self.environment(), folder)
        self._client: EngineClient = self._async.call(self._connect)
        while not self._client.has_started:
            if self._child.has_ended:
                self.close()
                raise ConfigError(f"its engine ended while it started: {self._child.last_words()}")
            time.sleep(0.05)
        self._child.share_its_fate()
        self._generators = AsyncGenerators(spec.name, self._responses, self._async.loop)

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        for index, request in enumerate(requests):
            self._generators.add(Stream(self._spec, request, execution, index))
        return [None] * len(requests)

    def readers_changed(self) -> None:
        self._generators.wake()

    def close(self) -> None:
        self._child.stop()
        self._async.call(self._client.close)

    async def _connect(self) -> EngineClient:
        silence_s = self._spec.options.max_execution_secs or Settings().max_execution_secs
        return EngineClient(self._child.socket, silence_s, self._child.kill)

    async def _responses(self, stream: Stream) -> AsyncGenerator[Outputs, None]:
        inputs, prompt = stream.inputs, None
        if unknown := inputs.keys() - _INPUTS.keys():
            raise InvalidRequest(f"the input {min(unknown)!r} is not supported; use OpenAI's routes for it")
        if ("text_input" in inputs) == ("openai_request" in inputs):
            raise InvalidRequest("send either text_input or openai_request")
        if "text_input" in inputs:
            incidental = set(stream.request.incidental) - {"seed"}  # That is the input, which the router has added.
            prompt = Prompt(
                inputs, {name: value for name, value in stream.parameters.items() if name not in incidental}
            )
        body = prompt.body if prompt else json_object("openai_request", inputs["openai_request"])
        ask = partial(self._client.ask, "/v1/chat/completions" if "messages" in body else "/v1/completions")
        counts, body, sent = _Counts(), self._prepared(body, stream), stream.request.sent_text
        is_resumable = resuming.can_resume(body) and self.begin_with(sent or "", body)
        events = counts.of(ask_in_turn(ask, body))
        if is_resumable:
            events = _noting_text(events if sent is None else resuming.beyond(sent, events), stream)
        async with contextlib.aclosing(events):
            wanted = "prompt_tokens" in stream.request.outputs or "completion_tokens" in stream.request.outputs
            async for outputs in prompt.responses(events) if prompt else _passed_on(events):
                yield {**outputs, **counts.outputs()} if wanted else outputs

    def _prepared(self, body: dict[str, Any], stream: Stream) -> dict[str, Any]:
        _refuse_links(body.get("messages"))
        for name in ("logprobs", "top_logprobs", "prompt_logprobs", "n_probs"):
            if isinstance(count := body.get(name), int | float) and not 0 <= count <= _MAX_LOGPROBS:
                raise InvalidRequest(f"{name} must be from 0 to {_MAX_LOGPROBS}")
        body = {name: value for name, value in body.items() if value is not None} | {"model": self._spec.name}
        if "seed" in stream.inputs:
            body.setdefault("seed", stream.inputs["seed"].item())
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        if "messages" not in body:
            body.setdefault("max_tokens", _COMPLETION_TOKENS)
        self.translate(body, name_of(stream.request.tenant))
        return body


class _Counts:
    """A request's tokens so far. Until the engine tells them, each event counts as one."""

    def __init__(self) -> None:
        self._prompt = self._completion = 0

    async def of(self, events: AsyncGenerator[dict[str, Any], None]) -> AsyncGenerator[dict[str, Any], None]:
        async with contextlib.aclosing(events):
            async for event in events:
                if usage := event.get("usage"):
                    self._prompt, self._completion = usage["prompt_tokens"], usage["completion_tokens"]
                elif any(_has_text(choice) for choice in event.get("choices", ())):
                    self._completion += 1
                yield event

    def outputs(self) -> Outputs:
        counts = {"prompt_tokens": self._prompt, "completion_tokens": self._completion}
        return {name: np.array([count], np.int32) for name, count in counts.items()}


def _has_text(choice: dict[str, Any]) -> bool:
    return bool(choice.get("text")) or any(value for name, value in choice.get("delta", {}).items() if name != "role")


async def _noting_text(events: Events, stream: Stream) -> Events:
    async with contextlib.aclosing(events):
        async for event in events:
            stream.next_text = resuming.text_of(event)
            yield event


async def _passed_on(events: AsyncGenerator[dict[str, Any], None]) -> AsyncGenerator[Outputs, None]:
    async for event in events:
        yield {"openai_response": np.array([msgspec.json.encode(event)], object)}


def _refuse_links(messages: Any) -> None:
    """An engine would fetch them, from inside the cluster."""
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        for part in (part for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ():
            for name, value in part.items():
                link = value.get("url") if isinstance(value, dict) else value if name.endswith("url") else None
                data = str(value.get("data")) if isinstance(value, dict) else ""
                if (link is not None and not str(link).startswith("data:")) or data.startswith(("http", "file:")):
                    raise InvalidRequest("the content of the 'messages' cannot link to a file; send it as a data: URL")
