"""One process's connection to the journal, which its models share."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal.engine import JournalError, Unreachable
from shoal_cluster.runtime.links.channel import Poller
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences.journal import Batch, Results
from shoal_cluster.sequences.journal_client import JournalClient, Send, patience_s

_DECODER = msgspec.msgpack.Decoder(Results)
_RETRY_S = 0.1


class JournalConnection:
    """Carries batches over a link to the journal's actor, or to Valkey from a thread.

    Every call into a client is made inside `event(model)`, a context in which the owner can lock and then act.
    """

    def __init__(
        self,
        settings: Settings,
        event: Callable[[str], contextlib.AbstractContextManager[object]],
        poller: Poller | None = None,
    ) -> None:
        self._settings = settings
        self._event = event
        self._info: JournalInfo | None = None
        self._clients: dict[str, JournalClient] = {}
        self._send: Send | None = None
        self._thread: _ValkeyThread | None = None
        self.links = LinkPool(
            _DECODER,
            settings,
            opened=lambda name, channel: self._connected(channel.send),
            received=lambda name, message: self._received(message),
            closed=lambda name: self._connected(None),
            pause=lambda name, paused: True,  # Batches are simply sent again on the new channel.
            poller=poller,
        )

    def client(self, model: str) -> JournalClient:
        if (client := self._clients.get(model)) is None:
            client = self._clients[model] = JournalClient(model, self._settings)
            client.connected(self._send)
        return client

    def update(self, info: JournalInfo | None) -> None:
        """Call it on the event loop. None closes the connection."""
        before, self._info = self._info, info
        if self._thread and not (info and before and info.url == before.url):
            self._thread.stop()
            self._thread = None
            self._connected(None)
        self.links.update({"the journal": info.address} if info and info.address else {})
        if info and info.url and not self._thread:
            self._thread = _ValkeyThread(info, patience_s(self._settings), self._received, self._in_trouble)
            self._connected(self._thread.send)

    def _connected(self, send: Send | None) -> None:
        self._send = send
        for model, client in list(self._clients.items()):
            with self._event(model):
                client.connected(send)

    def _received(self, message: Any) -> None:
        if isinstance(message, Results):
            with self._event(message.model):
                self._clients[message.model].receive(message, monotonic())

    def _in_trouble(self, model: str, trouble: str) -> None:
        self._clients[model].trouble = trouble


class _ValkeyThread:
    """Runs batches in order, and tries each again while the server cannot be reached."""

    def __init__(
        self,
        info: JournalInfo,
        patience_s: float,
        received: Callable[[Results], None],
        in_trouble: Callable[[str, str], None],
    ) -> None:
        self._info = info
        self._patience_s = patience_s
        self._received = received
        self._in_trouble = in_trouble
        self._loop = asyncio.get_running_loop()
        self._batches: queue.SimpleQueue[tuple[Batch, float] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        threading.Thread(target=self._work, name="journal", daemon=True).start()

    def send(self, batch: Batch) -> None:
        self._batches.put((batch, monotonic() + self._patience_s))

    def stop(self) -> None:
        self._stopped.set()
        self._batches.put(None)

    def _work(self) -> None:
        from shoal_cluster.runtime.journal.valkey import ValkeyEngine  # The client library is slow to import.

        engine = ValkeyEngine(self._info.url, self._info.username, self._info.password)
        for batch, deadline in iter(self._batches.get, None):
            model, results = batch.model, None
            named = msgspec.structs.replace(batch, model=f"{self._info.namespace}/{model}")
            while not results and monotonic() < deadline:  # After that its client has given up on it.
                try:
                    results = msgspec.structs.replace(engine.execute(named), model=model)
                except Unreachable as error:
                    self._in_trouble(model, str(error))
                    if self._stopped.wait(_RETRY_S):
                        return
                except JournalError as error:
                    results = Results(model, batch.number, [], error=str(error))
            if results and not self._stopped.is_set():
                self._in_trouble(model, "")
                self._loop.call_soon_threadsafe(self._received, results)
        engine.close()
