"""Starts a server's controller, and replaces one that an earlier deployment started with other code."""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import ActorDiedError

from shoal_cluster.controller.actor import Controller
from shoal_cluster.controller.checkpoint import DeploymentSpec, record_format, require_same_format
from shoal_cluster.controller.upgrade import environment_digest
from shoal_cluster.core.formats import FORMAT_VERSION
from shoal_cluster.runtime.actors import CONTROLLER, find_actor, start_actor
from shoal_cluster.runtime.subscription import unpack_answer

_log = logging.getLogger(__name__)


def start_controller(deployment: DeploymentSpec) -> Any:
    """Returns the server's controller, starting it if there is none. Calls to it outlast its restarts.

    Raises FormatMismatch if the controller that runs is of another format version.
    """
    server = deployment.settings.name
    if controller := find_actor(server, CONTROLLER):
        require_same_format(server)
        return controller
    record_format(server)
    options = {"max_restarts": -1, "max_task_retries": -1, **deployment.where_built()}
    return start_actor(Controller, server, CONTROLLER, deployment.pack(), environment_digest(), **options)


async def replace_outdated_controller(deployment: DeploymentSpec, application: str) -> None:
    """Raises ConfigError, and leaves the controller alone, if it refuses the deployment.

    The new controller goes on from the checkpoint, as after a crash. An earlier router may be quicker to start it,
    with its own code, and then it is replaced again.
    """
    question = FORMAT_VERSION, "is_outdated", deployment, application, await asyncio.to_thread(environment_digest)
    while True:
        controller = await asyncio.to_thread(start_controller, deployment)
        try:
            if not unpack_answer(await controller.call.remote(*question), bool):
                return
        except ActorDiedError as error:
            if error.actor_init_failed:
                return  # The caller's next call reports why.
            continue
        _log.info("replacing the controller: the deployment has another release of Shoal or another runtime_env")
        await asyncio.to_thread(ray.kill, controller)
