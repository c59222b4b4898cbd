import numpy as np
import pytest

from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import GRAPH_DTYPES, Tensor
from shoal_protos.tensorflow_pb2 import TensorProto


def decode(dtype, shape, **fields):
    proto = TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)
    return tensor_proto.decode("x", proto, 1000).to_array().tolist()


@pytest.mark.parametrize("datatype", GRAPH_DTYPES)
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_type_makes_the_round_trip(datatype, shape, typed):
    tensor = Tensor.from_array(np.ones(shape, GRAPH_DTYPES[datatype]), datatype)
    assert tensor_proto.decode("x", tensor_proto.encode(tensor, typed=typed), 1000) == tensor


def test_the_short_forms_that_tensorflow_reads():
    assert decode(3, [4], int_val=[1, 2]) == [1, 2, 2, 2]
    assert decode(3, [1], int_val=[1, 2]) == [1]
    assert decode(1, [2]) == [0, 0]
    assert decode(6, [1], int_val=[300]) + decode(4, [1], int_val=[-1]) == [44, 255]
    assert decode(8, [2], scomplex_val=[1, 2]) == [1 + 2j, 1 + 2j]
    assert decode(19, [], half_val=[0x3C00]) == decode(14, [], half_val=[0x3F80]) == 1
    assert decode(7, [3], string_val=[b"a", b"bc"]) == [b"a", b"bc", b"bc"]
    assert decode(7, [2], tensor_content=bytes.fromhex("0102616263")) == [b"a", b"bc"]
    assert decode(7, [1], tensor_content=b"\x80\x01" + b"z" * 128) == [b"z" * 128]


@pytest.mark.parametrize(
    ("dtype", "shape", "fields"),
    [
        (1, [2**30], {"float_val": [1]}),
        (7, [2**30], {"tensor_content": b"\1a"}),
        (1, [-1], {}),
        (1, [2], {"tensor_content": b"four"}),
        (10, [1], {"tensor_content": b"\2"}),
        (8, [1], {"scomplex_val": [1]}),
        (21, [1], {}),
    ],
)
def test_what_is_huge_or_wrong_is_refused_before_it_is_built(dtype, shape, fields):
    with pytest.raises(InvalidRequest, match="input 'x'"):
        decode(dtype, shape, **fields)
