"""Every field of the stock clients' requests is honoured, accepted because it changes nothing, or refused by name."""

import inspect

import cohere
import openai
import pytest

from shoal.protocols.openai.calls import read_body
from shoal.protocols.openai.prompts import ChatBody, CompletionBody, inputs_for
from shoal.protocols.openai.vectors import EmbeddingBody, RerankBody
from shoal_cluster.core.errors import InvalidRequest
from tests.support.specs import spec_of
from tests.support.streaming import TEXT

HONOURED = {
    "model": "m",
    "messages": [{"role": "user"}],
    "prompt": "a",
    "input": "a",
    "query": "a",
    "documents": ["a"],
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "temperature", "top_p"], 0.5),
    **dict.fromkeys(["max_completion_tokens", "max_tokens", "seed", "dimensions", "top_n", "max_tokens_per_doc"], 3),
    "priority": 1,
    "response_format": {"type": "json_object"},
    "stop": "a",
    "stream": True,
    "encoding_format": "base64",
    "return_documents": True,
    "rank_fields": ("title",),
    "stream_options": {"include_usage": True},
}
NO_EFFECT = {
    **dict.fromkeys(["user", "safety_identifier", "prompt_cache_key"], "a"),
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "flex",
    "parallel_tool_calls": True,
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit"},
    "prediction": {"content": "a"},
}
REFUSED = {
    "audio": ({"voice": "a"},),
    "best_of": (2, 1),
    "echo": (True, False),
    "function_call": ({"name": "f"}, "auto", "none"),
    "functions": ([{"name": "f"}], []),
    "logit_bias": ({"1": 1}, {}),
    "logprobs": (0, False),
    "max_chunks_per_doc": (2, 1),
    "modalities": (["audio"], ["text"]),
    "moderation": ({"model": "a"},),
    "n": (2, 1),
    "reasoning_effort": ("low",),
    "relevant_spans": ({"type": "enabled"}, {"type": "disabled"}),
    "suffix": ("a", ""),
    "tool_choice": ("required", "auto", "none"),
    "tools": ([{"type": "function"}], []),
    "top_logprobs": (1, 0),
    "verbosity": ("low", "medium"),
    "web_search_options": ({},),
}
"""A value that asks for something, and then those that do not."""
METHODS = [
    (openai.resources.chat.Completions.create, ChatBody),
    (openai.resources.Completions.create, CompletionBody),
    (openai.resources.Embeddings.create, EmbeddingBody),
    (cohere.Client.rerank, RerankBody),
    (cohere.ClientV2.rerank, RerankBody),
]
OF_THE_CLIENT = {"self", "extra_headers", "extra_query", "extra_body", "timeout", "request_options"}
FIELDS = [
    (kind, name) for call, kind in METHODS for name in inspect.signature(call).parameters if name not in OF_THE_CLIENT
]


def read(kind, **fields):
    needed = {"model", "messages", "prompt", "input", "query", "documents"} & set(kind.__struct_fields__)
    return read_body({name: HONOURED[name] for name in needed} | fields, kind)


@pytest.mark.parametrize(("kind", "name"), FIELDS)
def test_a_field_is_of_one_of_the_three_kinds(kind, name):
    if name == "stream_options":
        assert read(kind, stream_options=HONOURED[name]).stream_options.include_usage
    elif name in HONOURED:
        assert getattr(read(kind, **{name: HONOURED[name]}), name) == HONOURED[name]
    elif name in NO_EFFECT:
        assert read(kind, **{name: NO_EFFECT[name]}) == read(kind)
    else:
        asking, *neutral = REFUSED[name]
        with pytest.raises(InvalidRequest, match=f"'{name}' is not supported"):
            read(kind, **{name: asking})
        assert all(read(kind, **{name: value}) == read(kind) for value in [None, *neutral])


def test_a_transcript_takes_a_developer_for_the_system():
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34")]
    messages = [{"role": "developer", "content": "Sum"}, {"role": "user", "content": parts}]
    (inputs,) = inputs_for(spec_of(TEXT), ChatBody(model="m", messages=messages), None)
    assert inputs["text_input"].to_array().item() == b"system: Sum\nuser: Add 12\n34\nassistant:"
