"""The rule that widens, promotes or withdraws a rollout, and the shares of a model's versions."""

import enum
import math
from collections.abc import Iterable

from shoal_cluster.controller.plan.state import ModelRecord, Rollout
from shoal_cluster.scheduling.routing_table import Report
from shoal_cluster.scheduling.traffic import Outcomes, Trial

SHARES = (0.05, 0.25, 0.5, 1.0)
MIN_SERVED = 20
_MIN_FAILURES = 5
_MIN_EXCESS = 0.02
_STANDARD_ERRORS = 3
_SLOW_SHARE = 0.1
_MAX_RESTARTS = 3
_LEAST_SHARE = 1e-9  # Routers learn from the shares which of the old versions to fall back to.


class Verdict(enum.Enum):
    """What to do with a rollout."""

    WAIT = enum.auto()
    WIDEN = enum.auto()
    PROMOTE = enum.auto()
    WITHDRAW = enum.auto()


def decide(rollout: Rollout, new: Outcomes, old: Outcomes, restarts: int, now: float) -> tuple[Verdict, str]:
    """The old version also runs what the new one fails, so inputs that fail in both do not tell against the new."""
    count = new.served + new.failed
    if _fails_clearly_more(new, old):
        old_count = old.served + old.failed
        return Verdict.WITHDRAW, f"it failed {new.failed} of {count} requests, against {old.failed} of {old_count}"
    if restarts >= _MAX_RESTARTS:
        return Verdict.WITHDRAW, f"its instances were replaced {restarts} times"
    timed = new.served + new.given_up
    if rollout.max_latency_s and timed >= MIN_SERVED and new.slow > _SLOW_SHARE * timed:
        bound = f"shoal.rollout_max_latency_ms, {rollout.max_latency_s * 1e3:g}"
        return Verdict.WITHDRAW, f"{new.slow} of its {timed} requests took longer than {bound}"
    if new.asked and not new.served:  # It may be hanging.
        return Verdict.WAIT, ""
    if rollout.stage_began is None or now < rollout.stage_began + rollout.duration_s / len(SHARES):
        return Verdict.WAIT, ""
    if rollout.stage + 1 < len(SHARES):
        return Verdict.WIDEN, f"it now gets {SHARES[rollout.stage + 1]:.0%} of the requests"
    return Verdict.PROMOTE if new.served >= MIN_SERVED else Verdict.WAIT, f"it served {new.served} of {count} requests"


def outcomes_of(rollout: Rollout, revisions: Iterable[str], reports: list[Report]) -> Outcomes:
    found = [o for key in revisions for report in reports if (o := report.trials.get(key)) and o.rollout == rollout.id]
    return Outcomes(rollout.id, *(sum(getattr(o, name) for o in found) for name in Outcomes.__struct_fields__[1:]))


def trial_of(model: ModelRecord, revision: str) -> Trial | None:
    if not (rollout := model.rollout):
        return None
    return Trial(rollout.id, revision not in rollout.stable, rollout.max_latency_s, rollout.stage + 1 == len(SHARES))


def shares_of(model: ModelRecord) -> dict[str, float]:
    """Returns each revision's share of the requests that name no version, or nothing if they are not split."""
    rollout = model.rollout
    stable = [version for version in model.serving if not rollout or version.revision.id in rollout.stable]
    weights = {
        v.revision.id: model.weights.get(v.revision.version, 0) if model.weights else v.weight or 0 for v in stable
    }
    if not any(weights.values()):
        if not rollout:
            return {}
        weights[stable[-1].revision.id] = 1
    new = {rollout.candidate: SHARES[rollout.stage]} if rollout else {}
    scale = max(1 - sum(new.values()), _LEAST_SHARE) / sum(weights.values())
    return {revision: weight * scale for revision, weight in weights.items()} | new


def _fails_clearly_more(new: Outcomes, old: Outcomes) -> bool:
    """This is a one-sided test of two proportions, with a least difference that matters."""
    if new.failed < _MIN_FAILURES:
        return False
    new_count, old_count = new.served + new.failed, old.served + old.failed
    excess = new.failed / new_count - old.failed / max(old_count, 1)
    pooled = (new.failed + old.failed) / (new_count + old_count)
    error = math.sqrt(pooled * (1 - pooled) * (1 / new_count + (1 / old_count if old_count else 0)))
    return excess > max(_MIN_EXCESS, _STANDARD_ERRORS * error)
