import queue

import grpc
import numpy as np
import pytest
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

import shoal
from tests.integration.protocols.tf_serving.calls import arrays, floats, predict_request

WHOLE = floats([[1, 2, 3, 4], [5, 6, 7, 8]])


@pytest.fixture
def stream(channel):
    path = "/tensorflow.serving.PredictionService/PredictStreamed"
    return channel.stream_stream(path, PredictRequest.SerializeToString, PredictResponse.FromString)


def message(state, axis=0, single=True, model="zoo", signature="", version=None, **inputs):
    options = {"request_state": state, "split_dimensions": {"x": axis}, "return_single_response": single}
    return predict_request(model, signature, version, options=options, **{k: floats(v) for k, v in inputs.items()})


def test_turns_rebuild_a_tensor_along_either_axis(stream):
    turns = [
        [message("SPLIT", x=[1, 2, 3, 4]), message("END_SPLIT", x=[5, 6, 7, 8])],
        [message("SPLIT", x=WHOLE[:1]), message("SPLIT", x=WHOLE[1:]), message("END_SPLIT")],
        [message("SPLIT", 1, x=[[1, 2], [5, 6]]), message("END_SPLIT", 1, x=[[3, 4], [7, 8]])],
        [message("END_SPLIT", x=WHOLE)],
    ]
    responses = list(stream(m for turn in turns for m in turn))
    assert [arrays(response)["same"].tolist() for response in responses] == [WHOLE.tolist()] * 4


def test_an_input_that_is_not_split_takes_its_first_value(stream):
    turn = [message("SPLIT", signature="scale", x=WHOLE[:1], by=2), message("END_SPLIT", x=WHOLE[1:], by=100)]
    (response,) = stream(iter(turn))
    assert arrays(response)["y"].tolist() == (WHOLE * 2).tolist()


def test_a_last_piece_that_looks_like_a_row_is_joined_as_the_others_were(stream):
    (response,) = stream(iter([message("SPLIT", model="old", x=[2, 4]), message("END_SPLIT", model="old", x=[6])]))
    assert arrays(response)["y"].tolist() == [3, 4, 5]


def test_each_turn_is_answered_before_the_next_is_sent(stream):
    outbox = queue.SimpleQueue()
    responses = stream(iter(outbox.get, None))
    for n in range(3):
        outbox.put(message("NONE", axis=9, model="scale", x=[[n]]))
        assert arrays(next(responses))["y"] == 2 * n
    outbox.put(None)
    assert list(responses) == []


SPLIT = message("SPLIT", x=WHOLE)


@pytest.mark.parametrize(
    ("messages", "code", "words"),
    [
        ([], "FAILED_PRECONDITION", "without a request"),
        ([SPLIT], "INVALID_ARGUMENT", "closed after a SPLIT"),
        ([SPLIT, message("NONE", x=WHOLE)], "INVALID_ARGUMENT", "NONE cannot"),
        ([message("NONE", x=WHOLE), message("END_SPLIT", x=WHOLE)], "INVALID_ARGUMENT", "NONE cannot"),
        ([SPLIT, message("CANCEL", single=False)], "CANCELLED", "cancelled"),
        ([message(9)], "INVALID_ARGUMENT", "unknown"),
        ([SPLIT, message("END_SPLIT", single=False)], "INVALID_ARGUMENT", "return_single_response"),
        ([SPLIT, message("END_SPLIT", axis=1)], "INVALID_ARGUMENT", "split_dimensions changed"),
        ([SPLIT, message("END_SPLIT", model="old")], "INVALID_ARGUMENT", "model or its version"),
        ([SPLIT, message("END_SPLIT", version=8)], "INVALID_ARGUMENT", "model or its version"),
        ([SPLIT, message("END_SPLIT", x=[[1, 2]])], "INVALID_ARGUMENT", "differ only along axis 0"),
        ([message("END_SPLIT", axis=2, x=WHOLE)], "INVALID_ARGUMENT", "no axis 2"),
        ([message("END_SPLIT", axis=-1, x=WHOLE)], "INVALID_ARGUMENT", "no axis -1"),
        ([message("SPLIT", x=np.ones((250_000, 4)))] * 131, "RESOURCE_EXHAUSTED", "--max-stream-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_streams_are_refused(stream, messages, code, words):
    with pytest.raises(grpc.RpcError, match=words) as caught:
        list(stream(iter(messages)))
    assert caught.value.code().name == code


def test_a_silent_stream_is_ended(stream):
    outbox = queue.SimpleQueue()
    outbox.put(SPLIT)
    with pytest.raises(grpc.RpcError, match="--stream-idle-secs"):
        list(stream(iter(outbox.get, None)))
    outbox.put(None)


def test_a_large_output_comes_in_marked_pieces_and_the_last_response_has_the_model_spec(stream):
    x = np.arange(1_200_000, dtype=np.float32).reshape(1, -1)
    *pieces, last = stream(iter([message("NONE", single=False, model="table", x=x)]))
    assert len(pieces) == 3 and not any(piece.HasField("model_spec") for piece in pieces)
    assert [dim.name for dim in pieces[0].outputs["y"].tensor_shape.dim] == ["", "split"]
    np.testing.assert_array_equal(np.concatenate([arrays(piece)["y"] for piece in pieces], 1), 2 * x)
    assert last.model_spec.name == "table" and not last.outputs


def test_a_decoupled_models_responses_come_one_by_one_or_joined(stream):
    *each, last = stream(iter([message("NONE", single=False, model="repeat", x=[[3]])]))
    (joined,) = stream(iter([message("NONE", model="repeat", x=[[3]])]))
    assert len(each) == 3 and last.HasField("model_spec")
    assert arrays(joined)["y"].tolist() == np.concatenate([arrays(r)["y"] for r in each]).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("shape", [(8000, 8000), (2, 3_000_000)])
def test_the_client_passes_256_mb_through_a_server_that_takes_5_mb_messages(server, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    with shoal.connect(server.grpc) as connection:
        assert np.array_equal(connection.predict("table", {"x": x})["y"], 2 * x)
