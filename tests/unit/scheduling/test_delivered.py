import numpy as np
import pytest

from shoal_cluster.core.request import Response
from shoal_cluster.scheduling.delivered import CUT_SHORT, Delivered
from tests.support.specs import request_of

BIG = np.ones(2**17, np.float32)


def part(value):
    return Response(request_of({"y": value}).inputs, final=False)


def rerun(first, second):
    delivered = Delivered()
    for value in first:
        delivered.admit(part(value))
    delivered.rewind()
    return [delivered.admit(Response({}) if value is None else part(value)) for value in second]


@pytest.mark.parametrize(
    ("first", "second"), [([1, 2], [1, 2]), ([1.0], [1.00001]), ([BIG], [BIG * 1.00001]), (["a"], ["a"])]
)
def test_what_the_reader_has_is_skipped(first, second):
    assert rerun(first, [*second, 7]) == [None] * len(first) + [part(7)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1, 2], [2, 1]),
        ([1.0, 2.0], [1.1, 2.0]),
        ([1], [[1]]),
        ([1, 2], [1, None]),
        ([BIG], [BIG * 1.01]),
        ([0.0], [np.nan]),
    ],
)
def test_a_run_that_differs_or_ends_early_fails_before_anything_new_is_sent(first, second):
    assert rerun(first, second) == [None] * (len(first) - 1) + [CUT_SHORT]
