import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import SEEDS, run

TOKENS = [b"[]", b"{}", b"null", b"-1", b"0", b"1e999", b"9" * 30, b'"\\ud800"', b"\xff" * 9 + b"\1", b"\0", b"\x7f"]
DAMAGE = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 4), st.sampled_from(TOKENS) | st.binary(max_size=3)), max_size=3
)
EACH_SEED = pytest.mark.parametrize(
    ("target", "seed"), [(t, s) for t in SEEDS for s in SEEDS[t]], ids=lambda v: getattr(v, "__name__", "")
)


@EACH_SEED
def test_the_seeds_are_valid(target, seed):
    assert target(seed) is None


@EACH_SEED
@settings(derandomize=True, database=None, max_examples=250, deadline=None)
@given(damage=DAMAGE)
def test_damaged_seeds_are_accepted_or_refused_cleanly(target, seed, damage):
    for position, length, replacement in damage:
        at = position % (len(seed) + 1)
        seed = seed[:at] + replacement + seed[at + length :]
    run(target, seed)
