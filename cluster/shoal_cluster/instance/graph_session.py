"""The actor of one graph session.

The session's variables are lost with the process, so it uses no journal. It keeps its own table of duplicates, because
only the process that applies a step can know that it did.
"""

import asyncio
import importlib.util
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

import ray
from google.protobuf.message import DecodeError

from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.runtime.process import prepare_process, spawn
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.journal import Receipt
from shoal_cluster.sequences.receipts import Receipts
from shoal_protos.tensorflow_pb2 import CreateSessionRequest

GONE = Failure(Code.ABORTED, "the session is not found (it was closed, expired, or its process died); create another")
_CONCURRENT_STEPS = 64
_MAX_WAITING = 1024
_BUSY = Failure(Code.UNAVAILABLE, f"the session has {_MAX_WAITING} calls under way; wait for some")
_NO_TENSORFLOW = Failure(Code.UNIMPLEMENTED, "graph sessions need TensorFlow; install Shoal's `tensorflow` extra")
_log = logging.getLogger(__name__)


class GraphActor:
    """Runs one TensorFlow graph session, and ends itself when the session has been idle for too long."""

    def __init__(self, settings: Settings) -> None:
        prepare_process("graph session", settings.live_settings().logs)
        self._settings = settings
        self._handle = ""
        self._session: Any = None
        self._threads = ThreadPoolExecutor(_CONCURRENT_STEPS)
        self._receipts = Receipts(settings.retry_window_secs, settings.retry_bytes)
        self._keyed: dict[bytes, asyncio.Task[Receipt]] = {}
        """The calls with a key that are running."""
        self._waiting = 0
        self._running = 0
        self._used = monotonic()
        spawn(self._end_when_idle())

    def __repr__(self) -> str:
        return "graph session"

    async def open(self, handle: str, request: CreateSessionRequest) -> bool | Failure:
        """Creates the session. Returns False if this actor already belongs to another session."""
        if self._handle:
            return False
        self._handle = handle
        if not importlib.util.find_spec("tensorflow"):
            return _NO_TENSORFLOW
        return await self._in_thread(self._start, request) or True

    async def call(self, handle: str, method: str, request: Any) -> bytes | Failure:
        """Runs a method of the session, at most once for each `request_id`."""
        if not await self.owns(handle):
            return GONE
        if self._waiting >= _MAX_WAITING:
            return _BUSY
        if not (request_id := getattr(request, "request_id", 0)):
            return await self._run(method, request)
        key = answers.key_of(request_id)
        fingerprint = answers.digest_of(method, request.SerializeToString(deterministic=True))
        if (receipt := self._receipts.get(key, monotonic())) is None:
            if key not in self._keyed:
                if not self._receipts.has_room(len(self._keyed) + 1):
                    return answers.TOO_MANY_KEYS
                self._keyed[key] = spawn(self._run_once(key, fingerprint, method, request))
            self._waiting += 1
            receipt = await self._keyed[key]
            self._waiting -= 1
        (first,) = answers.first_answer(receipt, fingerprint)
        return bytes(first.outputs[""].data) if isinstance(first, Response) else first

    async def owns(self, handle: str) -> bool:
        return self._session is not None and secrets.compare_digest(handle.encode(), self._handle.encode())

    def _start(self, request: CreateSessionRequest) -> None:
        from shoal_cluster.backends.tensorflow.session import GraphSession

        self._session = GraphSession(request, self._settings.grpc_max_input_size)

    async def _run_once(self, key: bytes, fingerprint: bytes, method: str, request: Any) -> Receipt:
        reply = await self._run(method, request)
        result = reply if isinstance(reply, Failure) else Response({"": Tensor("UINT8", (len(reply),), reply)})
        answer = stored.encode_results([result])
        self._receipts.keep(key, Receipt(fingerprint, True, answer), monotonic())
        del self._keyed[key]
        return Receipt(fingerprint, True, answer)  # The table may already have evicted the answer from its own.

    async def _run(self, method: str, request: Any) -> bytes | Failure:
        reply: bytes | Failure = await self._in_thread(
            lambda asked: getattr(self._session, method)(asked).SerializeToString(), request
        )
        return reply

    async def _in_thread(self, work: Any, request: Any) -> Any:
        self._running, self._used = self._running + 1, monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, request)
        except ShoalError as error:
            return Failure.of(error)
        except DecodeError as error:
            return Failure(Code.INVALID_ARGUMENT, f"the graph, config or options cannot be parsed: {error}")
        except Exception as error:
            _log.exception("a graph session failed")
            return Failure.from_text(Code.INTERNAL, f"{type(error).__name__}: {error}")
        finally:
            self._running, self._used = self._running - 1, monotonic()

    async def _end_when_idle(self) -> None:
        """Ends the actor once it is idle, or once a step has overrun, as one that waits on an empty queue may."""
        idle_s, longest_step_s = self._settings.session_idle_secs, self._settings.max_execution_secs
        while monotonic() < self._used + idle_s + (longest_step_s if self._running else 0):
            await asyncio.sleep(1)
        ray.kill(ray.get_runtime_context().current_actor)
