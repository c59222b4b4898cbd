"""What the batcher does about requests that raise, crash or hang, and about senders that take the whole queue."""

import numpy as np
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.scheduling.blame import NOTICE_S
from shoal_cluster.scheduling.messages import Done, Part, Room, Started, Timing
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.suspects import REFUSED_FOR_S
from shoal_cluster.scheduling.validation import RequestValidator
from tests.support.specs import request_of
from tests.unit.scheduling.test_dynamic_batcher import DECOUPLED, Bench, busy

POISON = {"parameters": {"poison": True}}


def run_all(bench, raises, names="a"):
    """Returns the batches that ran."""
    ran = []
    while name := next((name for name in names if bench.inbox[name]), None):
        ran.append(bench.finish(name, raised=raises(bench.batches(name)[0])))
    return ran


class Cluster(Bench):
    """A bench with a controller, which reports each death and starts a replacement when it is told to."""

    def __init__(self, instances="ab", **options):
        super().__init__(instances=instances, **options)
        self.publish()

    def publish(self, **news):
        instances = dict.fromkeys(self.batcher.targets)
        self.batcher.suspects.follow(
            RevisionInfo("m", 1, b"", {}, True, True, instances, frozenset(), **news), self.now
        )
        self.at(self.now)

    def die(self, name, crashed=True):
        self.kill(name)
        del self.inbox[name]
        self.publish(restarting=True, is_investigating=True)
        self.publish(restarting=True, crashed=crashed)

    def start(self, name):
        self.connect(name)
        self.publish()

    def running(self):
        return {name: self.batches(name) for name in self.inbox if self.inbox[name]}


@pytest.mark.parametrize("bad", ["a", "e", "ah", "abc", "aceg"])
@pytest.mark.parametrize("instances", ["a", "ab"])
def test_only_the_requests_that_raise_fail(bad, instances):
    bench = Bench(instances=instances)
    bench.send("abcdefgh")
    ran = run_all(bench, lambda batch: bool(set(batch) & set(bad)), instances)
    assert bench.errors() == dict.fromkeys(bad, "boom")
    assert len(bench.results) == 8
    assert len(bad) > 1 or len(ran) <= 1 + 2 * 3 + (len(instances) - 1)


@pytest.mark.parametrize("instances", ["a", "ab"])
def test_a_model_that_always_raises_soon_runs_each_request_once_and_batches_again_when_it_recovers(instances):
    bench, names, ran = Bench(instances=instances), [chr(0x100 + number) for number in range(400)], []
    for first in range(0, 400, 8):
        bench.send(names[first : first + 8])
        ran += run_all(bench, lambda batch: True, instances)
    assert bench.errors() == dict.fromkeys(names, "boom")
    assert sum(map(len, ran)) <= 1.1 * len(names)
    bench.send("abcdefgh")
    assert max(map(len, run_all(bench, lambda batch: False, instances))) >= 4


def test_a_request_that_ran_with_another_routers_batch_runs_again_before_it_is_blamed():
    bench = busy()
    bench.batcher.receive("a", Started(0, joined=True), 0)
    assert run_all(bench, lambda _: not bench.inbox["a"][0].batch) == ["_", "_"]
    assert not bench.errors()


@pytest.mark.parametrize(("code", "tried"), [(Code.INTERNAL, True), (Code.INVALID_ARGUMENT, False)])
@pytest.mark.parametrize("raised", [False, True])
def test_an_instance_is_told_when_a_peer_serves_what_it_failed_unless_the_client_was_at_fault(code, tried, raised):
    bench = Bench(instances="ab")
    bench.send("x")
    bench.batcher.receive("a", Done(bench.inbox["a"].pop().batch, [Failure(code, "no")], Timing(1), raised), 0)
    assert bench.batches("b") == ["x"] * tried
    run_all(bench, lambda _: False, "b")
    bench.batcher.targets.set_draining("b", True)
    bench.send("y")
    assert (bench.inbox["a"][0].peer_served, isinstance(bench.results["x"], Response)) == (tried, tried)


def test_suspects_wait_for_the_replacement_and_for_healthy_work_and_run_one_at_a_time():
    cluster = Cluster(limit=2)
    cluster.send("pq")
    cluster.die("a")
    cluster.send("h")
    assert cluster.running() == {"b": ["h"]}
    cluster.at(600)
    cluster.batcher.receive("b", Done(cluster.inbox["b"].pop().batch, [Response({})], Timing(1)), 600)
    cluster.queue("ijklmn")
    cluster.start("c")
    order = run_all(cluster, lambda _: False, "bc")
    assert set(order[-2:]) == {"p", "q"} and not cluster.errors()


def test_after_a_kill_from_outside_its_requests_move_at_once_but_only_the_first_time():
    cluster = Cluster("abc")
    cluster.send("pq")
    cluster.kill("a")
    del cluster.inbox["a"]
    cluster.publish(restarting=True, is_investigating=True)
    assert not cluster.running()
    cluster.publish(restarting=True)
    assert cluster.running() == {"b": ["pq"]}
    cluster.die("b", crashed=False)
    assert not cluster.running()


class Streaming(Cluster):
    """Its instances open streams at once, and each request's responses are all alike."""

    def __init__(self):
        super().__init__("", extra=DECOUPLED, limit=1)
        self.open, self.names = {}, iter("abcdefghij")
        self.replace()

    def replace(self):
        self.name, self.open = next(self.names), {}
        self.start(self.name)
        self.batcher.receive(self.name, Room(256, at_once=True), self.now)
        self.admit()

    def admit(self):
        self.at(self.now)
        for run in self.inbox[self.name]:
            self.open[run.requests[0].id] = run.batch
        admitted, self.inbox[self.name][:] = list(self.inbox[self.name]), []
        for run in admitted:
            self.batcher.receive(self.name, Done(run.batch, [None], Timing(1)), self.now)

    def respond(self, names, times=1):
        for name in names * times:
            self.results.pop(name, None)
            self.batcher.receive(self.name, Part(self.open[name], Response({}, final=False), 0, False), self.now)
            self.results.pop(name, None)
        self.admit()

    def crash(self):
        self.die(self.name)
        self.replace()


def test_streams_resume_together_however_many_crashes_they_have_made_progress_between():
    cluster, names = Streaming(), "stuvwxyz"
    cluster.queue(names)
    cluster.admit()
    for deaths in range(8):
        cluster.respond(names, times=deaths + 1)
        cluster.crash()
        assert set(cluster.open) == set(names) and not cluster.errors()


def test_a_stream_that_keeps_crashing_is_found_while_an_idle_one_and_a_lively_one_go_on():
    cluster = Streaming()
    cluster.queue("il")
    cluster.queue("P", **POISON)
    cluster.admit()
    cluster.respond("ilP")
    deaths = 0
    while not cluster.errors():
        if "P" in cluster.open:
            deaths += 1
            cluster.crash()
        elif "l" in cluster.open:
            cluster.respond("l", times=deaths + 2)
        cluster.now += 0.5
        cluster.admit()
    for _ in range(20):
        cluster.now += 1
        cluster.admit()
        cluster.respond("l" * ("l" in cluster.open), times=30)
    assert (deaths, list(cluster.errors()), set(cluster.open)) == (4, ["P"], set("il"))
    cluster.queue("Q", **POISON)
    assert "an identical request" in cluster.errors()["Q"]


def test_suspects_do_not_starve_behind_work_that_came_after_their_turn():
    cluster = Cluster("a", limit=1)
    cluster.send("p")
    cluster.die("a")
    cluster.queue("uvw")
    cluster.start("b")
    cluster.now = 1
    cluster.send("xyz")
    assert run_all(cluster, lambda _: False, "b") == list("uvwpxyz")


def test_a_request_that_crashes_alone_twice_fails_and_its_payload_is_refused_for_a_while():
    cluster, deaths, names = Cluster(), 0, iter("cdefg")
    cluster.queue("x")
    cluster.queue("P", **POISON)
    cluster.send("y")
    while running := cluster.running():
        ((name, batches),) = running.items()
        if "P" in batches[0]:
            deaths += 1
            cluster.die(name)
            assert not cluster.running()
            cluster.start(next(names))
        else:
            cluster.finish(name)
    assert (deaths, sorted(cluster.results), list(cluster.errors())) == (3, ["P", "x", "y"], ["P"])
    assert "twice while it ran alone" in cluster.errors()["P"]
    cluster.send("Q", **POISON)
    assert (cluster.results["Q"].code, cluster.running()) == (Code.INVALID_ARGUMENT, {})

    other = Cluster()
    other.batcher.denylist.follow(frozenset(cluster.batcher.denylist.own(cluster.now)))
    other.send("Q", **POISON)
    other.send("R", parameters={"poison": False})
    assert list(other.errors()) == ["Q"]

    cluster.at(REFUSED_FOR_S)
    cluster.send("R", **POISON)
    assert "R" not in cluster.results and not cluster.batcher.denylist.own(cluster.now)


@pytest.mark.parametrize(("names", "ran_s", "fails"), [("p", 5, True), ("p", 4.9, False), ("pq", 5, False)])
def test_passing_the_time_limit_alone_fails_a_request_at_once(names, ran_s, fails):
    cluster = Cluster()
    cluster.batcher.on_silent = lambda name: None  # The process is found to be running.
    cluster.send(names)
    for now in (0.5, 2, ran_s):
        cluster.at(now)
    assert cluster.running() == {"a": [names]}
    cluster.die("a")
    assert ["time limit of model 'm', 5 s" in text for text in cluster.errors().values()] == [True] * fails


def test_a_link_that_breaks_and_comes_back_blames_no_request():
    cluster = Cluster("a")
    cluster.send("p")
    for _ in range(3):
        cluster.kill("a")
        cluster.start("a")
    assert (cluster.finish("a"), cluster.errors()) == ("p", {})


def test_without_a_controller_a_suspect_goes_to_another_instance_after_a_moment():
    cluster = Cluster()
    cluster.send("p")
    cluster.kill("a")
    assert cluster.at(NOTICE_S - 0.1) <= NOTICE_S and not cluster.inbox["b"]
    cluster.at(NOTICE_S)
    assert cluster.batches("b") == ["p"]


def test_a_sender_that_fills_the_queue_makes_room_for_the_others():
    bench, results = Bench(instances="", max_bytes=100_000), {}

    def send(sender, number):
        request = request_of({"x": np.zeros((1, 2000), np.float32)})
        reply = CallbackReply(lambda result: results.setdefault(sender, []).append(number), sender=sender)
        bench.batcher.submit(request, RequestValidator(bench.spec).validate(request), reply, 0)

    for sender, count in (("greedy", 10), ("modest", 2), ("second", 6)):
        for number in range(count):
            send(sender, number)
    assert results == {"greedy": [9, 8, 7, 6, 5, 4], "second": [3, 4, 5]}
