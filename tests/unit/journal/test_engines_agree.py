"""Sends the same random batches to both engines, and compares their results."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from shoal_cluster.sequences import journal as j

SCOPES = (b"", b"a", b"a:\0\xff")
KEYS = [b"%b%d" % (kind, number) for kind in (b"c", b"d") for number in range(4)]
HOLDERS = ("d/r/1/A", "d/r/1/B", "e/r/2/")


def random_operation(rng, rows):
    """Most operations fit the row as it was last seen, and the others have a stale token or another position."""
    scope, pin, key, flip = rng.choice(SCOPES), rng.choice((0, 0, 0, 2)), rng.choice(KEYS), rng.random
    row = rows.get((scope, pin), j.Row(pin))
    token = row.token if flip() < 0.9 else "stale"
    position = max(row.position + rng.choices((0, -1, 1), (30, 2, 1))[0], 0)
    fingerprint, answer, handle = rng.choice((b"f", b"f", b"g")), rng.randbytes(100), rng.randrange(4)
    fresh = bool(row.reason) == (flip() < 0.9)
    owner = (f"token {rng.randrange(50)}", rng.choice(HOLDERS), rng.choice((2000, 60_000)), rng.choice((0, 0, 2)))
    owner += (-1, flip() < 0.5)
    step = (flip() < 0.9, flip() < 0.9, not row.started or flip() < 0.05, flip() < 0.2, answer[: rng.randrange(3)])
    receipt = (key * (flip() < 0.8), fingerprint, answer, flip() < 0.7)
    progress = (rng.randrange(9), rng.randrange(3), flip() < 0.5)
    choices = [
        (6, j.Lookup(scope, key, flip() < 0.5, pin, position, handle, flip() < 0.5)),
        (3, j.Claim(scope, pin, token, position, fresh, *owner)),
        (9, j.Write(scope, pin, token, position, *step, *receipt, "ended" * (flip() < 0.05), *progress)),
        (0.5, j.End(scope, pin, token, position, rng.choice(("cancelled", j.SUPERSEDED)))),
        (4, j.Keep(scope, key, fingerprint, rng.choice("xy"), answer * (flip() < 0.4), rng.choice((0, 1500)))),
        (2, j.SetCallable(scope, handle, answer[: rng.randrange(3)])),
        (2, j.Note(scope, *rng.choices((b"", b"x", b"y"), k=2))),
        (1, j.Census("d" * (flip() < 0.1))),
    ]
    weights, operations = zip(*choices, strict=True)
    return rng.choices(operations, weights)[0]


def comparable(result, evicting):
    """The order of a claim's keys is free, and so is the choice among equally old answers to evict."""
    if isinstance(result, j.Claimed):
        return replace(result, keys=sorted(result.keys))
    if isinstance(result, j.Found):
        return replace(result, receipt=comparable(result.receipt, evicting))
    return replace(result, answer=b"") if evicting and isinstance(result, j.Receipt) else result


@pytest.mark.parametrize("evicting", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_both_engines_give_the_same_results(sqlite, valkey, monkeypatch, seed, evicting):
    monkeypatch.setattr(j, "MAX_CALLABLES", 2)
    monkeypatch.setattr(j, "MAX_NOTES", 2)
    rng, rows, seen = random.Random(seed), {}, Counter()
    sqlite.max_bytes = valkey.max_bytes = 6 * j.KEY_BYTES if evicting else 2**30
    for number in range(400):
        sqlite.wall_ms = valkey.wall_ms = sqlite.wall_ms + rng.choice((0, 1, 500, 500, 1500, 60_000, -700))
        for journal in (sqlite, valkey) if rng.random() < 0.1 else ():  # Only the server's clock runs.
            model, journal.model = journal.model, "n/other"
            journal.run_for(2 * j.MAX_TICK_MS)
            journal.model = model
        operations = [random_operation(rng, rows) for _ in range(rng.randint(1, 6))]
        operations += operations * (rng.random() < 0.1) + [j.Lookup(scope, touch=False) for scope in SCOPES]
        first, second = ([comparable(r, evicting) for r in each.batch(*operations)] for each in (sqlite, valkey))
        assert (first, sqlite.full) == (second, valkey.full), f"batch {number}: {operations}"
        found = zip(SCOPES, first[-len(SCOPES) :], strict=True)
        rows = {(scope, row.pin): row for scope, result in found for row in result.rows}
        seen.update((type(op), bool(result)) for op, result in zip(operations, first, strict=True))
    kinds = (j.Claim, j.Write, j.End, j.SetCallable, j.Note)
    assert all(seen[kind, accepted] for kind in kinds for accepted in (True, False)), "the batches are too tame"
