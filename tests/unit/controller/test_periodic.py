import asyncio
import logging

import pytest

from shoal_cluster.controller import periodic
from shoal_cluster.core.errors import ConfigError


@pytest.mark.parametrize("kind", [ConfigError, OSError, KeyError, SystemExit, asyncio.CancelledError])
def test_work_goes_on_after_any_exception_which_is_logged_once(kind, monkeypatch, caplog):
    log = logging.Logger("test")
    log.addHandler(caplog.handler)
    monkeypatch.setattr(periodic, "_log", log)

    async def scenario():
        failures, scanned = [kind("no such bucket"), kind("no such bucket")], asyncio.Event()

        async def scan():
            if failures:
                raise failures.pop()
            scanned.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(periodic.repeat("scanning", scan, lambda: 0.001))
        await asyncio.wait_for(scanned.wait(), 5)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        return task.cancelled()

    assert asyncio.run(scenario())
    (line,) = caplog.messages
    assert line.startswith("scanning failed") and "no such bucket" in line
