"""Speaks OpenAI's protocol to an engine."""

import asyncio
import math
from collections.abc import AsyncGenerator
from pathlib import Path
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from shoal_cluster.core.errors import CONTEXT_EXCEEDED, InvalidRequest, ModelError

_HEALTH_S = 2
_DEATH_S = 2
_MAX_EVENT_BYTES = 2**24
_OWN_TO_A_RUN = ("id", "created", "model", "timings", "system_fingerprint")
"""The fields in which two runs of one request differ, so that a stream could not be resumed with them."""


class EngineClient:
    """The connections to one engine. Make and use it on one event loop."""

    def __init__(self, socket: Path, silence_s: float) -> None:
        """A request fails if the engine sends nothing for `silence_s`."""
        self._session = aiohttp.ClientSession(
            "http://engine",
            # Reusing a connection would race with the engine's closing of it.
            connector=aiohttp.UnixConnector(str(socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_read=silence_s),
            read_bufsize=_MAX_EVENT_BYTES // 2,
        )
        self.healthy_at = -math.inf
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
                    yield _checked(await response.read(), response.status)
                    return
                async for line in response.content:
                    if line.strip() == b"data: [DONE]":
                        return
                    if line.startswith(b"data:"):
                        yield _checked(line[5:], 200)
                raise aiohttp.ClientPayloadError("its stream was cut short")
        except (aiohttp.ClientError, TimeoutError) as error:
            await asyncio.sleep(_DEATH_S)  # If the engine has died, so does this process, and the request moves.
            raise ModelError(f"the engine did not answer: {error!r:.200}") from None

    async def _watch_health(self) -> None:
        while True:
            try:
                async with self._session.get("/health", timeout=aiohttp.ClientTimeout(5 * _HEALTH_S)) as response:
                    if response.status == 200:
                        self.healthy_at = monotonic()
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(_HEALTH_S if self.healthy_at > -math.inf else 0.05)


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
