import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tensors import LARGE_BYTES, Tensor
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.frames import MAX_FRAME_BYTES, FrameReader, FrameTooLarge, attach, encode_frame
from shoal_cluster.scheduling.messages import Done, Part, Ping, Run, Timing

RECEIVER = Receiver(msgspec.msgpack.Decoder(Run | Done | Part | Ping), print, print)
SIZES = st.sampled_from([0, 1, LARGE_BYTES - 1, LARGE_BYTES, LARGE_BYTES + 1])
TENSORS = st.dictionaries(st.sampled_from("abc"), SIZES.map(lambda n: Tensor("UINT8", (n,), np.random.bytes(n))))
MESSAGES = st.one_of(
    st.just(Ping()),
    st.lists(TENSORS.map(Request), max_size=3).map(lambda requests: Run(1, requests, 1, None, 0, 0.0, False)),
    st.lists(st.none() | TENSORS.map(Response), max_size=3).map(lambda results: Done(1, results, Timing())),
    TENSORS.map(lambda outputs: Part(1, Response(outputs), 0, False)),
)


def decoded(frame):
    attach(message := RECEIVER.decode(frame[0]), frame)
    return message


def carried(message):
    (frame,) = FrameReader().feed(b"".join(encode_frame(message)))
    return decoded(frame)


@given(st.lists(MESSAGES, max_size=3), st.lists(st.tuples(st.integers(1, 40_000), st.booleans()), max_size=30))
def test_messages_arrive_whole_however_the_stream_is_cut(messages, reads):
    before = msgspec.msgpack.encode(messages)
    stream, reader, frames = b"".join(part for m in messages for part in encode_frame(m)), FrameReader(), []
    for size, in_place in (*reads, (len(stream), False)):
        if in_place and reader.room:
            size = min(size, len(reader.room[0]))
            reader.room[0][:size] = stream[:size]
            frames += reader.filled(size)
        else:
            frames += reader.feed(stream[:size])
        stream = stream[size:]
    assert not reader.in_frame
    assert msgspec.msgpack.encode(list(map(decoded, frames))) == before == msgspec.msgpack.encode(messages)


def test_a_large_tensor_is_written_from_its_own_memory_and_becomes_the_models_array_without_a_copy():
    array = np.arange(LARGE_BYTES, dtype=np.float32)
    run = Run(1, [Request({"x": Tensor.view_of(array)})], 1, None, 0, 0, False)
    head, attachment = encode_frame(run)
    assert len(head) < 100 and np.shares_memory(np.asarray(attachment), array)
    tensor = carried(run).requests[0].inputs["x"]
    taken = tensor.take_array()
    assert np.shares_memory(taken, np.asarray(tensor.data)) and taken.flags.writeable and taken.flags.aligned
    np.testing.assert_array_equal(taken, array)


@pytest.mark.parametrize("data", [bytes(LARGE_BYTES), np.zeros(LARGE_BYTES + 1, np.uint8).data[1:]])
def test_data_that_is_read_only_or_part_of_something_else_is_copied_for_the_model(data):
    Tensor("UINT8", (LARGE_BYTES,), data).take_array()[:] = 1
    assert not any(data)


def test_a_request_that_cannot_be_carried_does_not_shift_the_attachments_of_others():
    first, second = (Tensor("UINT8", (LARGE_BYTES,), bytes([n]) * LARGE_BYTES) for n in (1, 2))
    wrong, right = carried(Run(1, [Request({"x": first}, id=1), Request({"x": second})], 2, None, 0, 0, False)).requests
    assert isinstance(wrong, Failure) and right.inputs["x"].data == second.data


@pytest.mark.parametrize("header", [struct.pack("<QH", MAX_FRAME_BYTES + 1, 0), struct.pack("<QHQ", 2, 1, 2**64 - 1)])
def test_a_huge_frame_is_refused_from_its_header(header):
    with pytest.raises(FrameTooLarge):
        FrameReader().feed(header)
