"""The tensors of Triton's backend for vLLM, in terms of OpenAI's completions."""

import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np

from shoal_cluster.backends.model import Outputs
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Array

FLAGS = (
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
_UNSUPPORTED = {"image", "return_logprobs", "return_cumulative_logprob"}
"""They are inputs of Triton's, which `generate` would pass on as parameters."""
_MAX_CONTAINERS = 2**17  # All of an instance's streams wait while one request is parsed.
_JSON_PARAMETERS = ("stop", "stop_token_ids", "logit_bias", "response_format")
"""A request's parameters are numbers and strings, so these come as JSON."""


def json_object(name: str, array: Array) -> dict[str, Any]:
    if (text := array.item()).count(b"[") + text.count(b"{") > _MAX_CONTAINERS:
        raise InvalidRequest(f"the input {name!r} has over {_MAX_CONTAINERS} brackets that open lists and objects")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the input {name!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"the input {name!r} must be a JSON object")
    return value


class Prompt:
    """One request with `text_input`. Its settings are in `sampling_parameters`, or else in its own parameters."""

    def __init__(self, inputs: Mapping[str, Array], parameters: Mapping[str, Any]) -> None:
        if asked := [name for name in parameters if name in _UNSUPPORTED and parameters[name]]:
            raise InvalidRequest(f"the input {asked[0]!r} is not supported; use OpenAI's routes for it")
        self._flags = {name: inputs[name].item() for name in FLAGS if name in inputs}
        try:
            self._text: str = inputs["text_input"].item().decode()
        except UnicodeDecodeError:
            raise InvalidRequest("the text is not UTF-8") from None
        if "sampling_parameters" in inputs:
            settings = json_object("sampling_parameters", inputs["sampling_parameters"])
        else:
            settings = {name: _parsed(name, value) for name, value in parameters.items()}
        self._is_streamed = bool(self._flags.get("stream"))
        if self._is_streamed and self._flags.get("exclude_input_in_output") is False:
            raise InvalidRequest("a stream leaves the prompt out, so exclude_input_in_output cannot be false")
        # Triton's clients write numbers and booleans as strings.
        self.body = {name: _parsed("", value) if name != "stop" else value for name, value in settings.items()}
        self.body |= {"prompt": self._text, "stream": self._is_streamed}
        if self._is_streamed and self.body.get("n", 1) != 1:
            raise InvalidRequest("a stream has one choice; leave n out, or use OpenAI's routes")

    async def responses(self, events: AsyncGenerator[dict[str, Any], None]) -> AsyncGenerator[Outputs, None]:
        """A stream's counts of tokens come with its last text."""
        last: list[dict[str, Any]] = []
        usage: dict[str, int] = {}
        async for event in events:
            usage, choices = event.get("usage") or usage, event.get("choices")
            if choices and (choices[0].get("finish_reason") or not self._is_streamed):
                last = choices
            elif choices:
                yield self._outputs(choices, {})
        yield self._outputs(last, usage)

    def _outputs(self, choices: list[dict[str, Any]], usage: dict[str, int]) -> Outputs:
        start = "" if self._is_streamed or self._flags.get("exclude_input_in_output") else self._text
        outputs: dict[str, Array] = {"text_output": np.array([start + choice["text"] for choice in choices], object)}
        if self._flags.get("return_finish_reason"):
            outputs["finish_reason"] = np.array([str(choice.get("finish_reason")) for choice in choices], object)
        for name, count in (("num_input_tokens", "prompt_tokens"), ("num_output_tokens", "completion_tokens")):
            if self._flags.get(f"return_{name}"):
                outputs[name] = np.array([usage.get(count, 0)], np.uint32)
        return outputs


def _parsed(name: str, value: Any) -> Any:
    """Returns the JSON in a string, or else the value as it is."""
    if isinstance(value, str) and (not name or (name in _JSON_PARAMETERS and value.startswith(("[", "{")))):
        try:
            return json.loads(value.lower() if value in ("True", "False") else value)
        except (ValueError, RecursionError):
            return value
    return value
