"""The rules of the shared queue hold under the dynamic batcher and the ensemble scheduler alike."""

import math

import numpy as np
import pytest

from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Response
from shoal_cluster.scheduling.dynamic_batcher import DynamicBatcher
from shoal_cluster.scheduling.ensemble_scheduler import EnsembleScheduler
from shoal_cluster.scheduling.messages import Done, Run, Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import DEADLINE_PASSED, MEMORY_FULL, TIMED_OUT
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import BatchingInfo
from tests.support.models import XY, option
from tests.support.pipelines import ensemble
from tests.support.specs import account_of, request_of, spec_of


class OneAtATime:
    """A scheduler whose queue holds 3 bytes, and whose model is busy with request `_`."""

    def __init__(self, kind, options=""):
        self.now, self.started, self.results, self.pending = 0, "", {}, {}
        if kind == "ensemble":
            spec = spec_of(ensemble("a x>y", extra="max_inflight_requests: 1") + options)
            self.scheduler = EnsembleScheduler(spec, self, Counts(), account_of(3), lambda: self.now)
        else:
            spec = spec_of(XY + "dynamic_batching { priority_levels: 3 default_priority_level: 3 }" + options)
            self.scheduler = DynamicBatcher("m", BatchPolicy.of(spec), Counts(), account_of(3), instance_wait_s=30)
            self.scheduler.connected("a", self.receive, True, 0)
        self.submit("_")

    def spec_of(self, step):
        return spec_of(XY)

    def submit_step(self, step, request, reply, deadline):
        self.started += request.id
        self.answer = lambda: reply.send(Response({}))

    def receive(self, message):
        if isinstance(message, Run):
            self.started += message.requests[0].id
            self.answer = lambda: self.scheduler.receive("a", Done(message.batch, [Response({})], Timing()), self.now)

    def submit(self, name, deadline=math.inf, **fields):
        request = request_of({"x": np.ones((1, 1), np.float32)}, id=name, **fields)
        reply = CallbackReply(lambda result: self.results.update({name: result}))
        self.pending[name] = self.scheduler.submit(request, BatchingInfo(1, None, 1), reply, self.now, deadline)
        self.at(self.now)

    def at(self, now):
        self.now = now
        self.scheduler.advance(now)

    def drain(self):
        while self.scheduler.unfinished:
            self.answer()
            self.at(self.now)
        return self.started


@pytest.fixture(params=["dynamic", "ensemble"])
def kind(request):
    return request.param


@pytest.mark.parametrize(("aging", "order"), [("", "_bca"), (option("shoal.priority_aging_ms", 100), "_bac")])
def test_a_request_gains_a_level_for_each_ageing_period(kind, aging, order):
    model = OneAtATime(kind, aging)
    model.submit("a", priority=3)
    model.at(0.19)
    model.submit("b", priority=1)
    model.at(0.21)
    model.submit("c", priority=1)
    assert model.drain() == order


def test_timeouts_and_deadlines_act_at_their_time(kind):
    model = OneAtATime(kind)
    model.submit("a", timeout_us=1_000_000)
    model.submit("b", deadline=2)
    model.at(0.999)
    assert model.results == {}
    model.at(1)
    assert model.results == {"a": TIMED_OUT}
    model.at(2)
    assert (model.results["b"], model.drain()) == (DEADLINE_PASSED, "_")


def test_a_full_queue_evicts_the_least_urgent_and_a_cancellation_frees_its_place(kind):
    model = OneAtATime(kind)
    for name, priority in zip("abcde", (2, 3, 3, 3, 1), strict=True):
        model.submit(name, priority=priority)
    assert model.results == {"d": MEMORY_FULL, "c": MEMORY_FULL}
    model.scheduler.cancel(model.pending["a"], 0)
    model.submit("f", priority=3)
    assert model.drain() == "_ebf" and "a" not in model.results
