"""A server with mutual TLS and both kinds of token."""

import os

import grpc
import numpy as np
import pytest
import requests
import tritonclient.grpc

import shoal
from tests.support.certificates import write_certificates
from tests.support.clients import ONE, error_of, infer
from tests.support.models import XY, scaler, write_model
from tests.support.serving import Served
from tests.support.serving import shoal as command

USER, ADMIN = ({"authorization": f"Bearer {token}"} for token in ("second-user", "the-admin"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_certificates(tmp_path_factory.mktemp("secrets"))
    (folder / "tokens").write_bytes(
        b"\xef\xbb\xbf# Two, while one is phased out\r\nfirst-user\r\n\r\n second-user \r\n"
    )
    return folder


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    repository = write_model(tmp_path_factory.mktemp("models"), "double", XY, scaler(2)).parent
    flags = ["--tls-cert=server.pem", "--tls-client-ca=ca.pem", "--token-file=tokens", "--model-control-mode=explicit"]
    environment = os.environ | {"SHOAL_ADMIN_TOKEN": "the-admin"}
    with Served(repository, *flags, "--load-model=double", cwd=files, env=environment) as served:
        yield served


@pytest.fixture
def https(server, files):
    def status(method, path, headers=None):
        options = {"verify": files / "ca.pem", "cert": str(files / "client.pem"), "timeout": 60}
        return requests.request(method, f"https://{server.http}{path}", headers=headers, **options).status_code

    return status


@pytest.mark.parametrize(
    ("method", "path", "statuses"),
    [
        ("GET", "/v2/health/ready", [200, 200, 200]),
        ("GET", "/ui", [200, 200, 200]),
        ("GET", "/", [200, 200, 200]),
        ("GET", "/v2/models/double", [401, 200, 200]),
        ("GET", "/v1/models/double", [401, 200, 200]),
        ("GET", "/shoal/status", [401, 200, 200]),
        ("POST", "/v2/repository/models/double/load", [401, 403, 200]),
        ("POST", "/v2/repository/models/other/unload", [401, 403, 200]),
        ("POST", "/v2/logging", [401, 403, 200]),
        ("POST", "/v2/trace/setting", [401, 403, 200]),
        ("POST", "/v2/systemsharedmemory/unregister", [401, 403, 200]),
    ],
)
def test_each_route_needs_its_right(https, method, path, statuses):
    assert [https(method, path, headers) for headers in ({"authorization": "Bearer guess"}, USER, ADMIN)] == statuses


def test_the_stock_grpc_client_and_the_management_methods(server, files):
    pem = {
        "root_certificates": files / "ca.pem",
        "private_key": files / "client.pem",
        "certificate_chain": files / "client.pem",
    }
    with tritonclient.grpc.InferenceServerClient(server.grpc, ssl=True, **pem) as client:
        assert client.is_server_ready()
        assert error_of(infer, client, "double", {"x": ONE})[0] == "UNAUTHENTICATED"
        assert infer(client, "double", {"x": ONE}, headers=USER).as_numpy("y") == 2
        assert error_of(client.load_model, "double", headers=USER)[0] == "PERMISSION_DENIED"
        assert "--allow-file-upload" in error_of(client.load_model, "m", ADMIN, "{}", {"file:1/model.py": b""})[1]
        for path in (
            "tensorflow.serving.ModelService/HandleReloadConfigRequest",
            "tensorflow.MasterService/CreateSession",
        ):
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                client._channel.unary_unary(f"/{path}")(b"", metadata=list(USER.items()))
        with pytest.raises(grpc.RpcError, match="--allow-graph-sessions"):
            client._channel.unary_unary("/tensorflow.MasterService/CreateSession")(b"", metadata=list(ADMIN.items()))


def test_our_own_client_and_commands(server, files):
    tls = {"tls_ca": files / "ca.pem", "tls_cert": files / "client.pem"}
    with shoal.connect(server.grpc, token="first-user", **tls) as connection:
        assert connection.infer("double", {"x": ONE}) == connection.predict("double", {"x": ONE}) == {"y": np.array(2)}
    with shoal.connect(server.grpc, **tls) as connection, pytest.raises(shoal.Unauthenticated):
        connection.predict("double", {"x": ONE})
    flags = [f"--url={server.http}", "--tls-ca=ca.pem", "--tls-cert=client.pem", "--token-file=tokens"]
    assert "LARGEST BATCH" in command("bench", "double", "--concurrency=1", "--seconds=0.1", *flags, cwd=files).stdout
    assert "--admin-token-file" in command("stop", *flags, cwd=files).stderr
    assert "user" not in server.log and "the-admin" not in server.log


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--token-file=/dev/null", "holds no token"),
        ("--tls-cert=tokens", "PEM certificate"),
        ("--tls-key=a", "--tls-cert"),
    ],
)
def test_a_wrong_secret_stops_the_start(files, flag, words):
    run = command("serve", "--model-repository=.", flag, cwd=files)
    assert run.returncode == 1 and words in run.stderr
