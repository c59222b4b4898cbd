"""The encoding of a request's results as one stored answer."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.sequences.messages import Responses, decode_answer, encode_results

PARTIAL = Response({}, {"n": 1}, final=False)
FINAL = Response({}, {"n": 2**64 - 1, "text": "é"})
FAILURE = Failure(Code.INVALID_ARGUMENT, "no")


@pytest.mark.parametrize(
    ("results", "answer"),
    [([FINAL], FINAL), ([PARTIAL, FINAL], Responses([PARTIAL, FINAL])), ([PARTIAL, FAILURE], FAILURE)],
    ids=["one response", "a stream", "a stream that failed"],
)
def test_results_are_stored_as_one_answer(results, answer):
    assert decode_answer(encode_results(results)) == answer


@pytest.mark.parametrize(
    "value", ["\ud800", 2**64, -(2**63) - 1, [1], object()], ids=["surrogate", "large", "small", "list", "object"]
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_parameter_of_the_wrong_type_turns_the_answer_into_a_failure(value, streamed):
    wrong = Response({}, {"p": value}, final=not streamed)
    answer = decode_answer(encode_results([wrong, FINAL] if streamed else [wrong]))
    assert isinstance(answer, Failure)
    assert answer.code is Code.INTERNAL and "wrong type" in answer.message


def test_a_failure_whose_message_cannot_be_encoded_is_still_a_failure():
    answer = decode_answer(encode_results([Failure(Code.INTERNAL, "\ud800")]))
    assert isinstance(answer, Failure) and "wrong type" in answer.message
