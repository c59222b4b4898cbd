"""Today's server goes on from the journals that a release's own server wrote before it was killed."""

import base64
import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import redis

from tests.integration.stored.calls import FLAGS, Call
from tests.support.serving import Served
from tests.support.valkey import Valkey

RELEASE = Path(__file__).with_name("f199bab")


def lines_of(name):
    return list(map(json.loads, (RELEASE / name).read_text().splitlines()))


@contextlib.contextmanager
def sqlite_journal(folder):
    yield shutil.copyfile(RELEASE / "journal.sqlite", folder / "journal")


@contextlib.contextmanager
def redis_journal(folder):
    """Shoal is upgraded beside a Redis that has not restarted, so the journal names the run that it is in."""
    with Valkey(folder, "--appendonly", "yes", "--appendfsync", "always") as valkey:
        with redis.Redis.from_url(valkey.url) as client:
            for key, dump in lines_of("journal.redis.jsonl"):
                client.restore(base64.b64decode(key), 0, base64.b64decode(dump))
            client.hset("shoal:journal", "run", client.info()["run_id"])
        yield valkey.url


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp(engine)
    models = shutil.copytree(RELEASE / "models", folder / "models")
    restored = sqlite_journal if engine == "sqlite" else redis_journal
    with restored(folder) as journal, Served(models, f"--journal={journal}", *FLAGS) as served:
        yield served


@pytest.fixture
def recorded(engine):
    """Gives the recorded calls that meet a condition, each with its first answer."""
    history = [(Call(**line["call"]), line["answer"]) for line in lines_of(f"{engine}.calls.jsonl")]
    return lambda condition: [(call, answer) for call, answer in history if condition(call)]


def check_repeats(server, history):
    answered = [(call, answer) for call, answer in history if call.key and answer is not None]
    assert answered
    assert [(call, call.send(server)) for call, _ in answered] == answered


@pytest.mark.parametrize(
    ("model", "sequence_id", "number"),
    [
        ("implicit", 1, 123),
        ("implicit", "text", 123),
        ("snapshots", 1, 123),
        ("scripted", 1, 123),
        ("replayed", 1, 123),
        ("replayed", "text", 123),
        pytest.param("replayed", 2, 1273, id="replayed-with-an-error"),
        pytest.param("replayed", 3, 123, id="replayed-with-an-exception"),
    ],
)
def test_a_sequence_goes_on_and_its_repeats_apply_nothing(server, recorded, model, sequence_id, number):
    history = recorded(lambda call: (call.model, call.sequence_id) == (model, sequence_id))
    check_repeats(server, history)
    assert Call(model, 4, sequence_id).send(server) == [10 * number + 4]
    check_repeats(server, history)
    assert Call(model, 5, sequence_id, key="new").send(server) == [100 * number + 45]


def test_a_sequence_without_recovery_is_lost_but_its_keys_are_not(server, recorded):
    check_repeats(server, recorded(lambda call: call.model == "forgetful"))
    assert "sequence lost" in Call("forgetful", 4, 1).send(server)


def test_a_sequence_whose_checkpoint_missed_the_models_buffer_is_lost(server):
    assert "sequence lost" in Call("buffered", 4, 1).send(server)


def test_streams_are_replayed_and_repeated_with_the_seeds_that_they_were_given(server, recorded):
    history = recorded(lambda call: call.model == "sampler")
    check_repeats(server, history)
    _, last_draws = history[-1]
    assert Call("sampler", 0, 1).send(server)[0] == last_draws[-1]


@pytest.mark.parametrize("model", ["snapshots", "replayed"])
def test_a_session_keeps_its_callable_its_state_and_its_keys(server, recorded, model):
    history = recorded(lambda call: call.model == model and call.handles)
    check_repeats(server, history)
    assert replace(history[0][0], x=4, key=4).send(server) == [1234]


def test_a_stateless_request_gets_its_first_reply_or_error(server, recorded):
    history = recorded(lambda call: call.model == "jitter")
    assert {type(answer) for _, answer in history} == {list, str}
    check_repeats(server, history)
    assert "used for a different request" in replace(history[0][0], x=2).send(server)


def sequence_reached_by(call):
    return call.sequence_id or call.parameters.get("sequence")


@pytest.mark.parametrize(
    ("sequence_id", "number"),
    [(11, 1119), (12, 1129), (13, 1139), (14, 149)],
    ids=["ensemble", "caller", "stateful-caller", "caller-without-correlation-id"],
)
def test_a_pipeline_finds_the_inner_step_of_a_request_that_was_never_answered(server, recorded, sequence_id, number):
    history = recorded(lambda call: sequence_reached_by(call) == sequence_id)
    check_repeats(server, history)
    (unanswered,) = (call for call, answer in history if answer is None)
    assert [unanswered.send(server) for _ in range(2)] == [[number]] * 2
    assert replace(unanswered, x=5, key="new").send(server) == [10 * number + 5]


@pytest.mark.parametrize(("sequence_id", "number"), [(15, 159), (16, 169)])
def test_a_request_whose_shared_batch_called_a_sequence_is_not_run_again(server, recorded, sequence_id, number):
    """The keys of that batch's calls were not derived from the request's, so nothing could find them."""
    ((unanswered, _),) = recorded(lambda call: call.parameters.get("sequence") == sequence_id)
    assert "may or may not have been applied" in unanswered.send(server)
    assert Call("implicit", 5, sequence_id).send(server) == [10 * number + 5]
