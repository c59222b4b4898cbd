from shoal_cluster.backends.runner import Prefetcher
from shoal_cluster.core.request import Request


def test_a_batch_that_is_expected_again_is_staged_once():
    staged, requests = [], [Request({}), Request({})]
    prefetcher = Prefetcher(lambda batch: batch, staged.append)
    for _ in range(3):
        prefetcher.expect(list(requests))
    assert prefetcher.take(requests) == requests and len(staged) == 1
