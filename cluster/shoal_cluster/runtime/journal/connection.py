"""One process's connection to the journal, which its models share."""

import asyncio
import contextlib
import logging
import math
import queue
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal.engine import JournalError, Unreachable
from shoal_cluster.runtime.journal.places import Places, open_urls, place_of
from shoal_cluster.runtime.links.channel import Poller
from shoal_cluster.runtime.links.link import LinkPool
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences.journal import Batch, Results
from shoal_cluster.sequences.journal_client import JournalClient, Send, patience_s

_DECODER = msgspec.msgpack.Decoder(Results)
_RETRY_S = 0.1
_log = logging.getLogger(__name__)


class JournalConnection:
    """Carries batches over a link to the journal's actor, or to Valkey from a thread for each place.

    Every call into a client is made inside `event(model)`, a context in which the owner can lock and then act.
    """

    def __init__(
        self,
        settings: Settings,
        event: Callable[[str], contextlib.AbstractContextManager[object]],
        poller: Poller | None = None,
        *,
        is_owners: bool = False,
    ) -> None:
        """Only an owner waits for as long as a large batch moves. A key that a router reads could expire meanwhile."""
        self._is_owners = is_owners
        self._settings = settings
        self._event = event
        self._info: JournalInfo | None = None
        self._clients: dict[str, JournalClient] = {}
        self._send: Send | None = None
        self._threads: list[_ValkeyThread] = []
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
        if self._threads and not (info and before and info.urls == before.urls):
            while self._threads:
                self._threads.pop().stop()
            self._connected(None)
        self.links.update({"the journal": info.address} if info and info.address else {})
        if info and info.urls and not self._threads:
            callbacks = self._received, self._in_trouble, self._progressed
            threads = self._threads = [_ValkeyThread(info, self._settings, *callbacks) for _ in info.urls]
            self._connected(lambda batch: threads[place_of(batch.model, len(threads))].send(batch))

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

    def _progressed(self, now: float) -> None:
        if self._is_owners:
            for client in list(self._clients.values()):
                client.progressed_at = now


class _ValkeyThread:
    """Runs batches in order, and tries each again while the server cannot be reached."""

    def __init__(
        self,
        info: JournalInfo,
        settings: Settings,
        received: Callable[[Results], None],
        in_trouble: Callable[[str, str], None],
        progressed: Callable[[float], None],
    ) -> None:
        self._info = info
        self._settings = settings
        self._progressed = progressed
        self._progressed_at = -math.inf
        self._received = received
        self._in_trouble = in_trouble
        self._loop = asyncio.get_running_loop()
        self._batches: queue.SimpleQueue[tuple[Batch, float] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        threading.Thread(target=self._work, name="journal", daemon=True).start()

    def send(self, batch: Batch) -> None:
        self._batches.put((batch, monotonic()))

    def stop(self) -> None:
        self._stopped.set()
        self._batches.put(None)

    def _work(self) -> None:
        engine = None
        for batch, sent_at in iter(self._batches.get, None):
            try:
                engine = engine or open_urls(self._info, self._settings)
                results = self._execute(engine, batch, sent_at)
            except JournalError as error:
                results = Results(batch.model, batch.number, [], error=str(error))
            except Exception as error:
                _log.exception("a batch for the journal failed")
                results = Results(batch.model, batch.number, [], error=f"cannot be used: {error!r}")
            if results and not self._stopped.is_set():
                self._in_trouble(batch.model, "")
                self._loop.call_soon_threadsafe(self._received, results)
        if engine:
            engine.close()

    def _execute(self, engine: Places, batch: Batch, sent_at: float) -> Results | None:
        """Returns None once the batch's client has given up on it."""
        named = msgspec.structs.replace(batch, model=f"{self._info.namespace}/{batch.model}")
        engine.on_progress(self._note_progress)
        while monotonic() < max(sent_at, self._progressed_at) + patience_s(self._settings):
            try:
                return msgspec.structs.replace(engine.execute(named), model=batch.model)
            except Unreachable as error:
                self._in_trouble(batch.model, str(error))
                if self._stopped.wait(_RETRY_S):
                    break
        return None

    def _note_progress(self) -> None:
        self._progressed_at = monotonic()
        self._progressed(self._progressed_at)
