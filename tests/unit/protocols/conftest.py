"""Serves the real APIs on real sockets, without Ray."""

import asyncio
import threading

import pytest
import uvloop

from shoal.transports.access import Access
from shoal.transports.listeners import Listeners
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.scheduling.budget import MemoryBudget


@pytest.fixture(scope="module")
def serve_http(tmp_path_factory):
    """Yields a function that serves a list of APIs and returns their URL."""
    settings = Settings(
        http_address="127.0.0.1", http_port=0, allow_grpc=False, allow_metrics=False, exit_timeout_secs=0
    )
    loop, started = uvloop.new_event_loop(), []
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()

    def serve(apis):
        replies = MemoryBudget(0, settings.max_reply_bytes).replies
        started.append(
            listeners := Listeners(settings, Access(Tokens()), tmp_path_factory.mktemp("ports"), apis, [], replies)
        )
        return "http://" + asyncio.run_coroutine_threadsafe(listeners.start(), loop).result()["http"]

    yield serve
    for listeners in started:
        asyncio.run_coroutine_threadsafe(listeners.drain(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
