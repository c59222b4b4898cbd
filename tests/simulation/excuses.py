"""Says whether something has happened to one client that could have caused its error."""

from shoal_cluster.core.errors import Applied
from tests.simulation.models import CALLERS, POISON, REJECTED

FINAL = (
    "must specify the START",
    "session is not found",
    "is not loaded on this server",
    "no sequence with numbered steps",
    "in an earlier sequence",
    "cannot be checked",
    "it is rejected",
    "crashed an instance",
    "has crashed or hung",
    "times that it ran",
)
"""The errors after which a client gives up."""

_LATER_RUN = "the request has run twice, so it cannot be checked after this failure: "
"""The failure that follows these words needs an excuse of its own."""

_AFTERMATH_S = 8
"""This is how long the processes may take to notice a fault, and to replace its victim."""


def excuse_for(client, attempt, failure):
    """The first words that the message has decide, and an error that has none of them has no excuse."""
    _, has_run_twice, cause = failure.message.rpartition(_LATER_RUN)
    if has_run_twice and not _may_have_run_twice(client):
        return False
    return next((excuse() for words, excuse in _causes(client, attempt, failure) if words in cause), False)


def _may_have_run_twice(client):
    """An earlier run must have been cut short: by a fault, a cancellation or a failure of unknown outcome."""
    is_cut_short = any(a.cancelled or a.timeout_s or a.applied is Applied.UNKNOWN for a in client.attempts)
    return client.model != "history" and (client.world.faults_of(client) or is_cut_short)


def _causes(client, attempt, failure):
    world, now = client.world, client.clock.now
    others = [other for other in client.attempts if other is not attempt]
    inputs = getattr(client, "inputs", [])
    ever = world.faults_of(client)
    lately = [fault for fault in ever if fault.until + _AFTERMATH_S >= attempt.sent]

    def kinds(faults):
        return {fault.kind for fault in faults}

    def is_gap(other):
        return other.cancelled or (other.result and other.applied is not Applied.YES)

    def has_gap():
        return any(map(is_gap, others))

    def has_timed_out():
        """A call has the longest timeout of its batch, and a repeat shares the outcome of a run that has begun."""
        return any(a.timeout_s and now >= a.sent + a.timeout_s for a in client.attempts if a.step <= attempt.step)

    def was_restored():
        """A caller's first shared batch is void, and a step that fails for want of its call commits nothing."""
        return world.has_noted("history raised", client) or client.model == "stateful_caller"

    def has_moved():
        return ever or len({a.router.deployment for a in client.attempts}) > 1 or (world.shared and is_called())

    def may_be_lost():
        is_struck_out = len([fault for fault in ever if fault.kind in ("kill", "sever")]) >= 3
        return "rollback" in kinds(ever) or is_struck_out or (world.is_fragile() and (has_moved() or was_restored()))

    def is_called():
        return client.model != "history"

    def has_been_idle():
        sent = [a.sent for a in client.attempts if a.step == max(client.answers, default=0)]
        return now > min(sent, default=attempt.sent) + min(world.idle_s, 20)

    def was_dropped():
        """An earlier run that no client sees may have dropped a step too."""
        if client.is_keyed or getattr(client, "is_numbered", False):
            return False
        return has_gap() or (is_called() and (ever or has_timed_out()))

    def is_old():
        return now > client.attempts[0].sent + 0.75 * world.settings.retry_window_secs

    def has_lost_its_key():
        """A key that was there when the step arrived can be gone at its turn."""
        return "rollback" in kinds(ever) or (
            client.key_prefix != client.name and now > world.settings.retry_window_secs
        )

    def was_taken_over():
        """While its router was cut off, an attempt through another has had the correlation ID's turn."""
        cuts = [fault for fault in lately if fault.kind in ("isolate", "cut") and attempt.router in fault.victims]
        return cuts and any(other.router is not attempt.router and other.sent > attempt.sent for other in others)

    def breaks():
        return len([fault for fault in ever if fault.kind in ("kill", "sever", "rollback")])

    def is_out_of_turn():
        return attempt.step > 0 and (
            any(client.applied.get(step, now) >= attempt.sent for step in range(attempt.step))
            or "rollback" in kinds(ever)
            or is_old()
        )

    return [
        ("one of its steps was refused", lambda: has_gap()),
        ("must be sent again first", lambda: has_gap()),
        ("was applied in part", lambda: has_gap()),
        ("sequence lost", may_be_lost),
        ("it expired", has_been_idle),
        ("was cancelled or timed out", was_dropped),
        ("must specify the START", lambda: has_gap() or "rollback" in kinds(ever) or attempt.step in client.applied),
        ("session is not found", lambda: "rollback" in kinds(ever) or has_been_idle()),
        ("no sequence with numbered steps", lambda: "rollback" in kinds(ever) or has_gap()),
        ("the next step of the sequence is", is_out_of_turn),
        (
            "in an earlier sequence",
            lambda: client.key_prefix != client.name or client.has_heir or "rollback" in kinds(ever),
        ),
        # A journal that has lost a START's key takes the client's own duplicate for the next sequence.
        ("another sequence has begun", lambda: "rollback" in kinds(ever)),
        ("already applied", lambda: world.padding_bytes or is_old() or "rollback" in kinds(ever)),
        ("too many request_ids", lambda: world.padding_bytes),
        ("raise --max-queue-bytes", lambda: world.is_cramped),
        ("cannot be checked", lambda: is_old() or has_lost_its_key() or (is_called() and "pause" in kinds(lately))),
        ("is not loaded on this server", lambda: world.shared and world.version > 1),
        ("it is poison", lambda: POISON in inputs[attempt.step : attempt.step + 1]),
        ("it is rejected", lambda: REJECTED in inputs[attempt.step : attempt.step + 1]),
        ("it is unlucky", lambda: any(world.has_noted(f"{model} raised", client) for model in CALLERS)),
        ("may be keeping a slot's sequence", lambda: is_called() and world.slots < 8),
        ("timeout expired", has_timed_out),
        ("timed out", has_timed_out),
        ("cancelled", lambda: any(other.cancelled for other in others) or lately),
        ("times that it ran", lambda: breaks() >= 3),
        ("crashed", lambda: breaks() >= 2),
        (
            "had begun to respond",
            lambda: has_moved() or was_restored() or was_dropped() or any(o.cancelled for o in others),
        ),
        ("the journal of sequences", lambda: lately),
        ("no live instance", lambda: lately),
        ("its router could not confirm", lambda: "pause" in kinds(lately) or was_taken_over()),
        ("Server is stopping", lambda: "stop" in kinds(ever)),
        ("has been given to another instance", lambda: ever),
        ("and then its instance died", lambda: breaks()),
        ("was replaced or unloaded", lambda: world.version > 1),
        ("not at ready state for new sequences", lambda: world.version > 1),
    ]
