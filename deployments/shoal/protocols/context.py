"""What a router gives to each of its APIs."""

from dataclasses import dataclass
from pathlib import Path

from shoal.transports.access import Access
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.routing.gateway import Gateway


@dataclass(frozen=True)
class ApiContext:
    """The parts of a router that an API may use."""

    gateway: Gateway
    """Finds models and runs inference."""
    controller: ControllerClient
    """Loads and unloads models, and reports on the cluster."""
    access: Access
    """Checks tokens, for a call in which the permission needed depends on the message."""
    folder: Path
    """A private folder that this server's routers on this machine share."""
