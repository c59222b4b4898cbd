"""Speaks OpenAI's protocol to an engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from shoal_cluster.core.errors import CONTEXT_EXCEEDED, InvalidRequest, ModelError

MAX_ANSWER_BYTES = 2**24
TOO_LARGE = f"the answer has over {MAX_ANSWER_BYTES} bytes; ask for less, or for a stream"
_HEALTH_S = 2
_UNHEALTHY_AFTER_S = 30
_DEATH_S = 2
_OWN_TO_A_RUN = ("id", "created", "model", "timings", "system_fingerprint")
"""The fields in which two runs of one request differ, so that a stream could not be resumed with them."""


class EngineClient:
    """The connections to one engine. Make and use it on one event loop."""

    def __init__(self, socket: Path, silence_s: float, on_hang: Callable[[str], None]) -> None:
        """An engine hangs if it fails its health checks, or sends nothing to a request for `silence_s`."""
        self._on_hang = on_hang
        self._session = aiohttp.ClientSession(
            "http://engine",
            # Reusing a connection would race with the engine's closing of it.
            connector=aiohttp.UnixConnector(str(socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_read=silence_s),
            read_bufsize=MAX_ANSWER_BYTES // 2,
        )
        self.has_started = False
        self._watcher = asyncio.get_running_loop().create_task(self._watch_health())

    async def close(self) -> None:
        self._watcher.cancel()
        await self._session.close()

    async def ask(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the answer, or each event of a streamed one. Closing it makes the engine stop."""
        try:
            headers = {"Content-Type": "application/json"}
            async with self._session.post(path, data=msgspec.json.encode(body), headers=headers) as response:
                if response.content_type != "text/event-stream":
                    yield _checked(await _read(response), response.status)
                    return
                async for line in response.content:
                    if line.strip() == b"data: [DONE]":
                        return
                    if line.startswith(b"data:"):
                        yield _checked(line[5:], 200)
                raise aiohttp.ClientPayloadError("its stream was cut short")
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, TimeoutError):
                self._on_hang("it has sent nothing to a request for shoal.max_execution_secs")
            await asyncio.sleep(_DEATH_S)  # If the engine has died, so does this process, and the request moves.
            raise ModelError(f"the engine did not answer: {error!r:.200}") from None

    async def _watch_health(self) -> None:
        failing_since = None
        while True:
            asked_at = monotonic()
            if await self._is_healthy():
                self.has_started, failing_since = True, None
            elif self.has_started:
                # The first failure may be this process's own pause.
                if failing_since and monotonic() > failing_since + _UNHEALTHY_AFTER_S:
                    self._on_hang(f"it has failed its health checks for {_UNHEALTHY_AFTER_S} s")
                failing_since = failing_since or asked_at
            await asyncio.sleep(_HEALTH_S if self.has_started else 0.05)

    async def _is_healthy(self) -> bool:
        try:
            async with self._session.get("/health", timeout=aiohttp.ClientTimeout(5 * _HEALTH_S)) as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False


async def _read(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > MAX_ANSWER_BYTES:
            raise InvalidRequest(TOO_LARGE)
    return bytes(data)


def _checked(data: bytes, status: int) -> dict[str, Any]:
    """Raises the engine's error, if that is what it has sent."""
    try:
        answer: dict[str, Any] = msgspec.json.decode(data, type=dict)
    except (msgspec.DecodeError, UnicodeError):
        raise ModelError(f"the engine answered with status {status} and {data[:200]!r}") from None
    if status == 200 and "error" not in answer:
        return {name: value for name, value in answer.items() if name not in _OWN_TO_A_RUN}
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    message, code = str(error.get("message", error))[:1000], error.get("code", status)
    if error.get("type") == "exceed_context_size_error" or "maximum context length" in message:
        raise InvalidRequest(f"{CONTEXT_EXCEEDED}: this model's maximum context length is passed: {message}")
    raise (InvalidRequest if code in range(400, 500) else ModelError)(message)
