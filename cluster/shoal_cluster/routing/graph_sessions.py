"""Graph sessions at a router.

A handle contains the name of its session's actor. The set of names is fixed, which bounds the number of sessions.
"""

import asyncio
import contextlib
from typing import Any

import ray
from google.protobuf.message import Message
from ray.exceptions import ActorDiedError, ActorUnavailableError

from shoal_cluster.core.errors import TooLarge, Unsupported
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.graph_session import GONE, GraphActor
from shoal_cluster.routing.sessions import new_handle, owner_of
from shoal_cluster.runtime.actors import find_actor, start_actor

_PREFIX = ".graph/"  # No model's name starts with a dot.


def is_graph_session(handle: str) -> bool:
    return owner_of(handle).startswith(_PREFIX)


class GraphSessionRouter:
    """Starts an actor for each graph session, and forwards the session's calls to it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[str, tuple[str, Any]] = {}
        """The handle for which each actor was last looked up, and the actor itself, by the actor's name."""

    async def open(self, request: Message) -> str:
        settings = self._settings
        if not settings.allow_graph_sessions:
            raise Unsupported(
                "graph sessions are off; start the server with --allow-graph-sessions, "
                "or bind the session to a served model with the target model:NAME[/VERSION]"
            )
        for name in (f"{_PREFIX}{number}" for number in range(settings.max_graph_sessions)):
            actor, handle = (
                await asyncio.to_thread(start_actor, GraphActor, settings.name, name, settings),
                new_handle(name),
            )
            with contextlib.suppress(ActorDiedError, ActorUnavailableError):
                if isinstance(opened := await actor.open.remote(handle, request), Failure):
                    await asyncio.to_thread(ray.kill, actor)
                    raise opened.to_error()
                if opened:
                    return handle
        raise TooLarge(
            f"{settings.max_graph_sessions} graph sessions are open; close one or raise --max-graph-sessions"
        )

    async def call(self, handle: str, method: str, request: Message) -> bytes:
        reply: bytes | Failure = await self._ask((await self._actor(handle)).call, handle, method, request)
        if isinstance(reply, Failure):
            raise reply.to_error()
        return reply

    async def close(self, handle: str) -> None:
        if not await self._ask((actor := await self._actor(handle)).owns, handle):
            raise GONE.to_error()
        await asyncio.to_thread(ray.kill, actor)

    async def _actor(self, handle: str) -> Any:
        name = owner_of(handle)
        known, actor = self._known.get(name, ("", None))
        if known != handle:
            if (actor := await asyncio.to_thread(find_actor, self._settings.name, name)) is None:
                raise GONE.to_error()
            self._known[name] = handle, actor
        return actor

    async def _ask(self, method: Any, *arguments: object) -> Any:
        try:
            return await method.remote(*arguments)
        except ActorDiedError:
            raise GONE.to_error() from None
        except ActorUnavailableError:
            raise Failure.unknown("the session's process does not answer").to_error() from None
