"""Finds the tokens that were set in the environment of a Ray node."""

import asyncio
import os

import ray
from ray.exceptions import RayError

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tokens import VARIABLES, Tokens
from shoal_cluster.runtime.actors import is_on_head, on_the_head

_TIMEOUT_S = 120


async def with_node_tokens(tokens: Tokens) -> Tokens:
    """Fills in missing tokens from this node's environment, and then from the head's.

    Serve builds an application on any node that could run its routers, so the process that read `tokens` may not have
    seen variables that were set on the head. Raises ConfigError if the head cannot be asked.
    """
    tokens = tokens.or_from(os.environ)
    if all((tokens.users, tokens.admins)) or await asyncio.to_thread(is_on_head):
        return tokens
    names = VARIABLES  # The task is a lambda, which Ray sends whole, so that it runs on a head without Shoal.
    read = ray.remote(lambda: {name: os.environ[name] for name in names if name in os.environ})
    try:
        found = await asyncio.wait_for(read.options(num_cpus=0, **on_the_head()).remote(), _TIMEOUT_S)
    except (TimeoutError, RayError) as error:
        raise ConfigError(f"cannot ask the head whether {' or '.join(VARIABLES)} is set there: {error!r}") from None
    return tokens.or_from(found)
