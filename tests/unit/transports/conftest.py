"""Real servers on real sockets, whose handlers only echo unless a test brings its own."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import uvloop

from shoal.transports import ports
from shoal.transports.access import Access
from shoal.transports.grpc_methods import Methods
from shoal.transports.grpc_server import GrpcServer
from shoal.transports.http_routes import Route, RouteTable
from shoal.transports.http_server import HttpServer
from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.scheduling.budget import MemoryBudget


def echo(call, payload):
    call.finish(payload)


def echo_each(call):
    return SimpleNamespace(receive=call.send, half_close=call.finish)


@pytest.fixture(scope="module")
def listen():
    """Yields a function that starts a server. `handler` replaces that of HTTP or of /test/Once."""
    loop, servers, errors = uvloop.new_event_loop(), [], []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def start(kind, tls=None, tokens=None, handler=None, streaming=echo_each, port=0, **changes):
        settings, access = Settings(**changes), Access(tokens or Tokens())
        budget = ReplyBudget(MemoryBudget(0, settings.max_reply_bytes).replies)
        listener, context = ports.listen("127.0.0.1", port, shared=True), tls and tls.context(server=True)
        if kind is HttpServer:
            table = RouteTable([Route("POST", "", handler or (lambda e: e.respond(200, [e.body])))], 2**30, access)
            servers.append(HttpServer(listener, table, table.check_headers, settings, context, budget))
        else:
            methods = Methods({"/test/Once": handler or echo}, {"/test/Many": streaming})
            servers.append(GrpcServer(listener, methods, access, settings, context, budget))
        await servers[-1].start()
        return servers[-1]

    yield lambda *arguments, **options: asyncio.run_coroutine_threadsafe(start(*arguments, **options), loop).result()
    for server in servers:
        asyncio.run_coroutine_threadsafe(server.drain(0), loop).result()
    assert not errors
