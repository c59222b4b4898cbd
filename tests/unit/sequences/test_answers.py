"""The encoding of a request's results as one stored answer, and what makes two requests the same."""

import pytest

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Response
from shoal_cluster.sequences.answers import fingerprint_of, key_of, scope_of
from shoal_cluster.sequences.stored import decode_results, encode_results
from tests.support.specs import request_of

PARTIAL = Response({}, {"n": 1}, final=False)
FINAL = Response({}, {"n": 2**64 - 1, "text": "é"})
FAILURE = Failure(Code.INVALID_ARGUMENT, "no", Applied.YES)


@pytest.mark.parametrize(
    ("results", "answer"),
    [([FINAL], [FINAL]), ([PARTIAL, FINAL], [PARTIAL, FINAL]), ([PARTIAL, FAILURE], [FAILURE])],
    ids=["one response", "a stream", "a stream that failed"],
)
def test_results_are_stored_as_one_answer(results, answer):
    assert list(decode_results(encode_results(results))) == answer


@pytest.mark.parametrize(
    "value", ["\ud800", 2**64, -(2**63) - 1, [1], object()], ids=["surrogate", "large", "small", "list", "object"]
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_parameter_of_the_wrong_type_turns_the_answer_into_a_failure(value, streamed):
    wrong = Response({}, {"p": value}, final=not streamed)
    (answer,) = decode_results(encode_results([wrong, FINAL] if streamed else [wrong]))
    assert isinstance(answer, Failure)
    assert answer.code is Code.INTERNAL and "wrong type" in answer.message


def test_a_failure_whose_message_cannot_be_encoded_is_still_a_failure():
    (answer,) = decode_results(encode_results([Failure(Code.INTERNAL, "\ud800")]))
    assert isinstance(answer, Failure) and "wrong type" in answer.message


def test_a_retry_may_change_its_id_priority_timeout_and_the_order_of_names():
    first = request_of({"a": [1], "b": [2]}, outputs=("y", "z"), parameters={"p": 1, "q": 2})
    changes = {"id": "2", "priority": 1, "timeout_us": 5, "deadline": 1.0, "traceparent": "00"}
    retry = request_of({"b": [2], "a": [1]}, outputs=("z", "y"), parameters={"q": 2, "p": 1}, **changes)
    assert fingerprint_of(first) == fingerprint_of(retry)


def test_a_retry_may_change_what_the_server_added_to_it():
    first = request_of({"a": [1]})
    added = {"parameters": {"x-trace": "2"}, "incidental": ("x-trace", "seed")}
    assert fingerprint_of(request_of({"a": [1], "seed": [9]}, **added)) == fingerprint_of(first)


def test_inputs_outputs_flags_parameters_and_context_each_make_another_request():
    changes = [{}, {"outputs": ("y",)}, {"start": True}, {"end": True}, {"parameters": {"p": 1}}]
    requests = [request_of({"a": [1]}, **change) for change in changes]
    requests += [request_of(arrays) for arrays in ({"a": [2]}, {"a": [[1]]}, {"b": [1]})]
    assert len({*map(fingerprint_of, requests), fingerprint_of(requests[0], 7)}) == len(requests) + 1


def test_numbers_strings_sessions_and_derived_keys_never_share_a_name():
    assert len({key_of(7), key_of("7"), key_of(7, KeyOrigin.DERIVED)}) == 3
    assert len({scope_of(7), scope_of("7"), scope_of(7, "7"), scope_of(7, "8")}) == 4
    assert b"secret" not in scope_of(7, "secret")
