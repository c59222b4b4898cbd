import asyncio

import pytest

from shoal_cluster.backends.hosted import resuming
from shoal_cluster.core.errors import ModelError
from shoal_cluster.core.request import Response
from shoal_cluster.scheduling.delivered import Delivered

ROLE = {"choices": [{"delta": {"role": "assistant", "content": None}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {}}


def says(text):
    return {"choices": [{"delta": {"content": text}, "finish_reason": None}]}


def beyond(sent, *events):
    async def source():
        for event in events:
            yield event

    async def collect():
        return [event async for event in resuming.beyond(sent, source())]

    return asyncio.run(collect())


@pytest.mark.parametrize(
    ("sent", "rest"),
    [("", ["a b", "cé", "d"]), ("a b", ["cé", "d"]), ("a bc", ["é", "d"]), ("a bcéd", []), ("a bcéde", [])],
)
def test_the_text_that_the_reader_has_is_left_out_wherever_the_tokens_end(sent, rest):
    events = beyond(sent, ROLE, says("a b"), says("cé"), says("d"), FINISH, USAGE)
    assert events == [*map(says, rest), FINISH, USAGE]


def test_another_text_is_an_error():
    with pytest.raises(ModelError, match="same text"):
        beyond("ab", ROLE, says("a"), says("c"))


@pytest.mark.parametrize(
    "fields",
    [{"stream": False}, {"n": 2}, {"tools": [{}]}, {"prompt": ["a", "b"]}, {"messages": [{"role": "assistant"}]}],
)
def test_only_a_stream_of_one_free_text_can_go_on(fields):
    assert resuming.can_resume({"stream": True}) and not resuming.can_resume({"stream": True} | fields)


@pytest.mark.parametrize(
    ("texts", "resumed"), [(["", "a", "é"], "aé"), (["a", None, "b"], None), (["a" * 2**19, "b"], None), ([], None)]
)
def test_a_router_keeps_a_streams_text_while_every_response_has_one_and_it_is_short(texts, resumed):
    delivered = Delivered()
    for text in texts:
        delivered.admit(Response({}, final=False, text=text))
    assert delivered.resume() == resumed
    is_new = delivered.admit(Response({}, final=False)) is not None
    assert is_new is (resumed is not None or not texts)
