"""What crosses a link: its format, and values that it cannot carry."""

import msgspec
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.runtime.links.channel import Receiver, encode
from shoal_cluster.scheduling.messages import Done, Message, Part, Run, Timing
from shoal_cluster.sequences import journal, messages

WRONG_REQUESTS = [{"start": 1}, {"id": "\ud800"}, {"sequence_id": 2**70}, {"parameters": {"a": object()}}]
WRONG_RESPONSES = [{"a": [1]}, {"a": "\ud800"}, {"a": 2**70}]


def carried(message):
    return Receiver(msgspec.msgpack.Decoder(Run | Done | Part), print, print).decode(encode(message))


def is_wrong_type(result):
    return isinstance(result, Failure) and result.code == Code.INTERNAL and "wrong type" in result.message


@pytest.mark.parametrize("fields", WRONG_REQUESTS)
def test_a_request_that_no_frame_can_carry_fails_alone(fields):
    run = carried(Run(7, [Request({}, id="a"), Request({}, **fields), Request({}, id="c")], 3, None, 0, 0, False))
    first, wrong, last = run.requests
    assert (run.batch, run.rows, first.id, last.id) == (7, 3, "a", "c") and is_wrong_type(wrong)


@pytest.mark.parametrize("parameters", WRONG_RESPONSES)
def test_a_response_that_no_frame_can_carry_fails_alone(parameters):
    wrong, dropped, right = carried(Done(7, [Response({}, parameters), None, Response({})], Timing())).results
    assert is_wrong_type(wrong) and (dropped, right) == (None, Response({}))
    part = carried(Part(7, Response({}, parameters, final=False), 2, False))
    assert (part.batch, part.index) == (7, 2) and is_wrong_type(part.result)


def test_tags_are_distinct_numbers_which_a_rename_cannot_change():
    kinds = [Request, Response, Failure, journal.Receipt]
    assert {journal.Batch, messages.Calls, Run} < set(Message.__subclasses__())
    tags = [kind.__struct_config__.tag for kind in (*kinds, *Message.__subclasses__())]
    assert {type(tag) for tag in tags} == {int} and len(set(tags)) == len(tags)


def test_frames_of_this_format_version_keep_their_meaning():
    """If this fails, raise FORMAT_VERSION."""
    run = [
        10,
        1,
        [[6, {"x": ["UINT8", [1], b"\1"]}, ["y"], "id", {"p": 1}, 2, 3, "s", True, False, 4]],
        1,
        None,
        2,
        0,
        True,
    ]
    (request,) = msgspec.msgpack.decode(msgspec.msgpack.encode(run), type=Run).requests
    assert (bytes(request.inputs["x"].data), request.outputs, request.id) == (b"\1", ("y",), "id")
    assert (request.priority, request.timeout_us, request.sequence_id, request.start, request.request_id) == (
        2,
        3,
        "s",
        True,
        4,
    )
    done = [18, 1, [[0, {}, None, 3], [1, 14, "full"]], [1, 2, 3, 4, 5], True]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(done), type=Done) == Done(
        1, [Response({}, version=3), Failure(Code.UNAVAILABLE, "full")], Timing(1, 2, 3, 4, 5), raised=True
    )
