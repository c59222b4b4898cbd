"""Starts and stops the journal's actor. Ray restarts it, and its reports tell the planner where it listens."""

import asyncio
import contextlib

from ray.exceptions import RayError

from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import find_actor, start_actor
from shoal_cluster.runtime.journal.actor import Journal
from shoal_cluster.runtime.ray_internals import HEAD_RESOURCE
from shoal_cluster.scheduling.routing_table import JOURNAL

_STOP_S = 5


async def start_journal(settings: Settings, deployment: str) -> None:
    """It runs on the head, so that its file survives the loss of any other node."""
    options = {"max_restarts": -1, "resources": {HEAD_RESOURCE: 0.001}}
    await asyncio.to_thread(
        start_actor, Journal, settings.name, JOURNAL, PackedSettings(settings), deployment, **options
    )


async def stop_journal(server: str) -> None:
    if actor := await asyncio.to_thread(find_actor, server, JOURNAL):
        with contextlib.suppress(TimeoutError, RayError):
            await asyncio.wait_for(actor.stop.remote(), _STOP_S)
