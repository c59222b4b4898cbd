"""Who gets a generator's steps, on a clock that only those steps advance."""

from collections import Counter

import pytest

from shoal_cluster.backends import iterations
from shoal_cluster.backends.execution import Execution
from shoal_cluster.core.request import Request
from shoal_cluster.core.tenants import Tenant
from tests.support.models import XY
from tests.support.specs import spec_of


class Generators:
    def __init__(self, monkeypatch):
        self.now, self.steps = 0.0, []
        monkeypatch.setattr(iterations, "monotonic", lambda: self.now)
        spec = spec_of(XY + "dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
        self.iterations = iterations.Iterations(spec, lambda stream: None, self.step)

    def step(self, streams):
        self.now += 0.01
        self.steps.append(streams[0].request.id)

    def open(self, names, **fields):
        self.iterations.add([Request({}, id=name, **fields) for name in names], Execution())

    def round(self):
        self.steps = []
        self.iterations.run(self.iterations.next_batch())
        return "".join(self.steps)


def test_less_urgent_streams_take_turns_within_the_bound_once_an_urgent_one_is_open(monkeypatch):
    model = Generators(monkeypatch)
    model.open("abcdefghijkl")
    assert model.round() == "abcdefghijkl"
    model.open("U", priority=1)
    rounds = [model.round() for _ in range(12)]
    assert all(each[0] == "U" and len(each) <= 7 for each in rounds)
    counts = Counter("".join(rounds).replace("U", ""))
    assert len(counts) == 12 and max(counts.values()) - min(counts.values()) <= 1


def test_tenants_share_the_steps_by_weight_however_many_streams_each_has(monkeypatch):
    model = Generators(monkeypatch)
    model.open("hh", tenant=Tenant("heavy", 3))
    model.open("l" * 20, tenant=Tenant("light"))
    counts = Counter("".join(model.round() for _ in range(50)))
    assert counts["h"] / counts["l"] == pytest.approx(3, rel=0.02)
