import openai
import openapi_spec_validator
import pytest

from tests.support.surface import RELEASED


def user(content):
    return [{"role": "user", "content": content}]


def test_a_chat_is_answered_whole_and_streamed(client):
    whole = client.chat.completions.create(model="words", messages=user([{"type": "text", "text": "a b"}]))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.usage.completion_tokens) == ("a b ", "stop", 2)
    options = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="words", messages=user("a b"), **options) as stream:
        joined = stream.get_final_completion()
    assert (joined.choices[0].message.role, joined.choices[0].message.content) == ("assistant", "a b ")
    assert joined.usage == whole.usage


@pytest.mark.parametrize(("stop", "text"), [("b c", "a "), (["zz", "d"], "a b c "), ("d e", "a b c d ")])
def test_text_ends_before_a_stop_that_may_span_responses(client, stop, text):
    chunks = list(client.completions.create(model="words", prompt="a b c d", stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_each_prompt_gets_a_choice(client):
    choices = client.completions.create(model="words", prompt=["a", "b"], n=1, user="me").choices
    assert [(choice.index, choice.text) for choice in choices] == [(0, "a "), (1, "b ")]


@pytest.mark.parametrize("encoding", ["float", openai.omit])
def test_more_inputs_than_a_batch_takes_are_split_and_joined(client, encoding):
    answer = client.embeddings.create(model="lengths", input=["x" * n for n in range(41)], encoding_format=encoding)
    assert [entry.embedding for entry in answer.data] == [[n, 4 if n < 40 else 1] for n in range(41)]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "nope"}, openai.NotFoundError, "nope"),
        ({"model": "someone/words"}, openai.NotFoundError, "someone/words"),
        ({"model": "lengths"}, openai.BadRequestError, "does not generate text"),
        ({"n": 2}, openai.BadRequestError, "'n'"),
        ({"temperature": 0.5}, openai.BadRequestError, "'temperature'"),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "'tools'"),
        ({"messages": user([{"type": "image_url"}])}, openai.BadRequestError, "only be text"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, openai.BadRequestError, "needs text"),
        ({"messages": user("boom"), "stream": True}, openai.InternalServerError, "boom"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "token"),
    ],
)
def test_an_error_has_openais_shape_and_names_its_cause(client, options, error, words):
    with pytest.raises(error) as caught:
        client.chat.completions.create(**{"model": "words", "messages": user("a")} | options)
    assert words in caught.value.body["message"] and caught.value.type


def test_both_kinds_of_client_can_list_the_models(server, client):
    listed = [model["name"] for model in server.get("/v1/models").json()["models"]]
    assert [model.id for model in client.models.list()] == sorted(listed) and "words" in listed


def test_the_description_is_valid_and_has_every_route(server):
    openapi_spec_validator.validate(document := server.get("/openapi.json").json())
    names = {"model": "m", "version": "1", "label": "l", "region": "r"}
    described = {(m.upper(), path.format(**names)) for path, methods in document["paths"].items() for m in methods}
    assert {(method, path) for method, paths in RELEASED["routes"].items() for path in paths} <= described


def test_what_changes_nothing_is_accepted_by_a_model_without_such_inputs(client):
    options = {
        "stop": "",
        "stream_options": {"include_usage": None},
        "extra_body": {"top_k": -1, "repetition_penalty": 1},
    }
    answer = client.chat.completions.create(model="words", messages=user("a"), presence_penalty=0, **options)
    assert answer.choices[0].message.content == "a "


def test_a_transcript_keeps_parts_apart_and_refuses_tool_calls(client):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34")]
    messages = [
        {"role": "developer", "content": "Sum"},
        *user(parts),
        {"role": "assistant", "refusal": "No", "tool_calls": []},
    ]
    answer = client.chat.completions.create(model="words", messages=messages).choices[0].message.content
    assert answer.split() == ["Sum", "Add", "12", "34", "No"]
    with pytest.raises(openai.BadRequestError, match="'tool_calls'"):
        client.chat.completions.create(model="words", messages=[{"role": "assistant", "tool_calls": [{"id": "a"}]}])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ({"dimensions": 3}, "at most 2"),
        ({"extra_body": {"input_type": "query"}}, "'input_type' is not supported"),
    ],
)
def test_an_embeddings_refusal_names_its_remedy(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.embeddings.create(**{"model": "lengths", "input": "a"} | options)


def test_a_model_is_described_to_both_kinds_of_client_and_other_routes_are_not_found(server, client):
    assert (
        client.models.retrieve("words").id == "words" and server.get("/v1/models/words").json()["model_version_status"]
    )
    for call in (lambda: client.responses.create(model="words", input="a"), client.files.list):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert "/v1/chat/completions" in caught.value.body["message"]
