"""Keys, the answers that are stored under them, and the errors for sequences that are not open.

The encodings here are part of the journal's format.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import (
    ENCODING_ERRORS,
    Failure,
    KeyOrigin,
    Request,
    RequestId,
    Response,
    Result,
    SequenceId,
)
from shoal_cluster.scheduling.messages import wrong_type
from shoal_cluster.sequences.journal import Receipt

CLIENT_KEY, DERIVED_KEY, ROUTER_KEY = b"c", b"d", b"r"
"""The first byte of a key says whether the client chose it, a pipeline derived it or a router minted it.

A router uses one key for all its steps of a sequence, and numbers the steps in their fingerprints.
"""

OTHER_PAYLOAD = Failure(
    Code.INVALID_ARGUMENT, "this request_id was already used for a different request; use a new one for each"
)
EVICTED = Failure(
    Code.ALREADY_EXISTS, "this request_id was already applied, but its reply has expired; raise --retry-bytes"
)
TOO_MANY_KEYS = Failure(
    Code.UNAVAILABLE, "too many request_ids are remembered; raise --retry-bytes or lower --retry-window-secs"
)
CALLED_FROM_BATCH = Failure.unknown("the batch that it was part of called a sequence, and then did not finish")

_EXPLANATIONS = {
    "unknown": "it was never started, or ended long ago",
    "ended": "it has ended",
    "closed": "it was closed",
    "expired": "it expired after being idle",
    "cancelled": "one of its steps was cancelled or timed out",
    "refused": "one of its steps was refused, and the steps behind it would have run without it",
    "restarted": "a new START has replaced it",
    "unloaded": "its model was unloaded",
    "lost": "sequence lost: its state did not survive a crash",
}


class Responses(msgspec.Struct, array_like=True, tag=5):
    """All the responses of a decoupled model to one request, stored as one answer."""

    responses: list[Response]


encode = msgspec.msgpack.Encoder().encode
_decode_answer = msgspec.msgpack.Decoder(Response | Failure | Responses).decode
_encode_sorted = msgspec.msgpack.Encoder(order="sorted").encode


def encode_results(results: Sequence[Result]) -> bytes:
    """Encodes all of a request's results as one answer. If the last is a failure, the answer is that alone."""
    last = results[-1]
    try:
        return encode(last if len(results) == 1 or isinstance(last, Failure) else Responses(cast(Any, results)))
    except ENCODING_ERRORS as error:
        return encode(wrong_type(error))


def decode_results(data: bytes) -> Sequence[Result]:
    try:
        answer = _decode_answer(data)
    except msgspec.DecodeError as error:
        return [wrong_type(error)]
    return answer.responses if isinstance(answer, Responses) else (answer,)


def scope_of(sequence_id: SequenceId, session: str = "") -> bytes:
    """Returns the name under which a correlation ID or a session has its rows and keys."""
    return hashlib.sha256(session.encode()).digest() if session else encode(sequence_id)  # A handle is a secret.


def key_of(request_id: RequestId, origin: KeyOrigin = KeyOrigin.CLIENT) -> bytes:
    return (DERIVED_KEY if origin else CLIENT_KEY) + encode(request_id)


def note_key(key: bytes) -> bytes:
    """Returns the key of the note which says that a request has called a sequence."""
    return b"n" + key


def digest_of(*payload: object) -> bytes:
    return hashlib.sha256(_encode_sorted(payload)).digest()[:16]


def fingerprint_of(request: Request, *context: object) -> bytes:
    """Returns a digest of all that could change the answer. A retry may change the ID, the priority and the timeout."""
    outputs = sorted(request.outputs)
    return digest_of(
        request.inputs, request.by_policy, outputs, request.parameters, request.start, request.end, *context
    )


def answer_in(receipt: Receipt | None, key: bytes, fingerprint: bytes) -> bytes | None:
    """Returns the answer that a request gets as a repeat, or None if it is new."""
    if receipt is None or not receipt.applied:
        return None
    if receipt.fingerprint != fingerprint:
        return None if key.startswith(ROUTER_KEY) else encode(OTHER_PAYLOAD)
    return receipt.answer or encode(EVICTED)


def no_sequence(model: str, sequence_id: SequenceId, reason: str) -> Failure:
    return Failure(
        Code.INVALID_ARGUMENT,
        f"inference request for sequence {sequence_id!r} to model {model!r} must specify the START flag "
        f"on the first request of the sequence ({_EXPLANATIONS[reason]})",
    )


def no_session(reason: str) -> Failure:
    return Failure(Code.ABORTED, f"the session is not found ({_EXPLANATIONS[reason]}); create another")


def not_loaded(model: str, version: int) -> Failure:
    return Failure(
        Code.FAILED_PRECONDITION,
        f"the sequence or session runs on a revision of model {model!r} version {version} that is not loaded on this "
        "server; load the same files and config here, or start again",
    )
