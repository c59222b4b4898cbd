"""Keys and fingerprints, what a repeat gets, and the errors for steps that cannot run.

The journal holds what is derived here, so no derivation may change.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import OTHER_PAYLOAD, Failure, KeyOrigin, Request, RequestId, Result, SequenceId
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.sequences.journal import SUPERSEDED, Receipt, Row
from shoal_cluster.sequences.stored import decode_results, encode, stored_by_policy, stored_tensors

CLIENT_KEY, STEP_KEY, DERIVED_KEY, ROUTER_KEY = b"c", b"s", b"d", b"r"
"""The first byte of a key says whether it is a `request_id`, a `sequence_step`, a pipeline's or a router's own.

A router uses one key for all its steps of a sequence, and numbers the steps in their fingerprints.
"""

TRUSTED_PART = 0.75
"""For this part of the retry window, a missing key shows that it was never used. A step may take the rest to arrive."""

DIGEST_BYTES = 16
OVERTAKEN = b"overtaken"
"""It precedes the fingerprint in the receipt of a step that has had effects, and that another was committed before."""

EVICTED = Failure(
    Code.ALREADY_EXISTS,
    "this request_id was already applied, but its reply has expired; raise --retry-bytes",
    Applied.YES,
)
REUSED = Failure(
    Code.ALREADY_EXISTS,
    "this request_id was already applied in an earlier sequence under the same ID; a new sequence needs new ones",
)
JOURNAL_CROWDED = Failure(
    Code.UNAVAILABLE, "the journal is nearly full, so no sequence can start; retry later or raise --journal-bytes"
)
KEYS_LOST = Failure(
    Code.UNAVAILABLE,
    "the journal may have lost writes within the retry window, so this START cannot be told from a late repeat; "
    "retry later, or number the steps with sequence_step",
)
TOO_MANY_KEYS = Failure(
    Code.UNAVAILABLE, "too many request_ids are remembered; raise --retry-bytes or lower --retry-window-secs"
)
UNVERIFIED = Failure(Code.UNAVAILABLE, "an earlier attempt is too old or has no key, so its outcome cannot be checked")
REPLANNED = Failure.unknown(
    "an earlier attempt had other steps or another sequence, so only a START with a new key can go on"
)
WAS_OVERTAKEN = Failure(
    Code.UNKNOWN,
    "the step may or may not have been applied in full: it began, and a later step was committed before it, so it "
    "cannot be repeated",
    Applied.UNKNOWN,
)
ID_CLASH = Failure(Code.UNAVAILABLE, "the model would take this sequence for another tenant's; use another ID")
_OTHER_CALL = Failure(
    Code.INVALID_ARGUMENT,
    "an earlier run of this request applied the step with other inputs; make the same calls for the same request",
    Applied.YES,
)

_EXPLANATIONS = {
    "unknown": "it was never started, or ended long ago",
    "ended": "it has ended",
    "closed": "it was closed",
    "expired": "it expired after being idle; raise max_sequence_idle_microseconds",
    "cancelled": "one of its steps was cancelled or timed out",
    "refused": "one of its steps was refused",  # Only format 1 has this reason.
    "restarted": "a new START has replaced it",
    "superseded": "a new START has gone to a revision that is not stateful",
    "unloaded": "its model was unloaded",
    "lost": "sequence lost: its state did not survive a crash",
}


_encode_sorted = msgspec.msgpack.Encoder(order="sorted").encode


def scope_of(sequence_id: SequenceId, session: str = "", tenant: Tenant | None = None) -> bytes:
    """Returns the name under which a correlation ID or a session has its rows and keys."""
    if session:  # A handle is a secret, and is bound to its tenant already.
        return hashlib.sha256(session.encode()).digest()
    return encode((tenant.name, sequence_id) if tenant else sequence_id)


def id_for_model(sequence_id: SequenceId, tenant: Tenant | None, bits: int) -> SequenceId:
    """A model may keep its state by correlation ID, so two tenants' equal IDs must look different to it."""
    if not tenant:
        return sequence_id
    digest = digest_of(tenant.name, sequence_id)
    return digest.hex() if isinstance(sequence_id, str) else int.from_bytes(digest) % (2 ** (bits - 1) - 1) + 1


def key_of(request_id: RequestId, origin: KeyOrigin = KeyOrigin.CLIENT) -> bytes:
    return (DERIVED_KEY if origin else CLIENT_KEY) + encode(request_id)


def digest_of(*payload: object) -> bytes:
    return hashlib.sha256(_encode_sorted(payload)).digest()[:DIGEST_BYTES]


def fingerprint_of(request: Request, *context: object) -> bytes:
    """Returns a digest of all that could change the answer. A retry may change the ID, the priority and the timeout."""
    inputs, parameters = stored_tensors(request.inputs), request.parameters
    if incidental := request.incidental:
        inputs = {name: tensor for name, tensor in inputs.items() if name not in incidental}
        parameters = {name: value for name, value in (parameters or {}).items() if name not in incidental} or None
    outputs = sorted(request.outputs)
    return digest_of(inputs, stored_by_policy(request), outputs, parameters, request.start, request.end, *context)


def first_answer(receipt: Receipt, fingerprint: bytes) -> Sequence[Result]:
    if receipt.fingerprint[:DIGEST_BYTES] != fingerprint:
        return [OTHER_PAYLOAD]
    return decode_results(receipt.answer) if receipt.answer else [EVICTED]


def answer_to_repeat(
    receipt: Receipt | None, row: Row, key: bytes, fingerprint: bytes, *, starts: bool, number: int | None = None
) -> Sequence[Result] | None:
    """Returns what a step of the sequence in `row` gets as a repeat, or None if it is new."""
    if receipt is None:
        return None
    if not receipt.applied:  # It is the lease of an attempt on a stateless revision, and has a plan if that could call.
        return [REPLANNED] if receipt.fingerprint[:DIGEST_BYTES] == fingerprint != receipt.fingerprint else None
    kind, is_same, is_stale = key[:1], receipt.fingerprint == fingerprint, receipt.step < row.start
    if receipt.fingerprint.startswith(OVERTAKEN):
        if starts and not row.reason:  # A START is marked just before the step that overtakes it opens the sequence.
            is_stale = receipt.step < row.start - 1
        is_same = receipt.fingerprint == OVERTAKEN + fingerprint and not (kind == STEP_KEY and is_stale)
        return [WAS_OVERTAKEN] if is_same or kind in (CLIENT_KEY, DERIVED_KEY) else None
    if kind == STEP_KEY:
        # Each sequence uses the same numbers, so a START is a repeat only while the sequence that it began is open.
        is_opening = not row.reason and not row.started
        is_another_sequences = receipt.step > row.steps > 0 or (number or 0) > row.number or row.reason == SUPERSEDED
        if is_stale or is_opening or is_another_sequences or (starts and (row.reason or not is_same)):
            return None
    elif kind == CLIENT_KEY and is_stale and is_same:
        return [REUSED]
    elif kind != CLIENT_KEY and not is_same:
        return None if kind == ROUTER_KEY else [_OTHER_CALL]
    return first_answer(receipt, fingerprint)


def out_of_turn(number: int, latest: int) -> Failure | None:
    """Says why a step that is not a repeat cannot have this `sequence_step`, if it cannot."""
    if number == latest + 1:
        return None
    return Failure(Code.OUT_OF_RANGE, f"sequence_step is {number}, but the next step of the sequence is {latest + 1}")


def no_sequence(model: str, sequence_id: SequenceId, reason: str) -> Failure:
    return Failure(
        Code.INVALID_ARGUMENT,
        f"inference request for sequence {sequence_id!r} to model {model!r} must specify the START flag "
        f"on the first request of the sequence ({_EXPLANATIONS[reason]})",
        needs_start=True,
    )


def no_session(reason: str) -> Failure:
    explanation = "it expired after --session-idle-secs" if reason == "expired" else _EXPLANATIONS[reason]
    return Failure(Code.ABORTED, f"the session is not found ({explanation}); create another")


def not_loaded(model: str, version: int) -> Failure:
    return Failure(
        Code.FAILED_PRECONDITION,
        f"the sequence or session runs on a revision of model {model!r} version {version} that is not loaded on this "
        "server; load the same files and config here, or start again",
    )
