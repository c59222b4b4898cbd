"""The one memory budget, through the queues that draw on it."""

from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, Phase, RequestQueue
from shoal_cluster.sequences.transcripts import Transcript, Transcripts


class Queue:
    def __init__(self, budget, model):
        self.account = budget.for_model(model)
        self.queue = RequestQueue(BatchPolicy(), self.account, lambda entry, now: self.queue.move(entry, Phase.DONE))

    def offer(self, count=1, size_bytes=1000, sender="a", level=1):
        """Returns how many it has taken."""
        taken = 0
        for _ in range(count):
            self.queue.make_room(Entry(level=level, size_bytes=size_bytes, sender=sender), 0)
            if not self.queue.refusal(level, size_bytes):
                self.queue.put(Entry(level=level, size_bytes=size_bytes, sender=sender), 0)
                taken += 1
        return taken

    def __len__(self):
        return self.queue.rows


def test_the_queues_of_one_model_share_its_limit_by_priority_and_among_connections():
    budget = MemoryBudget(10_000, 10_000)
    first, second = Queue(budget, "m"), Queue(budget, "m")
    assert (first.offer(20), second.offer(20)) == (10, 0)
    assert second.offer(20, sender="b") == len(first) == 5
    assert second.offer(20, level=0) == 10 and not len(first)


def test_many_full_models_come_to_equal_shares_of_the_budget():
    budget = MemoryBudget(10_000, 10_000)
    queues = [Queue(budget, name) for name in "abcde"]
    for queue in queues:
        queue.offer(20)
        assert budget.used_bytes <= 20_000
    assert list(map(len, queues)) == [4] * 5


def test_a_model_with_nothing_waiting_takes_a_request_of_any_size():
    budget = MemoryBudget(10_000)
    Queue(budget, "other").offer(10)
    assert Queue(budget, "m").offer(2, size_bytes=50_000) == 1


def test_replies_take_their_part_back_from_requests_and_never_give_way():
    budget, trims = MemoryBudget(10_000, 10_000), []
    budget.on_excess = lambda: trims.append(budget.trim)
    first, second = Queue(budget, "a"), Queue(budget, "b")
    assert first.offer(10) + second.offer(10) == 20
    budget.replies.add(10_000)
    trims.pop()(0)
    assert (len(first), len(second), first.offer(), budget.replies.used_bytes) == (5, 5, 0, 10_000)
    budget.replies.add(-10_000)
    assert first.offer(20) == 5


def test_a_keyed_stream_that_holds_the_most_gives_way_to_requests():
    budget = MemoryBudget(10_000, 10_000)
    transcripts, large, small = Transcripts(budget, 2**20), Transcript(), Transcript()
    for transcript, size_bytes in ((large, 15_000), (small, 1000)):
        transcripts.keep(transcript, Response({"y": Tensor("UINT8", (size_bytes,), bytes(size_bytes))}))
    assert Queue(budget, "m").offer(10) == 10
    assert (large.is_whole, small.is_whole) == (False, True)


def test_a_hog_gives_way_at_its_own_level_even_if_a_more_urgent_connection_holds_more():
    queue = Queue(MemoryBudget(10_000), "m")
    assert queue.offer(6, sender="urgent", level=0) + queue.offer(10, sender="hog") == 10
    assert queue.offer(5, sender="new") == 2
