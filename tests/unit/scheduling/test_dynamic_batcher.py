import math
import random

import numpy as np
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.scheduling.dynamic_batcher import DynamicBatcher
from shoal_cluster.scheduling.messages import Done, Drop, Part, Ping, Pong, Run, Started, Timing, Waiting
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import RequestValidator
from tests.support.models import XY, option
from tests.support.specs import account_of, request_of, spec_of

LEVELS = "priority_levels: 3 default_priority_level: 2 "
DECOUPLED = "model_transaction_policy { decoupled: true }"


class Bench:
    """A batcher, a clock, and instances that only record what they are sent."""

    def __init__(self, batching="", instances="a", max_bytes=2**30, extra="", limit=8):
        scheduler = "" if batching is None else f"dynamic_batching {{ {batching} }}"
        self.spec = spec_of(XY.replace("8", str(limit)) + scheduler + extra)
        self.counts = Counts()
        self.batcher = DynamicBatcher(
            "m", BatchPolicy.of(self.spec), self.counts, account_of(max_bytes), 30, time_limit_s=5
        )
        self.batcher.on_silent = self.batcher.recall
        self.now, self.results, self.pending, self.inbox, self.others = 0.0, {}, {}, {}, {}
        for name in instances:
            self.connect(name)

    def connect(self, name, local=True):
        runs, others = self.inbox[name], self.others[name] = [], []
        self.batcher.connected(name, lambda m: (runs if isinstance(m, Run) else others).append(m), local, self.now)

    def queue(self, names, rows=1, width=1, deadline=math.inf, **fields):
        for name in names:
            request = request_of({"x": np.zeros((rows, width), np.float32)}, id=name, **fields)

            def reply(result, name=name):
                assert name not in self.results
                self.results[name] = result

            batching = RequestValidator(self.spec).validate(request)
            if pending := self.batcher.submit(request, batching, CallbackReply(reply), self.now, deadline):
                self.pending[name] = pending

    def send(self, names, **options):
        self.queue(names, **options)
        return self.at(self.now)

    def at(self, now):
        self.now = now
        return self.batcher.advance(now)

    def batches(self, name="a"):
        return ["".join(request.id for request in run.requests) for run in self.inbox[name]]

    def finish(self, name="a", raised=False):
        done = self.batches(name)[0]
        run = self.inbox[name].pop(0)
        result = Failure(Code.INTERNAL, "boom") if raised else Response({})
        self.batcher.receive(name, Done(run.batch, [result] * len(done), Timing(run.rows), raised), self.now)
        if self.inbox[name] and self.inbox[name][0].staged:
            self.batcher.receive(name, Started(self.inbox[name][0].batch), self.now)
        self.at(self.now)
        return done

    def drain(self):
        return [self.finish() for _ in iter(lambda: bool(self.inbox["a"]), False)]

    def kill(self, name):
        self.batcher.disconnected(name, self.now)
        self.at(self.now)

    def errors(self):
        return {name: result.message for name, result in self.results.items() if isinstance(result, Failure)}


def busy(*arguments, **options):
    bench = Bench(*arguments, **options)
    bench.send("_")
    return bench


def test_requests_that_wait_share_the_next_batch():
    bench = busy()
    bench.send("abc")
    assert bench.drain() == ["_", "abc"]
    assert (bench.counts.successes, bench.counts.rows, bench.counts.executions) == (4, 4, 2)


def test_without_a_scheduler_each_request_runs_alone():
    bench = busy(None)
    bench.send("abc")
    assert bench.drain() == ["_", "a", "b", "c"]


@pytest.mark.parametrize(
    ("batching", "gap_s", "sent"),
    [("", 0.0001, []), ("", 0.0006, ["ab"]), ("max_queue_delay_microseconds: 100000", 0.0006, [])],
)
def test_a_long_burst_does_not_keep_an_instance_idle_unless_a_queue_delay_asks_for_it(batching, gap_s, sent):
    bench = Bench(batching)
    for name in "abcdef":
        bench.queue(name)
        bench.now += gap_s
    assert bench.batches() == sent
    bench.at(1)
    assert "".join(bench.drain()) == "abcdef"


def test_a_request_that_times_out_during_a_burst_is_not_started():
    bench = Bench()
    bench.queue("a", timeout_us=500)
    bench.now = 0.002
    bench.send("b")
    assert (bench.batches(), list(bench.errors())) == (["b"], ["a"])


def test_batch_sizes_count_rows_and_no_request_is_split():
    bench = Bench()
    bench.send("abc", rows=3)
    assert bench.drain() == ["ab", "c"]


@pytest.mark.parametrize(
    ("waiting", "age", "first"), [(3, 0.099, 0), (3, 0.1, 3), (6, 0, 4), (11, 0, 8), (11, 0.1, 11)]
)
def test_preferred_sizes_and_queue_delay(waiting, age, first):
    bench = Bench("preferred_batch_size: [4, 8] max_queue_delay_microseconds: 100000", limit=16)
    bench.queue("abcdefghijk"[:waiting])
    wake = bench.at(age)
    assert len([*bench.batches(), ""][0]) == first
    assert first or wake == 0.1


def test_an_instance_gets_one_running_and_one_staged_batch():
    bench = Bench(limit=2)
    bench.send("abcdefgh")
    assert bench.batches() == ["ab", "cd"]


def test_priority_orders_the_queue_and_zero_or_too_high_means_the_default():
    bench = Bench(LEVELS, limit=1)
    for name, priority in zip("abcde", (3, 0, 99, 2, 1), strict=True):
        bench.queue(name, priority=priority)
    bench.at(0)
    assert bench.drain() == list("ebcda")


def test_an_urgent_request_is_sent_past_a_staged_batch():
    bench = Bench(LEVELS, limit=1)
    bench.send("abcd")
    bench.send("u", priority=1)
    assert bench.batches() == ["a", "b", "u"]


def test_levels_up_to_the_largest_integer_cost_nothing():
    bench = busy(f"priority_levels: {2**64 - 1} default_priority_level: {2**64 - 1}")
    bench.queue("a")
    bench.send("b", priority=2**64 - 2)
    assert bench.drain() == ["_", "ba"]


@pytest.mark.parametrize(("waited", "order"), [(0.19, ["u", "l"]), (0.21, ["l", "u"])])
def test_ageing_is_worth_one_level_for_each_period(waited, order):
    bench = Bench(LEVELS, instances="", limit=1, extra=option("shoal.priority_aging_ms", 100))
    bench.send("l", priority=3)
    bench.at(waited)
    bench.send("u", priority=1)
    bench.connect("a")
    bench.at(waited)
    assert bench.batches() == order


def test_another_shape_neither_ends_the_batch_nor_starves():
    bench = busy()
    for name, width in zip("aXbYc", (1, 2, 1, 2, 1), strict=True):
        bench.send(name, width=width)
    bench.finish()
    bench.send("de")
    assert bench.drain() == ["abc", "XY", "de"]


def test_a_full_batch_of_another_shape_does_not_wait_for_the_delay():
    bench = Bench("max_queue_delay_microseconds: 1000000", limit=2)
    bench.send("a")
    bench.send("XY", width=2)
    assert bench.batches() == ["XY"]


def test_queue_size_is_exact_counts_staged_requests_and_is_per_level():
    bench = busy(
        LEVELS + "default_queue_policy { max_queue_size: 3 } priority_queue_policy { key: 1 value {} }", limit=2
    )
    bench.send("abcd")
    assert bench.batches() == ["_", "ab"]
    bench.send("uvwxy", priority=1)
    assert list(bench.errors()) == ["d"]
    assert "Exceeds maximum queue size" in bench.errors()["d"]


def test_a_burst_is_not_refused_while_an_instance_is_free():
    bench = Bench("default_queue_policy { max_queue_size: 1 }", limit=1)
    bench.send("abc")
    assert list(bench.errors()) == ["c"]


def test_a_batch_that_waits_for_another_router_counts_as_queued_again():
    bench = busy("default_queue_policy { max_queue_size: 1 }")
    bench.batcher.receive("a", Waiting(0), 0)
    bench.send("a")
    assert list(bench.errors()) == ["a"]


def test_memory_is_bounded_and_urgent_requests_displace_the_least_urgent():
    bench = Bench(LEVELS, instances="", max_bytes=25_000)
    bench.send("abc", width=2000)
    bench.send("u", width=2000, priority=1)
    assert list(bench.errors()) == ["c", "b"]
    assert "--max-queue-bytes" in bench.errors()["b"]


@pytest.mark.parametrize(
    ("policy", "requested_us", "limit_s"),
    [
        ("default_timeout_microseconds: 100000", 0, 0.1),
        ("default_timeout_microseconds: 100000", 50000, 0.1),
        ("default_timeout_microseconds: 100000 allow_timeout_override: true", 50000, 0.05),
        ("default_timeout_microseconds: 100000 allow_timeout_override: true", 200000, 0.1),
        ("", 50000, 0.05),
    ],
)
def test_a_timeout_fires_at_its_deadline_while_the_instance_is_busy(policy, requested_us, limit_s):
    bench = busy(f"default_queue_policy {{ {policy} }}")
    assert bench.send("a", timeout_us=requested_us) == limit_s
    bench.at(limit_s - 1e-6)
    assert not bench.results
    bench.at(limit_s)
    assert bench.errors() == {"a": "Request timeout expired"}


def test_a_staged_request_times_out_and_the_instance_is_told():
    bench = busy(limit=1)
    bench.send("a", deadline=0.2)
    bench.at(0.2)
    assert bench.results["a"].code is Code.DEADLINE_EXCEEDED
    assert bench.others["a"] == [Drop(1, 0)]


def test_delay_moves_a_request_behind_its_level_but_not_behind_lower_ones():
    bench = Bench(LEVELS + "default_queue_policy { timeout_action: DELAY }", instances="")
    bench.send("l", priority=3)
    bench.send("d", timeout_us=1000)
    bench.send("n")
    bench.at(5)
    bench.connect("a")
    bench.at(5)
    assert bench.batches() == ["ndl"]


def test_a_cancelled_request_never_runs_and_gets_no_reply():
    bench = busy()
    bench.send("ab")
    bench.batcher.cancel(bench.pending["a"], 0)
    assert bench.drain() == ["_", "b"]
    assert "a" not in bench.results


def test_a_local_instance_wins_a_tie_until_it_proves_slow():
    bench = Bench(instances="")
    bench.connect("remote", local=False)
    bench.connect("local")
    bench.send("a")
    bench.send("b")
    bench.at(0.01)
    assert bench.finish("remote") == "b"
    bench.at(0.3)
    assert bench.finish("local") == "a"
    bench.send("c")
    assert bench.batches("remote") == ["c"]


def test_a_batch_that_raises_gets_one_try_on_another_instance():
    bench = Bench(instances="ab")
    bench.send("x")
    bench.finish("a", raised=True)
    assert not bench.results
    bench.finish("b", raised=True)
    assert bench.errors() == {"x": "boom"}


def test_work_leaves_a_silent_instance_and_the_first_result_wins():
    bench = Bench(instances="ab")
    bench.send("x")
    bench.at(0.5)
    assert bench.others["a"] == [Ping()]
    bench.at(1.99)
    assert not bench.inbox["b"]
    bench.at(2)
    assert bench.finish("a") == bench.finish("b") == "x"
    assert bench.counts.successes == 1


def test_a_slow_instance_that_answers_pings_keeps_its_work():
    bench = Bench(instances="ab")
    bench.send("x")
    for second in range(1, 10):
        bench.at(second)
        bench.batcher.receive("a", Pong(), second)
    assert not bench.inbox["b"]


def test_requests_wait_a_bounded_time_for_an_instance():
    bench = Bench(instances="")
    assert bench.send("a") == 30
    bench.at(30)
    assert "no live instance" in bench.errors()["a"]


def test_an_instance_takes_the_most_urgent_batch_and_joins_those_that_fit():
    stage = Stage(BatchPolicy.of(spec_of(XY + f"dynamic_batching {{ {LEVELS} }}")))
    for sender, rows, layout, level in (("a", 6, 1, 3), ("b", 1, 2, 2), ("c", 4, 1, 1), ("d", 3, 1, 3)):
        stage.add(sender, Run(0, [], rows, ((layout,),), level, 0, True), 0)
    assert [[staged.sender for staged in stage.take()] for _ in range(3)] == [["c", "d"], ["b"], ["a"]]


@pytest.mark.parametrize("seed", range(40))
def test_every_request_is_answered_once_whatever_happens(seed):
    chance = random.Random(seed)
    bench = Bench(LEVELS + "max_queue_delay_microseconds: 500 default_queue_policy { max_queue_size: 9 }", "ab")
    names, cancelled = [chr(0x100 + number) for number in range(300)], set()
    for name in names:
        options = {key: chance.randint(1, 3) for key in ("rows", "width", "priority")}
        bench.send(name, timeout_us=chance.choice([0, 20_000]), **options)
        instance, event = chance.choice("ab"), chance.random()
        if event < 0.3 and bench.inbox[instance]:
            bench.finish(instance, raised=event < 0.05)
        elif event > 0.97:
            bench.kill(instance)
            bench.connect(instance)
        elif event > 0.9 and (victim := chance.choice(list(bench.pending))) not in bench.results:
            bench.batcher.cancel(bench.pending[victim], bench.now)
            cancelled.add(victim)
        bench.at(bench.now + chance.choice([0, 0.001, 0.01, 0.01, 1.5]))
    for _ in range(200):
        bench.at(bench.now + 0.01)
        for instance in "ab":
            if bench.inbox[instance]:
                bench.finish(instance)
    assert bench.results.keys() == set(names) - cancelled
    assert (bench.batcher.unfinished, bench.batcher.depths) == (0, {})


def test_a_request_that_would_not_fit_anyway_evicts_nobody():
    bench = busy(LEVELS, max_bytes=20_000)
    bench.send("u", priority=1, width=2000)
    bench.send("ab", priority=3)
    bench.send("v", priority=1, width=2500)
    assert list(bench.errors()) == ["v"]


def test_a_caller_may_cancel_one_broken_stream_on_hearing_of_another():
    bench, ended = Bench(extra=DECOUPLED), []
    bench.queue("abc")
    for name, pending in bench.pending.items():

        def reply(result, name=name):
            if isinstance(result, Failure):
                ended.append(name)
                bench.batcher.cancel(bench.pending["b"], bench.now)

        pending.reply.callback = reply
    bench.at(0)
    for index in range(3):
        bench.batcher.receive("a", Part(0, Response({}, final=False), index, False), 0)
    bench.kill("a")
    bench.at(1000)
    assert (sorted(ended), bench.batcher.unfinished) == (["a", "c"], 0)


def test_an_instance_that_was_taken_for_silent_is_told_to_stop_streaming():
    bench = Bench(instances="ab", extra=DECOUPLED)
    bench.send("p")
    first = "a" if bench.inbox["a"] else "b"
    bench.at(0.6)
    bench.at(2.2)
    bench.batcher.receive(first, Part(0, Response({}, final=False), 0, False), 2.3)
    assert bench.others[first] == [Ping(), Drop(0, 0)]


def overloaded(*, shared):
    """Batches of two take a second each, and one has just started. `a` and `b` have half a second left."""
    bench = Bench(LEVELS, limit=2)
    bench.send("vw")
    bench.queue("xy")
    bench.queue("ab", timeout_us=1_500_000)
    bench.queue("cd", timeout_us=9_000_000)
    bench.now = 1
    run = bench.inbox["a"].pop()
    bench.batcher.receive("a", Done(run.batch, [Response({})] * 2, Timing(2), shared=shared), 1)
    return bench


def test_requests_that_would_expire_while_staged_do_not_leave_the_instance_an_empty_batch():
    bench = overloaded(shared=False)
    assert bench.batches() == ["xy"]
    bench.at(1.5)
    assert bench.batches() == ["xy", "cd"]
    assert bench.results["a"].code == bench.results["b"].code == Code.UNAVAILABLE


def test_requests_that_were_too_old_to_stage_still_run_if_the_instance_is_quick():
    bench = overloaded(shared=False)
    bench.at(1.2)
    assert bench.drain() == ["xy", "ab", "cd"]


def test_a_turn_at_a_shared_instance_goes_to_requests_that_will_last_until_it_comes():
    bench = overloaded(shared=True)
    assert bench.batches() == ["xy", "cd"]
    bench.send("u", priority=1, timeout_us=100_000)
    assert bench.batches() == ["xy", "cd", "ua"]


def test_batches_that_are_read_together_keep_their_routers_order_and_the_loser_is_known():
    stage = Stage(BatchPolicy())
    for batch, (sender, waited_s, staged) in enumerate([("a", 0.1, False), ("a", 0.2, True), ("b", 0.3, False)]):
        stage.add(sender, Run(batch, [], 1, None, 0, waited_s, staged), now=1)
    assert stage.take()[0].run.batch == 2
    assert [staged.run.batch for staged in stage.unannounced()] == [0]
    assert [stage.take()[0].run.batch for _ in range(2)] == [0, 1]


def test_an_instance_hears_of_the_urgent_requests_that_went_to_another():
    bench = Bench(LEVELS, instances="ab")
    bench.send("U", priority=1)
    bench.send("x", priority=3)
    assert [[run.urgency for run in bench.inbox[name]] for name in "ab"] == [[None], [(1, 59)]]
