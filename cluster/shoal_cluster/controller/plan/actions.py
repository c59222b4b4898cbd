"""The decisions that the planner hands to the controller's actor."""

import enum
import logging
from dataclasses import dataclass


class Verb(enum.Enum):
    """A kind of decision. Its value begins the line in the log.

    The actor calls Ray to start and stop actors. The other decisions take effect through the routing table.
    """

    LOAD = "loaded"
    FAIL_LOAD = "failed to load"
    UNLOAD = "unloaded"
    SPLIT = "splitting the traffic of"
    ROLL_OUT = "rolling out"
    PROMOTE = "promoted"
    ROLL_BACK = "rolled back"
    SCALE = "scaling"
    START_INSTANCE = "placing"
    WAIT_FOR_NODE = "waiting to place"
    REPORT_PROGRESS = "starting"
    REPLACE = "replacing"
    UPGRADE = "upgrading"
    MOVE = "moving"
    DRAIN = "draining"
    STOP_INSTANCE = "stopping"
    START_JOURNAL = "opening"
    KILL_JOURNAL = "killing"
    UPGRADE_JOURNAL = "reopening"


_LEVELS = {
    Verb.FAIL_LOAD: logging.ERROR,
    Verb.ROLL_BACK: logging.WARNING,
    Verb.WAIT_FOR_NODE: logging.WARNING,
    Verb.REPLACE: logging.WARNING,
    Verb.KILL_JOURNAL: logging.WARNING,
    Verb.STOP_INSTANCE: logging.DEBUG,
    Verb.START_JOURNAL: logging.DEBUG,
}


@dataclass(frozen=True)
class Action:
    """One decision with its reason. The planner returns each decision once."""

    verb: Verb
    target: str
    """The name of the model or of the actor."""
    subject: str
    """The target as the log describes it."""
    reason: str
    is_routine: bool = False
    """Whether it belongs to sleeping and waking, which would push everything else out of the recent events."""

    @property
    def log_level(self) -> int:
        return _LEVELS.get(self.verb, logging.INFO)

    @property
    def is_event(self) -> bool:
        is_quiet = self.is_routine or self.verb in (Verb.START_INSTANCE, Verb.REPORT_PROGRESS)
        return self.log_level >= logging.INFO and not is_quiet

    def __str__(self) -> str:
        return f"{self.verb.value} {self.subject}: {self.reason}"


def describe_node(node_id: str) -> str:
    return f"node {node_id[:8]}"
