import json
import os
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import openai
import pytest

import shoal
from tests.support.waiting import eventually

GENERATORS = pytest.mark.parametrize("model", ["words", "async_words"])


def say(client, model, prompt, **options):
    chunks = client.completions.create(model=model, prompt=prompt, stream=True, **options)
    return (chunk.choices[0].text.strip() for chunk in chunks if chunk.choices[0].text)


def kill(server, model):
    os.kill(pid := eventually(lambda: server.instances(model))[0]["pid"], signal.SIGKILL)
    return pid


def text(prompt):
    return {"text_input": np.array([[prompt]], object)}


@GENERATORS
def test_a_generator_streams_over_grpc_and_generate_stream(server, api, model):
    assert [response["text_output"].item() for response in api.infer_async(model, text("a b"))] == [b"a ", b"b "]
    events = server.post(f"/v2/models/{model}/generate_stream", {"text_input": "a boom"}).text.split("data: ")[1:]
    first, last = map(json.loads, events)
    assert first["text_output"] == "a " and "ValueError: boom" in last["error"]
    assert server.post(f"/v2/models/{model}/generate_stream", {"text_input": "no"}).status_code == 400


@GENERATORS
def test_an_endless_generator_holds_up_nobody_and_is_closed_when_its_client_leaves(client, model, tmp_path):
    with client.completions.create(model=model, prompt=f"forever touch:{tmp_path}/closed", stream=True) as endless:
        next(endless)
        assert list(say(client, model, "a b")) == ["a", "b"]
    eventually((tmp_path / "closed").exists)


@pytest.mark.parametrize("model", ["words", "chat"])
def test_a_call_in_a_session_gets_the_responses_joined(api, model):
    with api.create_session(model) as session:
        (said,) = session.make_callable(["text_input"], ["text_output"])(np.array([["a b"]], object))
    assert said.ravel().tolist() == [b"a ", b"b "]


def test_a_turn_that_meets_a_stop_can_be_repeated(client):
    headers = {"Shoal-Conversation": "007; start; end", "Idempotency-Key": "stopped"}
    for _ in range(2):
        assert list(say(client, "chat", "a b" + " c" * 500, stop="b", extra_headers=headers)) == ["a"]


def test_a_stream_that_crashes_its_instance_fails_alone(server, client, tmp_path):
    innocent = say(client, "async_words", f"a wait:{tmp_path}/go b")
    assert next(innocent) == "a"
    poison = say(client, "async_words", "a crash")
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(list, poison)
        wait([failing], timeout=8)
        (tmp_path / "go").touch()
        assert list(innocent) == ["b"] and isinstance(failing.exception(), openai.APIError)
    eventually(lambda: re.search(r"async_words.* died: .*while it ran \d request", server.log))


def test_requests_join_and_leave_between_steps_by_priority(api):
    def sees(stream, batch):
        return any(response["text_output"].item() == batch for _, response in zip(range(2000), stream, strict=False))

    first = iter(a := api.infer_async("stepped", text("a")))
    assert sees(first, b"a")
    b = api.infer_async("stepped", text("b"))
    assert sees(first, b"ab")
    urgent = api.infer_async("stepped", text("u"), priority=1)
    assert sees(first, b"au")
    with pytest.raises(shoal.Unavailable, match="timeout expired"):
        list(api.infer_async("stepped", text("c"), timeout_s=0.1))
    urgent.cancel()
    assert sees(first, b"ab")
    a.cancel()
    assert sees(iter(b), b"b")
    b.cancel()


def test_tritons_iterative_sequences_run_alone_with_a_key_and_inside_a_sequence(api):
    def count(x, **options):
        return api.infer_async("iterative", {"x": np.float32([[x]])}, **options)

    calls = [count(3), count(2, request_id="k"), count(1, correlation_id=9, start=True)]
    assert [[response["y"].item() for response in call] for call in calls] == [[3, 2, 1, 0], [2, 1, 0], [1, 0]]
    assert [response["y"].item() for response in count(2, request_id="k")] == [2, 1, 0]


@pytest.mark.parametrize("keyed", [False, True])
def test_a_sampled_stream_goes_on_after_a_kill(server, client, tmp_path, keyed):
    headers = {"Idempotency-Key": uuid.uuid4().hex} if keyed else {}
    prompt = f"draw draw wait:{tmp_path}/go c d"
    words = say(client, "words", prompt, extra_headers=headers)
    drawn = [next(words), next(words)]
    kill(server, "words")
    (tmp_path / "go").touch()
    assert list(words) == ["c", "d"]
    assert (list(say(client, "words", prompt, extra_headers=headers)) == [*drawn, "c", "d"]) is keyed


def test_an_unchanged_triton_model_goes_on_after_a_kill(server, api):
    responses = iter(api.infer_async("repeat", {"x": np.float32([[40_000]])}))
    seen = [next(responses)["y"].item() for _ in range(10)]
    kill(server, "repeat")
    assert seen + [response["y"].item() for response in responses] == list(range(40_000))


@pytest.mark.parametrize("model", ["words", "chat"])
def test_a_stream_that_cannot_be_repeated_fails_clearly(server, client, tmp_path, model):
    words = say(client, model, f"pid wait:{tmp_path}/go a", extra_headers={"Shoal-Conversation": "once; start"})
    next(words)
    kill(server, model)
    (tmp_path / "go").touch()
    with pytest.raises(openai.APIError, match="could not be repeated"):
        next(words)
    if model == "chat":
        with pytest.raises(openai.BadRequestError, match="cancelled"):
            next(say(client, model, "a", extra_headers={"Shoal-Conversation": "once"}))


def test_a_keyed_turn_whose_client_times_out_runs_to_its_end_for_the_repeat(client, tmp_path):
    def turn(client):
        headers = {"Shoal-Conversation": "patient; start; end", "Idempotency-Key": "first"}
        return client.completions.create(model="chat", prompt=f"a wait:{tmp_path}/go b", extra_headers=headers)

    with pytest.raises(openai.APITimeoutError):
        turn(client.with_options(timeout=1, max_retries=1))
    (tmp_path / "go").touch()
    assert turn(client).choices[0].text == "a b "


def test_a_conversation_goes_on_through_a_kill_and_a_cancelled_turn(server, client, tmp_path):
    def turn(prompt, flag=""):
        return say(client, "chat", prompt, extra_headers={"Shoal-Conversation": f"alice{flag}"})

    before = kill(server, "chat")  # The model counts all its turns, so it must be new.
    eventually(lambda: [instance for instance in server.instances("chat") if instance["pid"] != before])
    first, _ = turn("turn draw", "; start")
    assert first == "1"
    words = turn(f"turn wait:{tmp_path}/go b")
    assert next(words) == "2"
    kill(server, "chat")
    (tmp_path / "go").touch()
    assert list(words) == ["b"]
    headers = {"Shoal-Conversation": "alice"}
    with client.completions.create(model="chat", prompt="forever", stream=True, extra_headers=headers) as endless:
        next(endless)
    assert list(turn("turn", "; end")) == ["4"]
