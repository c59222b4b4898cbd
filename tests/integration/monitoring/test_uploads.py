import json
import textwrap

import pytest

from tests.support.clients import error_of
from tests.support.models import scaler

XY = {"data_type": "TYPE_FP32", "dims": [1]}
CONFIG = {"backend": "python", "max_batch_size": 1, "input": [{"name": "x", **XY}], "output": [{"name": "y", **XY}]}


def upload(client, name, source, path="1/model.py", config=CONFIG):
    client.load_model(name, config=json.dumps(config), files={f"file:{path}": textwrap.dedent(source).encode()})


def test_stock_clients_upload_a_model_and_a_bad_upload_leaves_it(server):
    with server.http_client() as http, server.grpc_client() as grpc:
        upload(http, "uploaded", scaler(3))
        assert server.y("uploaded") == 3
        assert error_of(upload, grpc, "uploaded", scaler(4), "1/other.py")[0] == "INVALID_ARGUMENT"
        grpc.load_model("uploaded")
        assert server.y("uploaded") == 3
        grpc.unload_model("uploaded")
        assert server.ask("uploaded").status_code == 404


@pytest.mark.parametrize(
    ("name", "path", "config"),
    [
        ("m", "../escaped.py", CONFIG),
        ("m", "1/../../escaped.py", CONFIG),
        ("m", "/tmp/escaped.py", CONFIG),
        ("..", "1/model.py", CONFIG),
        ("a/../../b", "1/model.py", CONFIG),
        ("m", "1/model.py", CONFIG | {"default_model_filename": "../../../model.py"}),
        ("m", "1/model.py", CONFIG | {"output": [{"name": "y", "label_filename": "/etc/passwd", **XY}]}),
    ],
)
def test_no_name_or_path_leaves_the_models_folder(server, name, path, config):
    with server.grpc_client() as grpc:
        assert error_of(upload, grpc, name, scaler(1), path, config)[0] == "INVALID_ARGUMENT"
        grpc.unload_model(name)


def test_a_name_or_version_is_never_a_path(server):
    assert "no such folder" in server.post(f"/v2/repository/models/..%2F{server.repository.name}%2Fprobe/load").text
    assert server.get("/v2/models/probe/versions/..%2F1/config").status_code == 404


def test_a_web_page_cannot_manage_an_open_server(server):
    assert (
        server.post("/v2/repository/models/probe/unload", headers={"Origin": "https://example.com"}).status_code == 403
    )
