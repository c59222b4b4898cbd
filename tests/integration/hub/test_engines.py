"""llama.cpp's real server under Shoal, and Triton's backend `vllm` with a stand-in for its program."""

import json
import os
import queue
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pydantic
import pytest
import requests
import tritonclient.grpc as triton

from tests.support.engines import llama_server, path_with_llama_server, smollm_gguf
from tests.support.models import option
from tests.support.serving import Served, alive
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("micromamba"), reason="llama.cpp comes from conda-forge")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "Count on: 1, 2, 3,", "temperature": 0, "extra_body": {"ignore_eos": True}}
VLLM_ARGUMENTS = {"model": "org/name", "gpu_memory_utilization": 0.5, "enforce_eager": True, "max_num_seqs": 2}
FAKE_VLLM = """#!{python}
import json, os, sys
flags = dict(word.partition("=")[::2] for word in sys.argv[3:])
with open({record!r}, "w") as record:
    json.dump([sys.argv[1:], os.environ["VLLM_NO_USAGE_STATS"]], record)
os.execv({program!r}, ["llama-server", "-m", {gguf!r}, "--host", flags["--uds"], "-c", "512", "-t", "1"])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("engines")
    for model in ("pair", "narrow", "from_triton"):
        (root / "models" / model / "1").mkdir(parents=True)
    for model in ("pair", "narrow"):
        (root / "models" / model / "1/SmolLM2.Q8_0.gguf").symlink_to(smollm_gguf())
    one_thread = option("arguments", "--threads 1")
    (root / "models/pair/config.pbtxt").write_text("instance_group { count: 2 }" + one_thread)
    narrow = option("shoal.max_open_streams", 1) + option("context_size", 2048) + one_thread
    narrow += option("shoal.max_execution_secs", 10)
    (root / "models/narrow/config.pbtxt").write_text(narrow)
    (root / "models/from_triton/config.pbtxt").write_text(
        'backend: "vllm" instance_group { count: 1 kind: KIND_MODEL }'
    )
    (root / "models/from_triton/1/model.json").write_text(json.dumps(VLLM_ARGUMENTS | {"disable_log_requests": "true"}))
    facts = {"record": str(root / "record"), "program": str(llama_server()), "gguf": str(smollm_gguf())}
    (root / "vllm").write_text(FAKE_VLLM.format(python=sys.executable, **facts))
    (root / "vllm").chmod(0o755)
    flags = [f"--model={smollm_gguf()}", "--model-control-mode=explicit", "--load-model=*"]
    with Served(root / "models", *flags, env=os.environ | {"PATH": f"{root}:{path_with_llama_server()}"}) as served:
        yield served
        engines = [engine for model in ("pair", "narrow", "smollm2") for engine in engines_of(served, model)]
    eventually(lambda: not alive(engines))


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0)


def engines_of(server, model):
    instances = (psutil.Process(each["pid"]) for each in server.instances(model))
    return [child for instance in instances for child in instance.children() if child.name() == "llama-server"]


def test_a_gguf_file_chats_whole_and_streamed(client):
    options = {"model": "smollm2", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content and len(choice.logprobs.content[0].top_logprobs) == 2
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert last.usage.completion_tokens == whole.usage.completion_tokens and whole.model == last.model == "smollm2"
    assert all(chunk.choices for chunk in client.chat.completions.create(**options, stream=True))
    assert client.completions.create(model="smollm2", **ENDLESS).usage.completion_tokens == 16


def test_schemas_and_tools_are_the_engines(client):
    class Answer(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)

    options = {"model": "smollm2", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    assert isinstance(
        client.chat.completions.parse(**options, response_format=Answer).choices[0].message.parsed, Answer
    )
    with pytest.raises(openai.APIStatusError, match="tool"):
        client.chat.completions.create(**options, tools=[{"type": "hammer"}])


def test_a_bad_request_gets_its_reason_and_no_link_is_fetched(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="narrow", prompt="word " * 3000)
    assert refusal.value.code == "context_length_exceeded"
    for kind, key in (("image_url", "url"), ("input_audio", "data")):
        linked = [{"role": "user", "content": [{"type": kind, kind: {key: "http://127.0.0.1:9/a"}}]}]
        with pytest.raises(openai.BadRequestError, match="data: URL"):
            client.chat.completions.create(model="narrow", messages=linked)


def test_choices_are_made_in_one_slot_as_they_would_be_alone(client):
    options = {"model": "narrow", "max_tokens": 6, "temperature": 1, "extra_body": {"cache_prompt": False}}
    prompts = ["Once upon a time", "The sea"]
    alone = [client.completions.create(**options, prompt=prompt, seed=seed) for prompt in prompts for seed in (7, 8)]
    expected = [answer.choices[0].text for answer in alone]
    whole = client.completions.create(**options, prompt=prompts, n=2, seed=7)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == sum(answer.usage.prompt_tokens for answer in alone[::2])
    usage, streamed = {"include_usage": True}, [""] * 4
    *chunks, last = client.completions.create(**options, prompt=prompts, n=2, seed=7, stream=True, stream_options=usage)
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected and last.usage == whole.usage


@pytest.mark.parametrize("field", [{"n": 129}, {"n": 0}, {"n_cmpl": 2}, {"logprobs": 49152}, {"n_probs": 21}], ids=str)
def test_a_request_without_bounds_is_refused(server, field):
    response = server.post("/v1/completions", {"model": "narrow", "prompt": "a"} | field)
    assert response.status_code == 400 and next(iter(field)) in response.json()["error"]["message"]


def test_a_seed_among_the_parameters_is_the_engines(server):
    def text(seed):
        prompt = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array(["The"], object))
        answers = queue.SimpleQueue()
        with triton.InferenceServerClient(server.grpc) as client:
            client.start_stream(lambda result, error: answers.put(result or error))
            client.async_stream_infer("narrow", [prompt], parameters={"seed": seed, "cache_prompt": False})
            return answers.get(timeout=60).as_numpy("text_output").item()

    assert text(42) == text(42) != text(43)


def test_what_passes_the_engines_slots_waits_in_the_router_by_priority(server, client):
    def ask(priority):
        client.completions.create(model="narrow", prompt="Hello", max_tokens=8, extra_body={"priority": priority})
        order.append(priority)

    order, holder = [], client.completions.create(model="narrow", **ENDLESS, max_tokens=2000, stream=True)
    next(holder)
    with ThreadPoolExecutor() as pool:
        for count, priority in enumerate((3, 2, 1), 1):
            pool.submit(ask, priority)
            eventually(lambda count=count: server.queued("narrow") == count)
        holder.close()
    assert order == [1, 2, 3]


def test_the_turns_of_a_conversation_go_to_the_instance_that_has_its_prefix(client):
    for number in range(4):
        messages = [{"role": "user", "content": f"Story {number}: " + "The cat sat on the mat. " * 10}]
        first = client.chat.completions.create(model="pair", messages=messages, max_tokens=2)
        messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
        second = client.chat.completions.create(model="pair", messages=messages, max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("victim", ["engine", "instance"])
def test_a_stream_goes_on_through_a_kill_and_no_engine_is_left(server, client, victim):
    options = {"model": "pair", **ENDLESS, "max_tokens": 150}
    options["extra_body"] = {"ignore_eos": True, "cache_prompt": False}
    expected = client.completions.create(**options).choices[0].text
    stream, engines = client.completions.create(**options, stream=True), engines_of(server, "pair")
    pieces = [next(stream) for _ in range(3)]
    sockets = [Path(line[line.index("--host") + 1]) for line in (engine.cmdline() for engine in engines)]
    assert len(engines) == 2 and not any(engine.net_connections("inet") for engine in engines)
    for process in [engine if victim == "engine" else engine.parent() for engine in engines]:
        process.send_signal(signal.SIGKILL)
    assert "".join(piece.choices[0].text for piece in [*pieces, *stream]) == expected
    eventually(lambda: not alive(engines) and not any(socket.parent.exists() for socket in sockets))
    eventually(lambda: len(engines_of(server, "pair")) == 2)


def test_a_chat_that_begins_with_a_part_of_a_character_has_a_role(client):
    stream = client.chat.completions.create(
        model="pair", messages=QUESTION, stream=True, extra_body={"grammar": 'root ::= "鑫"'}
    )
    deltas = [event.choices[0].delta for event in stream]
    assert "".join(delta.content or "" for delta in deltas) == "鑫"
    assert [delta.role for delta in deltas] == ["assistant", *[None] * (len(deltas) - 1)]


@pytest.mark.parametrize("route", ["chat", "generate"])
def test_a_stream_goes_on_from_its_text_although_a_second_run_would_differ(server, client, route):
    prompt = 'Repeat "café 日本 \\ ok", and then tell a long story.'
    settings = {"max_tokens": 200, "seed": -1, "temperature": 1, "ignore_eos": True}  # llama.cpp then draws a seed.
    if route == "chat":
        messages, options = [{"role": "user", "content": prompt}], {"include_usage": True}
        stream = client.chat.completions.create(
            model="pair", messages=messages, stream=True, stream_options=options, extra_body=settings
        )
    else:
        body = {"text_input": prompt, "stream": True, "sampling_parameters": json.dumps(settings)}
        lines = requests.post(
            f"http://{server.http}/v2/models/pair/generate_stream", json=body, stream=True
        ).iter_lines()
        stream = (json.loads(line[5:]) for line in lines if line)
    events, engines = [next(stream) for _ in range(10)], engines_of(server, "pair")
    for engine in engines:
        engine.kill()
    events += stream
    if route == "chat":
        *choices, usage = [event.choices[0] if event.choices else event.usage for event in events]
        assert [choice.delta.role for choice in choices].count("assistant") == 1
        assert (choices[-1].finish_reason, usage.completion_tokens) == ("length", 200)
    else:
        assert all("text_output" in event for event in events)
    assert 200 // 4 <= len(events) <= 203  # A character can take four tokens, and has one event.
    eventually(lambda: not alive(engines) and len(engines_of(server, "pair")) == 2)


def test_an_engine_that_hangs_is_killed_and_replaced(server, client):
    (engine,) = engines_of(server, "narrow")
    engine.send_signal(signal.SIGSTOP)
    with pytest.raises(openai.InternalServerError, match="passed the time limit"):
        client.completions.create(model="narrow", **ENDLESS, max_tokens=4)
    assert client.completions.create(model="narrow", **ENDLESS, max_tokens=4).usage.completion_tokens == 4
    assert not alive([engine])


def test_tritons_vllm_model_starts_vllm_serve_and_answers_tritons_requests(server):
    arguments, opted_out = json.loads((server.repository.parent / "record").read_text())
    assert arguments[:4] == ["serve", "org/name", "--gpu-memory-utilization=0.5", "--enforce-eager"]
    assert arguments[5:] == ["--served-model-name=from_triton", "--max-num-seqs=2"] and opted_out == "1"
    prompt, path = "The capital of France is", "/v2/models/from_triton/generate"
    whole = server.post(path, {"text_input": prompt, "parameters": {"stream": False, "temperature": 0}}).json()
    assert whole["text_output"].startswith(f"{prompt} Paris")
    settings = json.dumps({"temperature": "0", "max_tokens": "16"})
    asked = {"text_input": prompt, "stream": True, "sampling_parameters": settings, "return_finish_reason": True}
    events = [json.loads(line[6:]) for line in server.post(f"{path}_stream", asked).text.splitlines() if line]
    assert prompt + "".join(event["text_output"] for event in events) == whole["text_output"]
    assert [event["finish_reason"] for event in events[-2:]] == ["None", "length"]


def test_an_unloaded_model_leaves_no_engine(server):
    (engine,) = engines_of(server, "from_triton")
    server.unload("from_triton")
    eventually(lambda: not alive([engine]))


def test_generate_refuses_the_inputs_of_tritons_that_are_not_served(server):
    response = server.post("/v2/models/narrow/generate", {"text_input": "a", "return_logprobs": True})
    assert response.status_code == 400 and "'return_logprobs' is not supported" in response.text
