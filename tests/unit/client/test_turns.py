"""The numbers that Shoal's client gives the steps of a sequence."""

import asyncio
import contextlib

import pytest

from shoal.client.turns import ClientTurns
from shoal_cluster.core.errors import OutcomeUnknown, ShoalError, Unavailable
from shoal_cluster.core.request import Request


def numbers(*steps):
    """Each step is its key, in capitals for a START, and ends with "?" if its outcome is unknown."""

    async def send(turns, step):
        request = Request({}, sequence_id=1, request_id=step[0], start=step[0].isupper())
        with contextlib.suppress(ShoalError):
            async with turns.take(1, request, is_new=False):
                if step.endswith("?"):
                    raise OutcomeUnknown
        return request.number

    turns = ClientTurns()
    return [asyncio.run(send(turns, step)) for step in steps]


def test_a_step_in_doubt_keeps_its_number_for_its_repeat_and_the_next_goes_beyond_it():
    assert numbers("A", "b?", "c?", "b", "c", "d") == [1, 2, 3, 2, 3, 4]


def test_a_steps_timeout_holds_while_it_waits_behind_an_earlier_one():
    async def run():
        turns = ClientTurns()
        first, second = (turns.take(1, Request({}, sequence_id=1, timeout_us=1), is_new=True) for _ in range(2))
        async with first, second:
            pytest.fail("it did not wait")

    with pytest.raises(Unavailable, match="timeout expired"):
        asyncio.run(run())


def test_the_step_after_a_start_in_doubt_does_not_fit_the_earlier_sequence():
    assert numbers("A", "B?", "c?", "B") == [1, 0, 1, 0]
