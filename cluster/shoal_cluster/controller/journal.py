"""Starts and stops the journal's actor. Ray restarts it, and its reports tell the planner where it listens."""

import asyncio
import contextlib

import ray
from ray.exceptions import RayError

from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import do_nothing, find_actor, on_the_head, remote, start_actor
from shoal_cluster.runtime.journal.actor import Journal
from shoal_cluster.scheduling.routing_table import JOURNAL

_STOP_S = 5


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


async def stop_journal(server: str) -> None:
    if actor := await asyncio.to_thread(find_actor, server, JOURNAL):
        with contextlib.suppress(TimeoutError, RayError):
            await asyncio.wait_for(actor.stop.remote(), _STOP_S)
