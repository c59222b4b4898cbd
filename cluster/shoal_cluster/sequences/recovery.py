"""What the journal records of each step, and how a replay is checked. The records are part of the journal's format."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from shoal_cluster.core.request import Failure, Result
from shoal_cluster.core.tensors import DTYPES, FLOAT_TYPES, Tensor, are_close, finite
from shoal_cluster.sequences.answers import encode

Mode: TypeAlias = Literal["exact", "replay", "none"]
Witness: TypeAlias = list[dict[str, Tensor]] | None
"""A summary of each response's outputs, or None for a step that failed."""

_WHOLE_BYTES = 256  # An output up to this size is its own summary.
_COMPUTE_PER_CHECKPOINT = 20
# A checkpoint's cost is estimated from its size, because most of it falls on other processes.
_CHECKPOINT_S = 1e-4
_CHECKPOINT_S_PER_BYTE = 4e-9
_FIRST_CHECKPOINT_S = 5e-3
_CHECKSUM_BYTES = 4


class Checkpoint(msgspec.Struct, array_like=True, tag=0):
    """A sequence's whole state. It replaces every earlier record."""

    state: bytes


class Logged(msgspec.Struct, array_like=True, tag=1):
    """A step to replay, with the witness of what it gave."""

    request: bytes
    layout: tuple[tuple[int, ...] | str | None, ...]
    witness: Witness


_decode = msgspec.msgpack.Decoder(Checkpoint | Logged).decode


def encode_record(record: Checkpoint | Logged) -> bytes:
    data = encode(record)
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def decode_record(data: bytes) -> Checkpoint | Logged:
    """Raises ValueError if the record is damaged."""
    body = memoryview(data)[:-_CHECKSUM_BYTES]
    if zlib.crc32(body).to_bytes(_CHECKSUM_BYTES) != data[-_CHECKSUM_BYTES:]:
        raise ValueError("a record of the journal is damaged")
    record: Checkpoint | Logged = _decode(body)
    return record


@dataclass(frozen=True)
class RecoveryPolicy:
    """How one model's sequences are recovered."""

    mode: Mode
    visible: bool
    """Whether all of a sequence's state can be saved and restored."""
    max_log_bytes: int


@dataclass(slots=True)
class Log:
    """Tracks one sequence's records since its last checkpoint, and decides what the next one is."""

    recoverable: bool = True
    size_bytes: int = 0
    compute_s: float = 0
    checkpoint_s: float = _FIRST_CHECKPOINT_S

    def record(
        self, policy: RecoveryPolicy, step: Callable[[], Logged] | None, save: Callable[[], bytes | None]
    ) -> tuple[bytes, bool]:
        """Returns a step's record, and whether it replaces the earlier ones. `step` is None if it must not be replayed.

        A sequence that can be neither logged nor saved goes on without records, and a crash loses it.
        """
        due = policy.visible and self.compute_s >= _COMPUTE_PER_CHECKPOINT * self.checkpoint_s
        if policy.mode == "replay" and self.recoverable and step and not due:
            record = encode_record(step())
            self.size_bytes += len(record)
            if self.size_bytes <= policy.max_log_bytes:
                return record, False
        state = save() if policy.visible and policy.mode != "none" else None
        was_recoverable, self.recoverable = self.recoverable, state is not None
        if state is None:
            return b"", was_recoverable
        self.size_bytes, self.compute_s = 0, 0
        self.checkpoint_s = _CHECKPOINT_S + len(state) * _CHECKPOINT_S_PER_BYTE
        return encode_record(Checkpoint(state)), True


def witness_of(results: Sequence[Result]) -> Witness:
    witness = []
    for result in results:
        if isinstance(result, Failure):
            return None
        witness.append({name: _summary(tensor) for name, tensor in result.outputs.items()})
    return witness


def agree(logged: Witness, replayed: Witness) -> bool:
    """Says whether a replay gave what was logged. Floats may differ a little, as they do in batches of other sizes."""
    if logged is None or replayed is None:
        return logged is replayed
    return len(logged) == len(replayed) and all(
        first.keys() == second.keys() and all(_is_close(first[name], second[name]) for name in first)
        for first, second in zip(logged, replayed, strict=True)
    )


def _summary(tensor: Tensor) -> Tensor:
    if len(tensor.data) <= _WHOLE_BYTES:
        return tensor
    if tensor.datatype not in FLOAT_TYPES:
        return Tensor(tensor.datatype, tensor.shape, hashlib.sha256(tensor.data).digest())
    values = _numbers(tensor)
    # The norm alone would not tell two normalised vectors apart, so a fixed projection goes with it.
    projection = values @ np.cos(np.arange(len(values), dtype=np.float32))
    return Tensor("FP64", tensor.shape, np.array([np.linalg.norm(values), projection]).tobytes())


def _numbers(tensor: Tensor) -> np.ndarray:
    return finite(np.frombuffer(tensor.data, DTYPES[tensor.datatype]))


def _is_close(first: Tensor, second: Tensor) -> bool:
    if (first.datatype, first.shape, len(first.data)) != (second.datatype, second.shape, len(second.data)):
        return False
    if (same := first.data == second.data) or first.datatype not in FLOAT_TYPES:
        return same
    return are_close(_numbers(first), _numbers(second))
