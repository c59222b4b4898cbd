"""Streams of a stateless iterative model, through two routers and two instances with two rows each."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.backends.iterations import Iterations
from shoal_cluster.core.request import Failure
from tests.simulation import models, processes
from tests.simulation.scripted import scripted

ROWS, STEP_S = 2, 0.05
_DECOUPLED = " model_transaction_policy {{ decoupled: true }}"
_QUEUE = (
    "dynamic_batching {{ priority_levels: 2 default_priority_level: 2 default_queue_policy {{ max_queue_size: 40 }} }}"
)


class Counter(models.Model):
    """It counts up to its input, one number for each step."""

    opens_streams_at_once = True

    def __init__(self, instance, spec):
        super().__init__(instance, spec)
        self.iterations = Iterations(spec, self.enter, self.step, max_rows=ROWS)

    def run(self, requests, execution):
        return self.iterations.add(requests, execution)

    def enter(self, stream):
        stream.state = 0
        self.world.entered.append(stream.request.id)

    def step(self, streams):
        self.instance.thread.sleep(STEP_S)
        if any(stream.request.id == "poison" and stream.state == 3 for stream in streams):
            self.world._kill(self.instance)
            self.instance.thread.block()
        for stream in streams:
            stream.state += 1
            (last,) = models.values_in(stream.request.inputs["x"])
            stream.emit(self.response([stream.state], final=stream.state == last))


@contextlib.contextmanager
def counting(config=_QUEUE, seed=1):
    others = processes.model_for
    with (
        mock.patch.dict(models._CONFIGS, counter=config + _DECOUPLED),
        mock.patch.object(processes, "model_for", lambda i, spec: (Counter if spec.decoupled else others)(i, spec)),
        scripted("counter", seed=seed, entered=[]) as s,
    ):
        yield s


def count(s, last, name="", **fields):
    return s.send("counter", last, sequence_id=0, id=name, **fields)


def numbers(sent):
    return [r.message if isinstance(r, Failure) else models.values_in(r.outputs["y"])[0] for r in sent.results]


def instances(s):
    return [member for member in s.world.deployments[0].members if member.kind == "counter" and member.alive]


def queued(s):
    return sum(sum(router.report().queues.get("counter.1", {}).values()) for router in s.routers)


def test_what_does_not_fit_waits_in_the_routers_queue_under_its_bound_and_its_timeout():
    with counting() as s:
        running = [count(s, 100) for _ in range(4)]
        s.wait(0.5)
        waiting = [count(s, 100, timeout_us=1_000_000) for _ in range(41)]
        s.wait(0.5)
        assert all(sent.results for sent in running) and queued(s) == 40
        assert "maximum queue size" in numbers(waiting[-1])[0]
        s.wait(1)
        assert [numbers(sent) for sent in waiting[:-1]] == [["Request timeout expired"]] * 40
        assert len(s.world.entered) == 4


def test_the_routers_queues_act_as_one():
    with counting() as s:
        for length in (20, 30, 40, 50):
            count(s, length, priority=1)
        s.wait(0.5)
        for name, router, priority in [("a", 0, 2), ("b", 1, 2), ("c", 0, 2), ("U", 1, 1), ("d", 1, 2)]:
            count(s, 100, name, router=router, priority=priority)
            s.wait(0.02)
        s.wait(8)
        assert s.world.entered[4:] == list("Uabcd")


def test_an_urgent_stream_takes_the_row_of_a_less_urgent_one():
    with counting() as s:
        usual = [count(s, 40) for _ in range(6)]
        s.wait(0.5)
        urgent = count(s, 3, priority=1, router=1)
        s.wait(0.4)
        assert numbers(urgent) == [1, 2, 3] and queued(s) == 2
        s.wait(5)
        assert [numbers(sent) for sent in usual] == [list(range(1, 41))] * 6


@pytest.mark.parametrize(("aging_ms", "has_ended"), [(60_000, False), (1000, True)])
def test_an_open_stream_ages_past_more_urgent_ones(aging_ms, has_ended):
    aging = f' parameters {{{{ key: "shoal.priority_aging_ms" value {{{{ string_value: "{aging_ms}" }}}} }}}} '
    with counting(_QUEUE + aging) as s:
        usual = count(s, 60)
        s.wait(1.5)
        for _ in range(8):
            count(s, 1000, priority=1)
        s.wait(10)
        assert usual.results[-1].final is has_ended


def test_a_new_instance_takes_from_those_that_wait():
    with counting() as s:
        streams = [count(s, 200) for _ in range(6)]
        s.wait(1)
        assert sum(bool(sent.results) for sent in streams) == 4
        s.world.deployments[0].replace(instances(s)[0])
        s.wait(0.5)
        assert all(sent.results for sent in streams)


@pytest.mark.parametrize("key", [0, "k"])
def test_the_streams_that_wait_for_a_replaced_revision_go_to_its_successor(key):
    with counting() as s:
        running = [count(s, 400) for _ in range(4)]
        s.wait(0.5)
        free, cancelled = (s.send("counter", 5, key and key + name, sequence_id=0, id=name) for name in "fc")
        pinned = count(s, 5, version="1")
        s.wait(0.5)
        s.world.deployments[0].load("counter", 2)
        s.wait(0.05)
        cancelled.cancel()
        s.wait(2)
        assert numbers(free) == [1, 2, 3, 4, 5] and free.results[0].version == 2 and not pinned.results
        s.wait(25)
        assert [sent.results[-1].version for sent in (*running, pinned)] == [1] * 5 and len(cancelled.results) < 5


def test_a_stream_that_is_handed_over_keeps_its_timeout_and_its_cancellation():
    with counting() as s:
        running = [count(s, 100) for _ in range(4)]
        s.wait(0.5)
        for _ in range(4):
            count(s, 400)
        late, cancelled = count(s, 5, timeout_us=3_000_000), s.send("counter", 5, "k", sequence_id=0, id="cancelled")
        s.wait(2)
        s.world.deployments[0].load("counter", 2)
        s.wait(0.5)
        cancelled.cancel()
        s.wait(0.7)
        assert numbers(late) == ["Request timeout expired"]
        s.wait(25)
        assert running[0].results[-1].final and "cancelled" not in s.world.entered


def test_a_busy_instance_tells_the_autoscaler():
    with counting() as s:
        for _ in range(4):
            count(s, 200)
        s.wait(5)
        busy_s = s.routers[0].gateway.statistics["counter"][1].stream_busy_ns / 1e9
        assert busy_s == pytest.approx(2 * 5, rel=0.1)


def test_a_lone_stream_outlives_any_number_of_deaths_that_it_has_made_progress_between():
    with counting() as s:
        sent = count(s, 1000)
        for _ in range(8):
            had = len(sent.results)
            while len(sent.results) < had + 2:
                s.wait(0.5)
            (busy,) = (instance for instance in instances(s) if instance.model.iterations)
            s.kill(busy)
            s.wait(0.1)
        s.wait(80)
        assert numbers(sent) == list(range(1, 1001))


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_that_kills_its_instance_fails_alone_beside_another_routers(seed):
    with counting(seed=seed) as s:
        innocent = [count(s, 40, router=1) for _ in range(3)]
        s.wait(0.3)
        poison = count(s, 10, "poison")
        s.wait(60)
        assert "crashed an instance" in numbers(poison)[-1]
        assert [numbers(sent) for sent in innocent] == [list(range(1, 41))] * 3


def test_two_kills_within_one_replay_are_not_held_against_a_stream():
    with counting() as s:
        sent = count(s, 200)
        s.wait(5)
        for _ in range(2):
            while not (busy := [instance for instance in instances(s) if instance.model.iterations]):
                s.wait(0.1)
            s.wait(0.5)
            s.kill(*busy)
        s.wait(30)
        assert numbers(sent) == list(range(1, 201))


@pytest.mark.parametrize("others", [0, 3])
def test_a_keyed_stream_without_a_reader_gives_way_after_the_window_only_if_room_is_short(others):
    with counting() as s:
        abandoned = s.send("counter", 1500, "key", sequence_id=0, id="abandoned")
        for _ in range(others):
            count(s, 5000)
        s.wait(1)
        abandoned.cancel()
        s.wait(90)
        repeat = s.send("counter", 1500, "key", sequence_id=0, id="abandoned")
        s.wait(80)
        assert numbers(repeat) == list(range(1, 1501)) and s.world.entered.count("abandoned") == 1 + bool(others)


def fault(s, random):
    deployment = s.world.deployments[0]
    kind = random.choice(["kill", "sever", "pause", "drain", "upgrade", "rollout", "sleep"])
    victim = random.choice(instances(s) or [None])
    if kind in ("upgrade", "rollout"):
        s.world._release("counter", s.world.clock.now + 2, kind == "rollout")
    elif kind == "sleep":
        deployment.put_to_sleep(deployment.current("counter")[0])
    elif victim and kind == "kill":
        s.kill(victim)
    elif victim and kind == "drain":
        deployment.drain(victim)
    elif victim and kind == "pause":
        victim.paused_until = s.world.clock.now + 3 * random.random()
    elif victim:
        for end in list(victim.ends):
            end.sever()
    return kind == "kill"


@pytest.mark.parametrize("seed", range(60))
def test_every_stream_is_whole_and_nothing_stays_open_whatever_happens(seed):
    with counting(_QUEUE if seed % 2 else "", seed) as s:
        random, streams, kills = s.world.clock.random, {}, 0
        s.world.clock.latency = lambda: random.random() * 0.01
        for number in range(30):
            key, last = random.choice([0, 0, number + 1]), random.randint(1, 30)
            sent = s.send(
                "counter", last, key, sequence_id=0, router=random.randrange(2), priority=random.randint(1, 2)
            )
            s.wait(random.random() * 0.2)
            if random.random() < 0.15:
                sent.cancel()
            else:
                streams[id(sent)] = sent, last
            if random.random() < 0.15 and not kills:  # A second death before any progress may be held against a stream.
                kills += fault(s, random)
        s.wait(60)
        for sent, last in streams.values():
            assert numbers(sent) == list(range(1, last + 1))
        assert not any(router.report().in_use for router in s.routers)
        for instance in instances(s):
            assert not instance.model.iterations and not instance.service._engine.outlets._open
