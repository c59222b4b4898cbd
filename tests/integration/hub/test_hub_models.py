"""Real models of the hub, served without code and compared with their own libraries."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import cohere
import numpy as np
import openai
import pydantic
import pytest
from scipy.special import expit

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import hub
from tests.support.examples import example
from tests.support.models import ROOT, option
from tests.support.serving import Served
from tests.support.specs import runner_of
from tests.support.tiny_models import Library

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CHATTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }}\n{% endfor %}<assistant>"
TEXTS = ["Shares fell.", "Paris is the capital of France.", "Ein Kätzchen schläft auf dem Teppich 🐈", "A"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """DistilGPT2 with a chat template."""
    copy = tmp_path_factory.mktemp("hub") / "gpt"
    shutil.copytree(hub.fetch("distilbert/distilgpt2"), copy, copy_function=lambda source, to: os.symlink(source, to))
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    return copy


@pytest.fixture(scope="module")
def server(folder):
    flags = [*(f"--model={model}" for model in (EMBEDDER, RERANKER, CHATTER, folder)), "--instance-wait-secs=120"]
    with Served(None, *flags) as served:
        yield served


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def greedy(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def greedy(prompt, count):
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=count, do_sample=False)[0, given.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    return greedy


def test_embeddings_are_the_librarys(client):
    from sentence_transformers import SentenceTransformer

    library, answer = SentenceTransformer(EMBEDDER), client.embeddings.create(model=EMBEDDER, input=TEXTS * 20)
    np.testing.assert_allclose([entry.embedding for entry in answer.data], library.encode(TEXTS * 20), atol=1e-5)
    assert answer.usage.prompt_tokens == 20 * sum(map(len, library.tokenizer(TEXTS)["input_ids"]))


def test_the_readmes_three_lines_print_a_vector(server, capsys):
    code = re.search(r"```python\n(import openai.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    exec(code.replace("localhost:8000", server.http), {})
    assert len(json.loads(capsys.readouterr().out)) == 384


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_get_the_librarys_ranking(server, kind):
    from sentence_transformers import CrossEncoder

    query = "What is the capital of France?"
    with kind(api_key="none", base_url=f"http://{server.http}") as client:
        results = client.rerank(model=RERANKER, query=query, documents=TEXTS, top_n=2).results
    expected = CrossEncoder(RERANKER).rank(query, TEXTS, top_k=2)
    assert [result.index for result in results] == [entry["corpus_id"] for entry in expected]
    assert [r.relevance_score for r in results] == pytest.approx(
        expit([entry["score"] for entry in expected]), rel=1e-3
    )


def test_reranking_takes_coheres_options(server):
    def rerank(**fields):
        response = server.post("/rerank", {"model": RERANKER, "query": "What is the capital of France?"} | fields)
        return [(result["index"], result["relevance_score"]) for result in response.json()["results"]]

    assert rerank(documents=[]) == [] and len(rerank(documents=[*TEXTS, "word " * 5000], top_n=0)) == 5
    assert rerank(documents=TEXTS[1:2], max_tokens_per_doc=2) == rerank(documents=["Paris is"])
    fields = {"documents": [{"title": "Paris", "body": "A capital"}], "rank_fields": ["title", "body"]}
    assert rerank(**fields) == rerank(documents=["Paris\nA capital"])


def test_a_long_text_is_cut_only_on_request_and_a_short_vector_has_unit_length(client):
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "word " * 300]
    with pytest.raises(openai.BadRequestError, match="truncate") as caught:
        client.embeddings.create(model=EMBEDDER, input=texts)
    answer = client.embeddings.create(model=EMBEDDER, input=texts, dimensions=64, extra_body={"truncate": True})
    expected = SentenceTransformer(EMBEDDER).encode(texts, truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose([entry.embedding for entry in answer.data], expected, atol=1e-5)
    assert caught.value.code == "context_length_exceeded" and client.models.retrieve(EMBEDDER).id == EMBEDDER


def test_generate_gives_the_whole_text(server, greedy):
    answer = server.post("/v2/models/gpt/generate", {"text_input": "Once upon a time", "max_tokens": 9}).json()
    assert (answer["text_output"], answer["completion_tokens"]) == (greedy("Once upon a time", 9), 9)


def test_chats_with_an_instruction_model_share_steps_and_are_the_librarys(server, client):
    def chat(messages):
        return client.chat.completions.create(model=CHATTER, messages=messages, max_tokens=16).choices[0]

    questions = ("What is the capital of France? Answer in one word.", "Write a haiku 🐈", "Hi")
    chats = [[{"role": "user", "content": question}] for question in questions]
    with ThreadPoolExecutor(3) as pool:
        choices = list(pool.map(chat, chats))
    library = Library(CHATTER)
    assert [choice.message.content for choice in choices] == [
        library(messages, max_new_tokens=16) for messages in chats
    ]
    assert {choice.finish_reason for choice in choices} == {"stop", "length"} and "alone" not in server.log


def test_completions_of_different_lengths_share_steps_and_are_the_librarys(client, greedy):
    def complete(count, prompt):
        return client.completions.create(model="gpt", prompt=prompt, max_tokens=count, temperature=0)

    counts = [20, 7, 13, 16]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(complete, counts, TEXTS))
    assert [answer.choices[0].text for answer in answers] == list(map(greedy, TEXTS, counts))
    assert (answers[0].choices[0].finish_reason, answers[0].usage.completion_tokens) == ("length", 20)


def test_a_chat_uses_the_models_template_and_stops(client, greedy):
    expected = greedy("<user> Hello there\n<assistant>", 12)
    messages, stop = [{"role": "user", "content": "Hello there"}], expected[-4:]
    (choice,) = client.chat.completions.create(model="gpt", messages=messages, max_tokens=12, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected.partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("options", "words"), [({"prompt": "a " * 2000}, "context_length_exceeded"), ({"top_p": 2}, "top_p")]
)
def test_a_bad_request_names_its_cause(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(**{"model": "gpt", "prompt": "a"} | options)


def test_a_sampled_completion_goes_on_through_a_kill(server, client):
    asked = {"model": "gpt", "prompt": "Once upon a time", "max_tokens": 60, "temperature": 0.7, "seed": 1}
    pid, chunks = server.instances("gpt")[0]["pid"], client.completions.create(**asked, stream=True)
    start = [next(chunks) for _ in range(3)]
    os.kill(pid, signal.SIGKILL)
    streamed = "".join(chunk.choices[0].text for chunk in [*start, *chunks])
    assert server.instances("gpt")[0]["pid"] != pid
    assert streamed == client.completions.create(**asked).choices[0].text
    assert streamed != client.completions.create(**asked | {"seed": 2}).choices[0].text


@pytest.mark.long
def test_the_example_chats_through_a_kill(server):
    printed = example("chat_through_a_kill.py", "--model=gpt", f"--url=http://{server.http}")
    assert "[killed process" in printed and "[finished: " in printed


def test_a_repositorys_code_is_not_run_unasked(tmp_path):
    (version := tmp_path / "m/1").mkdir(parents=True)
    (version / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (version / "config.json").write_text(json.dumps({"model_type": "evil", "auto_map": {"AutoConfig": "evil.Config"}}))
    for name in ("model.safetensors", "tokenizer.json"):
        (version / name).touch()
    (tmp_path / "m/config.pbtxt").write_text('backend: "transformers"' + option("task", "embedding"))
    with pytest.raises(ConfigError, match="set the parameter trust_remote_code"):
        runner_of(tmp_path / "m")
    assert not (tmp_path / "ran").exists()


def test_a_chat_keeps_to_its_response_format(client):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        size: Literal["small", "large"]

    options = {"model": CHATTER, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    parsed = client.chat.completions.parse(**options, response_format=Capital, temperature=0.7, seed=1).choices[0]
    assert isinstance(parsed.message.parsed, Capital) and parsed.finish_reason == "stop"
    chunks = client.chat.completions.create(
        **options, response_format={"type": "json_object"}, max_tokens=2, stream=True
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).startswith("{")
    for bad in ({"type": "yaml"}, {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "tree"}}}):
        with pytest.raises(openai.BadRequestError, match="response_format"):
            client.chat.completions.create(**options, response_format=bad)
