"""Which bodies are files, and the requests that forms become."""

import json
from types import SimpleNamespace

import pytest
import requests

from shoal.protocols.kserve import uploads
from shoal_cluster.core.errors import InvalidRequest
from tests.support.specs import spec_of

SPEC = spec_of("""
    max_batch_size: 4
    input { name: "audio" data_type: TYPE_STRING dims: 1 }
    input { name: "language" data_type: TYPE_STRING dims: 1 optional: true }
    input { name: "timestamps" data_type: TYPE_BOOL dims: 1 optional: true }
""")
PNG = b"\x89PNG\r\n\x1a\n\0\0"


def form(files, **fields):
    prepared = requests.Request("POST", "http://shoal", files=files, data=fields).prepare()
    return prepared.body, prepared.headers["Content-Type"].encode()


@pytest.mark.parametrize(
    ("kind", "body", "is_file"),
    [
        (b"", PNG, True),
        (b"application/x-www-form-urlencoded", PNG, True),
        (b"Image/SVG+xml", b"<svg>", True),
        (b"application/json", PNG, False),
        (b"application/octet-stream", b' \r\n\t{"inputs": []}', False),
        (b"", b"'{inputs: []}'", False),
        *((b"", json.dumps({"inputs": []}).encode(name), False) for name in ("utf-8-sig", "utf-16", "utf-16-le")),
    ],
)
def test_json_however_it_was_saved_or_mistyped_is_never_taken_for_a_file(kind, body, is_file):
    assert uploads.is_upload(SimpleNamespace(headers={b"content-type": kind}, body=body)) == is_file


def test_a_forms_files_are_rows_and_its_fields_are_inputs_or_parameters():
    files = [("file", ("é.wav", b"\r\n--x\r\n")), ("other", ("b.wav", b""))]
    request = uploads.decode(SPEC, *form(files, language="12", timestamps="true", priority="1", id="mine"))
    values = {name: tensor.to_array().tolist() for name, tensor in request.inputs.items()}
    assert values == {"audio": [[b"\r\n--x\r\n"], [b""]], "language": [[b"12"]] * 2, "timestamps": [[True]] * 2}
    assert (request.priority, request.id) == (1, "mine")


def test_a_form_that_is_cut_short_or_has_no_file_is_refused():
    body, kind = form({"file": PNG * 20})
    for broken, problem in (((body[:-60], kind), "cut short"), ((body, b"multipart/form-data"), "cannot be read")):
        with pytest.raises(InvalidRequest, match=problem):
            uploads.decode(SPEC, *broken)
    with pytest.raises(InvalidRequest, match="-F file=@"):
        uploads.decode(SPEC, *form({"file": (None, "cat.jpg")}))
