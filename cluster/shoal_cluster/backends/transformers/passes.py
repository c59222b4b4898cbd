"""Runs a batch that has been tokenised once, in passes of rows of like length."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_TOKENS_PER_PASS = {"cpu": 1536, "cuda": 16_384}
_PADDING_PER_PASS = {"cpu": 64, "cuda": 16_384}
"""So many tokens of padding cost about as much as another pass."""


def passes_of(counts: Sequence[int], device: Any) -> Iterator[list[int]]:
    """Yields the indices of the rows of each pass, from their numbers of tokens."""
    rows = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)
    while rows:
        longest = counts[rows[0]]
        fitting = rows[: max(_TOKENS_PER_PASS[device.type] // max(longest, 1), 1)]
        paddings = list(itertools.accumulate(longest - counts[row] for row in fitting))
        size = bisect.bisect(paddings, _PADDING_PER_PASS[device.type])
        yield rows[:size]
        del rows[:size]


def can_be_divided(features: dict[str, Any]) -> bool:
    """Says whether the library's features have one value for each token of each row, or are the same for all."""
    if "attention_mask" not in features or "query_expansion_positions" in features:
        return False
    shapes = {value.shape for value in features.values() if torch.is_tensor(value)}
    return len(shapes) == 1 and not any(isinstance(value, list) for value in features.values())


def run_in_passes(run: Callable[[dict[str, Any]], Any], features: dict[str, Any], device: Any) -> Any:
    """Returns what `run` gives for each row, on the CPU and in 32 bits."""
    mask, order, results = features["attention_mask"], [], []
    for rows in passes_of(mask.sum(1).tolist(), device):
        columns = mask[rows].any(0)  # The padding may be on either side.
        columns[0] |= not columns.any()
        part = {name: v[rows][:, columns].to(device) if torch.is_tensor(v) else v for name, v in features.items()}
        results.append(run(part).float().cpu())
        order += rows
    return torch.cat(results)[torch.tensor(order).argsort()]
