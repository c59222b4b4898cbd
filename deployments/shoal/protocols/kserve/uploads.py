"""Turns uploaded files into a request, for a model that has one input of bytes. Each file is a row."""

import codecs
import json
import math
from typing import Any

from shoal.protocols.kserve import elements
from shoal.protocols.parameters import apply_parameters, text
from shoal.transports.forms import MULTIPART, UploadedForm, read_form
from shoal.transports.http import Exchange
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import Tensor, pack_strings

_FILES = (MULTIPART, b"image/", b"audio/", b"video/", b"application/pdf")
_UNTYPED = (b"application/octet-stream", b"application/x-www-form-urlencoded", b"")
"""Clients send both JSON and files under these. The second is curl's default."""
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Windows saves JSON with these.
_TEXT = bytes([*b"\t\n\r", *range(0x20, 0x100)])


def is_upload(exchange: Exchange) -> bool:
    """Under a type that says nothing, a body is a file if it cannot be the start of a text."""
    kind = exchange.headers.get(b"content-type", b"")
    if kind == b"application/json" or b"inference-header-content-length" in exchange.headers:
        return False
    if kind in _UNTYPED:
        start = exchange.body[:64]
        return start[:1] != b"{" and not start.startswith(_WIDE_MARKS) and bool(start.translate(None, _TEXT))
    return kind.lower().startswith(_FILES)


def decode(spec: ModelSpec, body: bytes, content_type: bytes) -> Request:
    """A form's other fields are the model's other inputs, or else the request's parameters."""
    form = read_form(body, content_type) if content_type.lower().startswith(MULTIPART) else UploadedForm([body])
    if not form.files:
        raise InvalidRequest("the form has no file; in curl, write -F file=@NAME")
    names = [name for name, t in spec.inputs.items() if t.datatype == "BYTES" and name not in form.fields]
    names = [name for name in names if not spec.inputs[name].optional] or names
    if len(names) != 1:
        raise InvalidRequest(f"a file needs a model with one input of bytes, and {spec.name!r} has {len(names)}")
    rows = len(form.files)
    request = Request({names[0]: Tensor("BYTES", _shape(spec, names[0], rows), pack_strings(form.files))})
    request.id = text("id", form.fields.pop("id", ""))
    for name in [name for name in form.fields if name in spec.inputs]:
        wanted, given = spec.inputs[name], form.fields.pop(name)
        values = [given if wanted.datatype == "BYTES" else _value_of(given)] * (rows if spec.max_batch_size else 1)
        request.inputs[name] = elements.from_json(name, wanted.datatype, _shape(spec, name, len(values)), values)
    apply_parameters(request, {name: _value_of(given) for name, given in form.fields.items()})
    return request


def _shape(spec: ModelSpec, name: str, count: int) -> tuple[int, ...]:
    wanted = spec.inputs[name].shape
    shape = list(map(abs, wanted))
    if -1 in wanted:
        shape[wanted.index(-1)] = count
    if math.prod(shape) != count:
        raise InvalidRequest(f"input {name!r} takes {math.prod(shape)} values, and the form gives it {count}")
    return tuple(shape)


def _value_of(field: str) -> Any:
    """A field is text, and stands for the number or the boolean that it spells."""
    try:
        value = json.loads(field)
    except (ValueError, RecursionError):
        return field
    return value if isinstance(value, int | float) else field
