"""A real model from the hub, fetched by the example and served by the installed command."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import tritonclient.grpc

from examples.embed import load_tokenizer, token_ids
from tests.support.clients import infer, inputs_for
from tests.support.examples import example
from tests.support.waiting import eventually

SENTENCES = [
    f"{who} {what}."
    for who in ("A cat", "The engineer", "My neighbour's daughter", "Nobody")
    for what in ("slept", "crossed the river at dawn", "read every page twice", "asked where the station was")
]


def feeds(ids):
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def test_32_clients_get_what_onnxruntime_computes_from_real_batches(server, minilm_repository):
    tokenizer = load_tokenizer()
    tokenized = [token_ids(tokenizer, sentence)[np.newaxis] for sentence in SENTENCES]
    session = onnxruntime.InferenceSession(minilm_repository / "minilm/1/model.onnx")
    expected = [session.run(None, feeds(ids))[0] for ids in tokenized]

    def worst_error(number):
        with server.grpc_client() if number % 2 else server.http_client() as client:
            order = np.roll(range(len(tokenized)), number)
            results = {i: infer(client, "minilm", feeds(tokenized[i])).as_numpy("last_hidden_state") for i in order}
        return max(np.abs(results[i] - expected[i]).max() for i in order)

    with ThreadPoolExecutor(32) as pool:
        assert max(pool.map(worst_error, range(32))) < 1e-4
    statistics = server.statistics("minilm")
    assert statistics["inference_count"] == 32 * len(SENTENCES)
    assert statistics["execution_count"] < statistics["inference_count"] / 2


def test_an_urgent_request_overtakes_a_long_queue(server):
    bulk, finished = inputs_for(tritonclient.grpc, feeds(np.full((32, 64), 2000))), []
    with server.grpc_client() as client:
        calls = [client.async_infer("minilm", bulk, lambda result, error: finished.append(error)) for _ in range(60)]
        eventually(lambda: server.queued("minilm") > 30)
        infer(client, "minilm", feeds(np.full((1, 8), 2000)), priority=1)
        assert server.queued("minilm") > 20
        assert not any(finished)
        for call in calls:
            call.cancel()


def test_the_example_client_finds_the_similar_sentence(server):
    sentences = "A cat sits on the mat.", "A kitten is on the rug.", "Shares fell sharply."
    same, similar, unrelated = (
        float(line.split()[0]) for line in example("embed.py", *sentences, "--url", server.grpc).splitlines()
    )
    assert same == 1 and similar > 0.5 > 0.2 > unrelated
