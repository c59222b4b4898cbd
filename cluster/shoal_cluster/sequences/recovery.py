"""What the journal records of each step, and how a replay is checked. The records are part of the journal's format."""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from shoal_cluster.core.request import Failure, Result
from shoal_cluster.core.tensors import DTYPES, FLOAT_TYPES, Tensor
from shoal_cluster.core.witness import Summary, are_alike, summary_of
from shoal_cluster.sequences.stored import encode

Mode: TypeAlias = Literal["exact", "replay", "none"]
Witness: TypeAlias = list[dict[str, Summary]] | str | None
"""A summary of each response's outputs, or the error of a step that failed. Format 1 has None for any error."""

_COMPUTE_PER_CHECKPOINT = 20
# A checkpoint's cost is estimated from its size, because most of it falls on other processes.
_CHECKPOINT_S = 1e-4
_CHECKPOINT_S_PER_BYTE = 4e-9
_FIRST_CHECKPOINT_S = 5e-3
_CHECKSUM_BYTES = 4
_FORMAT_1_TOLERANCE = 1e-3
_ADDRESS = re.compile("0x[0-9a-f]+")  # An error may quote an object's address, which differs in each process.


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
            return _error_in(result)
        witness.append({name: summary_of(tensor) for name, tensor in result.outputs.items()})
    return witness


def agree(logged: Witness, results: Sequence[Result]) -> bool:
    """Says whether a replay gave what was logged."""
    if isinstance(last := results[-1], Failure):
        return logged in (None, _error_in(last))
    if not isinstance(logged, list) or len(logged) != len(results):
        return False
    replayed = (result.outputs for result in results if not isinstance(result, Failure))
    return all(
        summaries.keys() == outputs.keys() and all(_matches(summaries[name], outputs[name]) for name in outputs)
        for summaries, outputs in zip(logged, replayed, strict=True)
    )


def _error_in(failure: Failure) -> str:
    return f"{failure.code} {_ADDRESS.sub('', failure.message)}"


def _matches(logged: Summary, tensor: Tensor) -> bool:
    is_whole = len(logged.data) == math.prod(logged.shape) * DTYPES[logged.datatype].itemsize
    if is_whole or logged.blocks or logged.datatype not in FLOAT_TYPES:
        return are_alike(logged, summary_of(tensor))
    # Format 1 has only the norm and one projection of many floats.
    if tensor.shape != logged.shape or tensor.datatype not in FLOAT_TYPES:
        return False
    values = np.nan_to_num(np.frombuffer(tensor.data, DTYPES[tensor.datatype]).astype(np.float64), posinf=0, neginf=0)
    found = np.array([np.linalg.norm(values), values @ np.cos(np.arange(len(values), dtype=np.float32))])
    expected = np.frombuffer(logged.data, np.float64)
    return bool(np.linalg.norm(expected - found) <= _FORMAT_1_TOLERANCE * np.linalg.norm(expected))
