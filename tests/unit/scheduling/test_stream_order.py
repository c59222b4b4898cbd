"""Random refusals and repeats on one stream, after which no step may run without those before it."""

import contextlib
import random
from functools import partial

import pytest

from shoal_cluster.core.errors import Code, InvalidRequest
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.scheduling.queue import TIMED_OUT, Entry
from shoal_cluster.scheduling.turns import Turns
from shoal_cluster.scheduling.vigil import Vigil
from tests.support.specs import account_of

STEPS = "AbcdEfg"
"""Each is a step's key, and a capital is a START."""


class History:
    def __init__(self, seed, keeps_order):
        self.random, self.keeps_order = random.Random(seed), keeps_order
        self.turns = Turns("m", account_of(), lambda: None, Vigil(30, 0))
        self.sent, self.queue, self.applied, self.events = "", [], "", []

    def send(self, key, stream, fault=""):
        self.events.append((key, stream, fault))
        request = Request({}, sequence_id=1, request_id=key, start=key.isupper())
        if fault == "undecodable":
            self.turns.missed(request, "", stream, Failure(Code.INVALID_ARGUMENT, fault))
            return
        waiting = Entry(1, None, 1, 0, 0)
        reply = CallbackReply(lambda result: None, sender="connection")
        with contextlib.suppress(InvalidRequest):
            self.turns.submit(
                request, reply, "", stream, partial(self.start, key, fault), waiting, 0, keeps_order=self.keeps_order
            )

    def start(self, key, fault, reply):
        if fault:
            raise InvalidRequest(fault)
        self.queue.append((key, reply))

    def finish(self, index, result):
        key, reply = self.queue.pop(index)
        self.events.append((key, type(result).__name__))
        if isinstance(result, Response) and key not in self.applied:
            assert key.isupper() or self.applied[-1:] == STEPS[STEPS.index(key) - 1], self.events
            self.applied += key
        reply.send(result)

    def act(self):
        choose, self.queue = self.random.choice, [entry for entry in self.queue if not entry[1].done]
        action, fault = (
            choose(["next", "repeat", "repeat", "run", "run", "time out"]),
            choose(["", "", "", "undecodable", "invalid"]),
        )
        if action == "next" and self.sent != STEPS:
            self.sent += STEPS[len(self.sent)]
            self.send(self.sent[-1], "stream", fault)
        elif action == "repeat" and self.sent:
            key = choose(self.sent[max(self.sent.find("E"), 0) :])
            # Other calls have no order, so they may carry only a step whose turn has come.
            is_due = key == "A" or STEPS[STEPS.index(key) - 1] in self.applied
            elsewhere = [None, "another"] if is_due else []
            self.send(key, choose(["stream", "stream", *elsewhere]), fault)
        elif action == "run" and self.queue:
            self.finish(0, Response({}))
        elif action == "time out" and self.queue:
            self.finish(self.random.randrange(len(self.queue)), TIMED_OUT)
        self.turns.advance(0)


@pytest.mark.parametrize("keeps_order", [True, False], ids=["stateful", "pipeline"])
def test_no_step_runs_without_the_one_before_it(keeps_order):
    longest = 0
    for seed in range(3000):
        history = History(seed, keeps_order)
        for _ in range(40):
            history.act()
        longest = max(longest, len(history.applied))
    assert longest == len(STEPS)
