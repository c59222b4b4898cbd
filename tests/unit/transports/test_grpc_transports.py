"""Tests the choice between the completion queue and `aio`, with the real grpcio changed as a release might be."""

import ast
import asyncio
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from grpc._cython import cygrpc

from shoal.transports import grpc_queue
from shoal.transports.access import Access
from shoal.transports.grpc_methods import CallGuard, Methods
from shoal.transports.grpc_probe import probe
from shoal.transports.grpc_server import make_grpc_server
from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.scheduling.budget import MemoryBudget

ECHO = Methods({"/test/Once": lambda call, payload: call.finish(payload)})
LIST_FILES_OF_AIO = """
import asyncio, sys
from shoal.transports.grpc_methods import Methods
from shoal.transports.grpc_server import make_grpc_server
from shoal_cluster.core.settings import Settings

async def main():
    make_grpc_server("127.0.0.1:0", Methods(), None, Settings(grpc_transport="aio"), None, None)

asyncio.run(main())
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("shoal")), sep="\\n")
"""


def transport_that_answers():
    """Starts a server with the default settings, checks one call, and returns the name of the server's class."""

    async def serve():
        budget = ReplyBudget(MemoryBudget(0, 2**30).replies)
        server = make_grpc_server("127.0.0.1:0", ECHO, CallGuard(ECHO, Access(Tokens()), 1), Settings(), None, budget)
        await server.start()
        with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            assert await asyncio.to_thread(channel.unary_unary("/test/Once"), b"hi", 30) == b"hi"
        await server.drain(30)
        return type(server).__name__

    return asyncio.run(serve())


def test_the_completion_queue_is_used_where_it_works(caplog):
    assert transport_that_answers() == "QueueServer"
    assert caplog.messages == []


def test_the_probe_leaves_no_polling_thread():
    before = set(threading.enumerate())
    probe(grpc_queue.QueueServer)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"Server": lambda options: None}, "takes 1 positional argument but 2 were given"),
        ({"ReceiveMessageOperation": None}, "'NoneType' object is not callable"),
        ({"WriteFlag": object()}, "no attribute 'buffer_hint'"),
        ({"SendMessageOperation": lambda _, flags: cygrpc.SendMessageOperation(b"?", flags)}, "unary call gave b'?'"),
    ],
)
def test_aio_takes_over_with_one_log_line_where_the_private_api_differs(monkeypatch, caplog, changes, reason):
    monkeypatch.setattr(grpc_queue, "cygrpc", SimpleNamespace(**vars(cygrpc) | changes))
    assert transport_that_answers() == "AioServer"
    (line,) = caplog.messages
    assert reason in line and grpc.__version__ in line and "\n" not in line


def test_aio_takes_over_where_the_private_module_is_gone(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, grpc_queue.__name__)
    monkeypatch.setitem(sys.modules, "grpc._cython", None)
    assert transport_that_answers() == "AioServer"
    (line,) = caplog.messages
    assert "grpc._cython" in line


def private_grpc_names(file):
    names = []
    for item in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(item, ast.Import | ast.ImportFrom):
            names += [f"{getattr(item, 'module', '')}.{alias.name}".lstrip(".") for alias in item.names]
        elif isinstance(item, ast.Attribute):
            names.append(ast.unparse(item))
    return [name for name in names if name.startswith("grpc.") and "._" in name and name != "grpc.__version__"]


def test_aio_loads_no_module_that_uses_private_parts_of_grpcio():
    files = subprocess.check_output([sys.executable, "-c", LIST_FILES_OF_AIO], text=True).splitlines()
    assert "grpc_aio.py" in [Path(file).name for file in files]
    assert [name for file in files for name in private_grpc_names(file)] == []
    assert private_grpc_names(grpc_queue.__file__) == ["grpc._cython.cygrpc"]
