"""Calls a router over gRPC, and tries the next one when that is safe and may help."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from shoal_cluster.errors import Code, DeadlineExceeded, ShoalError, error_for

M = TypeVar("M", bound=Message)

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 1
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A frozen router keeps its connections open, and only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 2000),  # Despite its name, how long connecting may take.
]


def mint_request_id() -> int:
    return secrets.randbits(63) or 1


class Channels:
    def __init__(self, addresses: Sequence[str], retry_for_s: float) -> None:
        self._addresses = addresses
        self._channels = [grpc.insecure_channel(address, _OPTIONS) for address in addresses]
        self._retry_for_s = retry_for_s
        self._current = 0

    def call(
        self, path: str, request: Message, reply: type[M], timeout_s: float | None = None, *, repeatable: bool = True
    ) -> M:
        payload, began = request.SerializeToString(), time.monotonic()
        for attempt in itertools.count():
            current = self._current
            remaining_s = None if timeout_s is None else began + timeout_s - time.monotonic()
            try:
                return reply.FromString(self._channels[current].unary_unary(path)(payload, timeout=remaining_s))
            except grpc.RpcError as failure:
                error = _error(failure, self._addresses[current])
                # A router that is shutting down cancels the calls that reach it in its last moment.
                passing = failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            if not (passing and repeatable) or time.monotonic() > began + self._retry_for_s:
                break
            self._current = (current + 1) % len(self._channels)
            time.sleep(min(_FIRST_PAUSE_S * 2 ** min(attempt // len(self._channels), 10), _LONGEST_PAUSE_S))
        raise error

    def close(self) -> None:
        for channel in self._channels:
            channel.close()


def _error(failure: grpc.RpcError, address: str) -> ShoalError:
    number, name = failure.code().value
    if number == Code.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"{address} did not answer in time")
    return (
        error_for(Code(number), failure.details())
        if number in list(Code)
        else ShoalError(f"{name}: {failure.details()}")
    )
