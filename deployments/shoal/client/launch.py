"""Deploys Shoal on the Ray that this process is connected to, and takes it down again."""

import contextlib
import logging
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from shoal.app import make_application, make_deployment
from shoal_cluster.controller.launch import start_controller
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import CONTROLLER, find_actor

_POLL_S = 0.1
_SERVE_LOGGING = {"log_level": "WARNING"}


class Launch:
    """A server that this process deploys, and stops again when it is done."""

    def __init__(self, settings: Settings) -> None:
        if find_actor(settings.name, CONTROLLER):
            raise ConfigError(
                f"a server named {settings.name!r} already runs on this cluster; stop it, or choose another --name"
            )
        ray_internals.apply_log_prefix_variable()
        self.settings = settings
        self._deployment = make_deployment(settings)
        self._controller = start_controller(self._deployment)
        self._deployed = False

    def start(self) -> Any:
        """Returns the status once every router listens. The models load while Serve starts."""
        name = self.settings.name
        configured = self._controller.configure.remote(self._deployment, name)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        if not ray_internals.is_serve_running():
            serve.start(proxy_location="Disabled", logging_config=_SERVE_LOGGING)
        self._deployed = True
        ray_internals.begin_deploying_application(make_application(self._deployment), name)
        while True:
            if ray.wait([configured], timeout=0)[0] and (error := ray.get(configured)):
                raise error
            application = serve.status().applications[name]
            if application.status == "RUNNING":
                return ray.get(self._controller.status.remote())
            if application.status == "DEPLOY_FAILED":
                raise ConfigError(_cause([application.message, *(d.message for d in application.deployments.values())]))
            time.sleep(_POLL_S)

    def is_deployed(self) -> bool:
        return self.settings.name in serve.status().applications

    def wait(self) -> None:
        """Returns when the server has been stopped from elsewhere, after which its controller ends."""
        while self.is_deployed():
            with contextlib.suppress(RayError):  # The controller may also have died, and be about to restart.
                ray.get(self._controller.wait_forever.options(max_task_retries=0).remote())
            time.sleep(_POLL_S)

    def stop(self) -> None:
        """Lets accepted requests finish, then unloads the models."""
        if self._deployed and self.is_deployed():
            ray_internals.begin_deleting_application(self.settings.name)
            while self.is_deployed():
                time.sleep(_POLL_S)
        try:
            ray.get(self._controller.shut_down.options(max_task_retries=0).remote())
        except RayError:
            return  # The controller noticed that the application was deleted, and has already shut down.
        ray.kill(self._controller)


def _cause(messages: list[str]) -> str:
    """Returns why a router failed to start. Serve reports a traceback, which ends with the router's own message."""
    text = "\n".join(messages)
    return text.rpartition("ConfigError: ")[2].strip()
