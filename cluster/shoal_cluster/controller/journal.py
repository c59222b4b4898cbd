"""Starts, calls and stops the journal's actor. Ray restarts it, and its reports tell the planner where it listens."""

import asyncio
import contextlib
import logging
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import do_nothing, find_actor, on_the_head, remote, start_actor
from shoal_cluster.runtime.journal.actor import UNREACHABLE, Journal
from shoal_cluster.runtime.probes import run_on
from shoal_cluster.scheduling.routing_table import JOURNAL, JournalInfo

_STOP_S = 5
_CALL_S = 10
_log = logging.getLogger(__name__)


async def start_journal(settings: Settings, deployment: str, generation: str) -> None:
    """It runs on the head, so that its file survives the loss of any other node."""
    arguments = PackedSettings(settings), deployment, generation
    await asyncio.to_thread(start_actor, Journal, settings.name, JOURNAL, *arguments, max_restarts=-1, **on_the_head())


async def replace_journal(settings: Settings, deployment: str, generation: str) -> None:
    """Kills an actor of another generation, which loses as little as a crash does, and starts the next."""
    with contextlib.suppress(TimeoutError, RayError):  # The planner asks again.
        # Steps wait while there is no actor, so the head first installs the runtime_env.
        await remote(do_nothing).options(num_cpus=0, **on_the_head()).remote()
        actor = await asyncio.to_thread(find_actor, settings.name, JOURNAL)
        if actor and await asyncio.wait_for(actor.generation.remote(), _STOP_S) != generation:
            await asyncio.to_thread(ray.kill, actor)
            await start_journal(settings, deployment, generation)


async def kill_frozen_journal(info: JournalInfo | None) -> None:
    """Ray then restarts it, as after any crash."""
    if info and info.pid and await run_on(info.node_id, _kill_if_stopped, info.pid):
        _log.warning("killed the journal's process, %d, as it was frozen", info.pid)


def _kill_if_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # The title guards against another process that has since been given the ID.
        if process.status() == psutil.STATUS_STOPPED and f"ray::{Journal.__name__}" in " ".join(process.cmdline()):
            process.kill()
            return True
    return False


async def call_journal(server: str, method: str, *arguments: object) -> Any:
    """Raises Unavailable if no process answers."""
    with contextlib.suppress(TimeoutError, RayError):
        # The actor of an earlier release, which is about to be replaced, may lack the method.
        if call := getattr(await asyncio.to_thread(find_actor, server, JOURNAL), method, None):
            return await asyncio.wait_for(call.remote(*arguments), _CALL_S)
    raise Unavailable(f"the journal {UNREACHABLE}: it has no process that answers")


async def stop_journal(server: str) -> None:
    if actor := await asyncio.to_thread(find_actor, server, JOURNAL):
        with contextlib.suppress(TimeoutError, RayError):
            await asyncio.wait_for(actor.stop.remote(), _STOP_S)
