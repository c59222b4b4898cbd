import numpy as np
import pytest

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import to_tensor


@pytest.mark.parametrize(
    ("value", "wanted", "datatype"),
    [
        ([0.1], "FP32", "FP32"),
        ([1], "BF16", "BF16"),
        ([200], "UINT8", "UINT8"),
        ([300], "UINT8", "INT64"),
        ([-1], "UINT64", "INT64"),
        ([1.5], "INT32", "FP64"),
        ([2], "BOOL", "INT64"),
        (np.float64([0.1]), "FP32", "FP64"),
    ],
)
def test_a_list_is_converted_only_if_it_keeps_its_values(value, wanted, datatype):
    assert to_tensor("x", value, wanted).datatype == datatype


@pytest.mark.parametrize(
    ("value", "wanted"),
    [(["a", None], "BYTES"), (["a", np.nan], "BYTES"), (np.array(["a", np.nan], object), ""), ([1e9], "FP16")],
)
def test_a_value_that_would_become_another_is_refused(value, wanted):
    with pytest.raises(InvalidRequest, match="input 'x'"):
        to_tensor("x", value, wanted)


def test_strings_keep_their_last_bytes():
    assert to_tensor("x", [b"a\0", b"b"]).to_array().tolist() == [b"a\0", b"b"]
