"""Each framework, with its own defaults, gets the answers that plain HTTP gets."""

import asyncio
import os

import langchain_openai
import litellm
import numpy as np
import openai
import pydantic
import pytest
import requests
from llama_index.core.llms import ChatMessage
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank

URL = os.environ["SHOAL_URL"]
V1 = f"{URL}/v1"
EMBEDDER, RERANKER, CHATTER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2", "SmolLM2-135M-Instruct"
TEXTS = ["Shares fell.", "Paris is the capital of France.", "A cat sits on the mat."]
QUESTION = "What is the capital of France?"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 12}
LANGCHAIN = {"base_url": V1, "api_key": "none"}
OTHERS = {"api_base": V1, "api_key": "none"}


def post(path, **body):
    response = requests.post(f"{V1}/{path}", json=body, timeout=100)
    response.raise_for_status()
    return response.json()


@pytest.fixture(scope="module")
def vectors():
    return [entry["embedding"] for entry in post("embeddings", model=EMBEDDER, input=TEXTS)["data"]]


@pytest.fixture(scope="module")
def answer():
    text = post("chat/completions", model=CHATTER, messages=CHAT, **GREEDY)["choices"][0]["message"]["content"]
    assert "Paris" in text
    return text


@pytest.fixture(scope="module")
def continuation():
    text = post("completions", model=CHATTER, prompt=PROMPT, **GREEDY)["choices"][0]["text"]
    assert text.startswith(" Paris")
    return text


@pytest.fixture(scope="module")
def best():
    result = post("rerank", model=RERANKER, query=QUESTION, documents=TEXTS)["results"][0]
    assert result["index"] == 1
    return pytest.approx(result["relevance_score"])


def test_langchain_chats(answer):
    model = langchain_openai.ChatOpenAI(model=CHATTER, **LANGCHAIN, **GREEDY)
    message = model.invoke(CHAT)
    assert message.content == answer and message.usage_metadata["input_tokens"] > 10
    assert "".join(chunk.content for chunk in model.stream(CHAT, stream_usage=True)) == answer
    assert [message.content for message in asyncio.run(model.abatch([CHAT] * 3))] == [answer] * 3
    assert model.invoke(CHAT, stop=["Paris"]).content == answer.partition("Paris")[0]


def test_langchain_completes(continuation):
    model = langchain_openai.OpenAI(model=CHATTER, **LANGCHAIN, **GREEDY)
    assert model.batch([PROMPT] * 2) == [continuation] * 2
    assert "".join(model.stream(PROMPT)) == continuation


def test_langchain_embeds_once_it_is_told_to_send_text(vectors, monkeypatch):
    # Its default tokenizer would be downloaded from OpenAI.
    encoding = type("Encoding", (), {"encode_ordinary": staticmethod(lambda text: list(text.encode()))})
    monkeypatch.setattr("tiktoken.encoding_for_model", lambda name: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain_openai.OpenAIEmbeddings(model=EMBEDDER, **LANGCHAIN).embed_documents(TEXTS)
    model = langchain_openai.OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **LANGCHAIN)
    np.testing.assert_allclose(model.embed_documents(TEXTS), vectors, atol=1e-5)


def test_langchains_tools_are_refused_by_name():
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    with pytest.raises(openai.BadRequestError, match="'tools' is not supported"):
        langchain_openai.ChatOpenAI(model=CHATTER, **LANGCHAIN).bind_tools([tool]).invoke(CHAT)


def test_llamaindex_generates(answer, continuation):
    messages = [ChatMessage(**message) for message in CHAT]
    model = OpenAILike(model=CHATTER, is_chat_model=True, **OTHERS, **GREEDY)
    assert model.chat(messages).message.content == answer
    assert "".join(chunk.delta for chunk in model.stream_chat(messages)) == answer
    assert OpenAILike(model=CHATTER, **OTHERS, **GREEDY).complete(PROMPT).text == continuation


def test_llamaindex_embeds_and_reranks(vectors, best):
    model = OpenAILikeEmbedding(model_name=EMBEDDER, **OTHERS)
    np.testing.assert_allclose(model.get_text_embedding_batch(TEXTS), vectors, atol=1e-5)
    reranker = CohereRerank(model=RERANKER, api_key="none", base_url=URL, top_n=1)
    (node,) = reranker.postprocess_nodes([NodeWithScore(node=TextNode(text=t)) for t in TEXTS], query_str=QUESTION)
    assert (node.text, node.score) == (TEXTS[1], best)


def test_litellm_generates(answer, continuation):
    options = {"model": f"openai/{CHATTER}", **OTHERS, **GREEDY}
    assert litellm.completion(messages=CHAT, **options).choices[0].message.content == answer
    chunks = litellm.completion(messages=CHAT, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    assert litellm.text_completion(prompt=PROMPT, **options).choices[0].text == continuation


def test_litellm_embeds_and_reranks(vectors, best):
    data = litellm.embedding(model=f"openai/{EMBEDDER}", input=TEXTS, **OTHERS).data
    np.testing.assert_allclose([entry["embedding"] for entry in data], vectors, atol=1e-5)
    ranked = litellm.rerank(model=f"cohere/{RERANKER}", query=QUESTION, documents=TEXTS, api_base=URL, api_key="none")
    assert (ranked.results[0]["index"], ranked.results[0]["relevance_score"]) == (1, best)


def test_litellm_recognises_a_text_that_is_too_long():
    with pytest.raises(litellm.ContextWindowExceededError, match="truncate"):
        litellm.embedding(model=f"openai/{EMBEDDER}", input=["word " * 300], **OTHERS)


@pytest.mark.parametrize("method", ["json_schema", "json_mode"])
def test_langchain_gets_structured_output(method):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field("", max_length=20)

    chat = langchain_openai.ChatOpenAI(model=CHATTER, temperature=0, max_tokens=200, **LANGCHAIN)
    question = f'{QUESTION} Answer in JSON, as {{"city": "NAME"}}.'
    assert isinstance(chat.with_structured_output(Capital, method=method).invoke(question), Capital)
