"""Deploys Shoal on the Ray that this process is connected to, and takes it down again."""

import logging
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from shoal.app import _application, _deployment
from shoal_cluster.controller.actor import start_controller
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import CONTROLLER, find_actor

_POLL_S = 0.1
_QUIET = {"log_level": "WARNING"}


class Launch:
    def __init__(self, settings: Settings) -> None:
        if find_actor(settings.name, CONTROLLER):
            raise ConfigError(
                f"a server named {settings.name!r} already runs on this cluster; stop it, or choose another --name"
            )
        self.settings = settings
        self._deployment = _deployment(settings)
        self._controller = start_controller(self._deployment)
        self._deployed = False

    def start(self) -> Any:
        """Returns the status once every router listens. The models load while Serve starts."""
        name = self.settings.name
        configured = self._controller.configure.remote(self._deployment, name)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        if not _serve_is_running():
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        self._deployed = True
        target = serve.RunTarget(_application(self._deployment), name, route_prefix=None)
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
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

    def stop(self) -> None:
        """Lets accepted requests finish, then unloads the models."""
        if self._deployed and self.is_deployed():
            ray_internals.begin_deleting_application(self.settings.name)
            while self.is_deployed():
                time.sleep(_POLL_S)
        try:
            ray.get(self._controller.shut_down.remote())
        except RayError:
            return  # It saw the application go, and has done the same by itself.
        ray.kill(self._controller)


def _serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


def _cause(messages: list[str]) -> str:
    """Serve reports a router's failure to start as a traceback, whose end is our own message."""
    text = "\n".join(messages)
    return text.rpartition("ConfigError: ")[2].strip()
