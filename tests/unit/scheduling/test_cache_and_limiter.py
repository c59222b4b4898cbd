from collections import Counter

import numpy as np
import pytest
from google.protobuf import text_format

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Response
from shoal_cluster.routing.cached_answers import ResponseCache, cache_key
from shoal_cluster.scheduling.rate_limiter import RateLimiter, claim_of
from shoal_protos import model_config_pb2
from tests.support.specs import request_of


def claim(node="a", count=1, more="", priority=1, counts=None, gpu=None):
    text = f'resources {{ name: "r" count: {count} {more} }} priority: {priority}'
    return claim_of(text_format.Parse(text, model_config_pb2.RateLimiter()), counts or {}, node, gpu)


def limiter_with(**claims):
    limiter = RateLimiter()
    for name, wanted in claims.items():
        limiter.register(name, wanted)
    return limiter


@pytest.mark.parametrize(("more", "granted"), [("", ["b"]), ("global: true", [])])
def test_a_resource_is_counted_for_each_node_unless_it_is_global(more, granted):
    limiter = limiter_with(a=claim("a", more=more), b=claim("b", more=more), also_a=claim("a", more=more))
    assert [limiter.request(name) for name in ("a", "b", "also_a")] == [["a"], granted, []]


@pytest.mark.parametrize(("more", "granted"), [("", ["b"]), ("global: true", [])])
@pytest.mark.parametrize("counts", [None, {("r", None): 1}])
def test_each_gpu_of_a_node_has_its_own_count(more, granted, counts):
    gpus = {"a": 0, "b": 1, "also_a": 0}
    limiter = limiter_with(**{name: claim(more=more, counts=counts, gpu=gpu) for name, gpu in gpus.items()})
    assert [limiter.request(name) for name in gpus] == [["a"], granted, []]


def test_a_flag_sets_the_count_and_a_claim_above_it_is_refused():
    limiter = limiter_with(**dict.fromkeys("abc", claim(counts={("r", None): 2})))
    assert [limiter.request(name) for name in "abc"] == [["a"], ["b"], []]
    assert limiter.forget("a") == ["c"]
    with pytest.raises(ConfigError, match="--rate-limit-resource"):
        claim(count=3, counts={("r", None): 2})


def test_priority_2_gets_half_as_many_turns():
    limiter, turns = limiter_with(a=claim(), b=claim(), slow=claim(priority=2)), Counter()
    (running,) = [name for asker in ("a", "b", "slow") for name in limiter.request(asker)]
    for _ in range(100):
        turns[running] += 1
        (running,) = limiter.request(running)
    assert turns == {"a": 40, "b": 40, "slow": 20}


def test_the_cache_drops_what_was_used_longest_ago():
    cache, response = ResponseCache(25_000), Response(request_of({"y": np.zeros(10_000, np.uint8)}).inputs)
    cache.put(b"a", response)
    cache.put(b"b", response)
    cache.get(b"a")
    cache.put(b"c", response)
    assert [cache.get(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]


def test_whatever_can_change_a_response_changes_its_key():
    x = np.zeros((1, 4), np.float32)
    others = [{"x": x + 1}, {"x": x.reshape(2, 2)}, {"x": x.view(np.int32)}, {"z": x}]
    requests = [*map(request_of, others), request_of({"x": x}, parameters={"a": 1}), request_of({"x": x})]
    assert len({cache_key("1", request) for request in requests} | {cache_key("2", requests[-1])}) == 7
    assert cache_key("1", request_of({"x": x}, id="mine", priority=1)) == cache_key("1", requests[-1])
