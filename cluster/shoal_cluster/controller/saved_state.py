"""What the controller must remember across its own death, and its division into parts that are written separately."""

from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import replace

from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.core.formats import pack, unpack

COUNTS = "counts/"
"""It begins the name of each part that holds statistics."""
_HEAD = "head"
_TABLES = ("models", "retired", "instances", "counted", "departed", "plans")


class SavedState(msgspec.Struct):
    """The whole checkpoint. Each part is one too, with only some fields set."""

    deployment: bytes = b""
    """The packed deployment that is in force."""
    state: ClusterState = msgspec.field(default_factory=lambda: ClusterState(deployment=""))
    application: str = ""
    startup_error: str | None = None
    """It is None until the deployment's first loads have ended."""
    uploads: dict[str, str] = {}
    """The folders of the models that scripts and clients have uploaded."""
    listed: dict[str, bytes] = {}
    """The entries of TensorFlow Serving's model list, by name."""


def parts_of(saved: SavedState, models: Collection[str], *, with_counts: bool) -> dict[str, bytes]:
    state, own = saved.state, saved.state.of(models)
    head = replace(state, **{name: {} for name in _TABLES}, events=[], touched=set())
    parts = {
        _HEAD: SavedState(b"", head, saved.application, saved.startup_error),
        "deployment": SavedState(saved.deployment),
        "sources": SavedState(uploads=saved.uploads, listed=saved.listed),
        "events": _part(events=state.events),
        "plans": _part(plans=state.plans),
    }
    parts |= {f"model/{name}": _part(models={name: model}) for name, model in own.models.items()}
    for key, old in own.retired.items():
        parts[f"model/{old.version.revision.model}"].state.retired[key] = old
    for name, instance in own.instances.items():
        parts[f"model/{instance.spec.model}"].state.instances[name] = instance
    if with_counts:
        parts[COUNTS] = _part(departed=state.departed)
        parts |= {COUNTS + name: _part(counted={name: counted}) for name, counted in state.counted.items()}
    return {key: pack(part) for key, part in parts.items()}


def join_parts(packed: Mapping[str, bytes]) -> SavedState:
    parts = {key: unpack(data, SavedState, "the checkpoint") for key, data in packed.items()}
    whole = parts.pop(_HEAD)
    for part in parts.values():
        whole.deployment += part.deployment
        whole.uploads |= part.uploads
        whole.listed |= part.listed
        whole.state.events += part.state.events
        for name in _TABLES:
            getattr(whole.state, name).update(getattr(part.state, name))
    return whole


def _part(**fields: object) -> SavedState:
    return SavedState(state=replace(ClusterState(deployment=""), **fields))
