"""Finds the models whose list of steps has changed lately, so that the keys of their calls have changed too.

A request with a client's key has a lease, which tells that. One that Shoal runs again under a minted key has none.
"""

import functools
from collections.abc import Iterable

import msgspec

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_protos.model_config_pb2 import ModelConfig

_Plan = tuple[str, ...]


class Planned(msgspec.Struct):
    """The steps of a model's current revisions. They are the members, and then the positions of the decoupled ones."""

    plans: list[_Plan]
    changed_at: float | None = None


def replanned(known: dict[str, Planned], revisions: Iterable[RevisionInfo], now: float, window_s: float) -> list[str]:
    """Brings `known` up to date, and returns the models that have had several plans within the window."""
    found: dict[str, set[_Plan]] = {model: set() for model in known}
    current = outlines_of(revisions)
    decoupled = {model for model, _, is_decoupled in current if is_decoupled}
    for model, members, is_decoupled in current:
        forks = [f"/{position}" for position, member in enumerate(members) if is_decoupled and member in decoupled]
        found.setdefault(model, set()).add((*members, *forks))
    for model, plans in found.items():
        planned = known.setdefault(model, Planned(sorted(plans)))
        if planned.plans != sorted(plans):
            planned.plans, planned.changed_at = sorted(plans), now
        elif planned.changed_at is not None and now > planned.changed_at + window_s:
            planned.changed_at = None
        if not plans and planned.changed_at is None:
            del known[model]
    return [model for model, planned in known.items() if planned.changed_at is not None or len(planned.plans) > 1]


def outlines_of(revisions: Iterable[RevisionInfo]) -> list[tuple[str, _Plan, bool]]:
    """Returns all that `replanned` takes from some revisions."""
    return sorted((info.model, *_outline_of(info.config)) for info in revisions if info.current)


@functools.lru_cache(maxsize=4096)
def _outline_of(config: bytes) -> tuple[tuple[str, ...], bool]:
    """Returns the models of its steps and, if it can call any, its batch size. It also says whether it is decoupled."""
    parsed = ModelConfig.FromString(config)
    members = tuple(step.model for step in steps_of(parsed))
    if members or parsed.backend == "python":  # It decides where the parts of a large request begin.
        members += (f"/{parsed.max_batch_size} rows",)
    return members, parsed.model_transaction_policy.decoupled
