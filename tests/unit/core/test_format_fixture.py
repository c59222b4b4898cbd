"""The shapes of what processes exchange are pinned for each FORMAT_VERSION.

If this test fails, raise that version and run `python -m tests.unit.core.test_format_fixture`.
"""

import json
from pathlib import Path

import msgspec
from msgspec import inspect

from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.core.formats import FORMAT_VERSION
from shoal_cluster.instance.spec import Death, Health, InstanceArguments, ProcessMemory
from shoal_cluster.scheduling import messages
from shoal_cluster.scheduling.routing_table import SyncRequest, SyncResponse
from shoal_cluster.sequences import journal
from shoal_cluster.sequences import messages as step_messages

FIXTURE = Path(__file__).with_name("formats") / f"{FORMAT_VERSION}.json"
_PACKED = (SavedState, Death, Health, InstanceArguments, SyncRequest, SyncResponse, ProcessMemory)


def shape_of(kind, outer=()):
    """Leaves out what the encoding does not show: the names of classes, and of the fields of arrays."""
    if isinstance(kind, inspect.Metadata):
        return shape_of(kind.type, outer)
    if isinstance(kind, inspect.StructType | inspect.DataclassType | inspect.NamedTupleType):
        if kind.cls in outer:
            return "itself"
        fields = {field.encode_name: shape_of(field.type, (*outer, kind.cls)) for field in kind.fields}
        is_array = getattr(kind, "array_like", isinstance(kind, inspect.NamedTupleType))
        return [getattr(kind, "tag", None), *fields.values()] if is_array else fields
    if isinstance(kind, inspect.EnumType):
        return [member.value for member in kind.cls]
    parts = [value for value in msgspec.structs.astuple(kind) if isinstance(value, inspect.Type | tuple)]
    parts = [part for value in parts for part in (value if isinstance(value, tuple) else [value])]
    shapes = [shape_of(part, outer) if isinstance(part, inspect.Type) else part for part in parts]
    name = type(kind).__name__.removesuffix("Type").lower()
    return {name: sorted(shapes, key=json.dumps) if name == "union" else shapes} if shapes else name


def shapes():
    defined = (kind for module in (messages, step_messages, journal) for kind in vars(module).values())
    sent = {kind.__struct_config__.tag: kind for kind in defined if getattr(kind, "__base__", None) is messages.Message}
    kinds = {f"message {tag}": sent[tag] for tag in sorted(sent)} | {
        f"packed {n}": kind for n, kind in enumerate(_PACKED)
    }
    return {name: shape_of(inspect.type_info(kind)) for name, kind in kinds.items()}


def test_nothing_that_processes_exchange_has_changed_within_this_format_version():
    assert shapes() == json.loads(FIXTURE.read_text())


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(shape)}" for name, shape in shapes().items())
    assert not FIXTURE.exists(), f"format version {FORMAT_VERSION} is pinned already"
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
