"""Tests that a further API can be served beside the real ones, and that conflicts are refused."""

import pytest
import requests

from shoal.monitoring.page import StatusPage
from shoal.transports.api import Api, merge_methods, merge_routes
from shoal.transports.grpc_methods import Methods
from shoal.transports.http_routes import Route
from tests.unit.protocols.failing_gateway import real_apis

MALFORMED = (
    "use GET M, GET M/metadata, or POST M:predict, M:classify or M:regress, "
    "where M is /v1/models/NAME, perhaps followed by /versions/NUMBER or /labels/LABEL"
)


class ExtraApi(Api):
    """An API with the routes and methods that a test gives it."""

    def __init__(self, *routes, methods=None):
        self._routes, self._methods = list(routes), methods or Methods()

    def routes(self):
        return self._routes

    def methods(self):
        return self._methods


def echo(exchange, *groups):
    exchange.respond(200, [exchange.body])


def in_order(extra, first):
    return [extra, *real_apis(), StatusPage()][:: 1 if first else -1]


@pytest.fixture(scope="module", params=[True, False], ids=["listed first", "listed last"])
def url(request, serve_http):
    return serve_http(in_order(ExtraApi(Route("POST", "/v1/audio/speech", echo)), request.param))


def test_another_api_answers_under_v1(url):
    response = requests.post(f"{url}/v1/audio/speech", b"hello", timeout=30)
    assert (response.status_code, response.content) == (200, b"hello")


@pytest.mark.parametrize(
    ("method", "path", "status", "error"),
    [
        ("GET", "/v1/audio/speech", 405, "use POST for '/v1/audio/speech'"),
        ("GET", "/v1/nonsense", 404, "there is nothing at '/v1/nonsense'"),
        ("POST", "/v1/models/m:explain", 400, MALFORMED),
        ("GET", "/v1/models/m:predict", 400, MALFORMED),
        ("POST", "/v1/models/m", 400, MALFORMED),
        ("POST", "/v1/models", 405, "use GET for '/v1/models'"),
        ("PUT", "/v1/models/m", 405, "use POST for '/v1/models/m'"),
        ("GET", "/v1/models/m/metadata", 404, "there is no model 'm'"),
        ("GET", "/v1", 404, "there is nothing at '/v1'"),
        ("GET", "/v2/models/m/infer", 405, "use POST for '/v2/models/m/infer'"),
        ("POST", "/v2/cudasharedmemory/status", 501, "CUDA shared memory is not supported; use system shared memory"),
    ],
)
def test_a_catch_all_takes_only_what_no_other_api_has(url, method, path, status, error):
    response = requests.request(method, url + path, timeout=30)
    assert (response.status_code, response.json()) == (status, {"error": error})


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("route", "owner", "claim"),
    [
        (Route("GET", "/v1/models", echo), "TfServingRestApi", "GET /v1/models"),
        (Route("GET", "/v1/models/([^/]+)", echo), "TfServingRestApi", "GET /v1/models/0"),
        (Route("GET", "/v1/models/mine", echo), "TfServingRestApi", "GET /v1/models/mine"),
        (Route("POST", "/v2/([^/]+)/mine/infer", echo), "KServeHttpApi", "POST /v2/models/mine/infer"),
        (Route("GET", "/v1/files/.*", echo, fallback=True), "OpenAiApi", "GET /v1/files/0"),
    ],
)
def test_two_apis_that_claim_one_path_do_not_start(serve_http, first, route, owner, claim):
    names = f"ExtraApi and {owner}" if first else f"{owner} and ExtraApi"
    with pytest.raises(ValueError, match=f"{names} both claim {claim};"):
        serve_http(in_order(ExtraApi(route), first))


def test_two_apis_cannot_have_one_grpc_method():
    path = "/inference.GRPCInferenceService/ModelInfer"
    with pytest.raises(ValueError, match=f"KServeGrpcApi and ExtraApi both claim {path};"):
        merge_methods([*real_apis(), ExtraApi(methods=Methods(streaming={path: echo}))])


def test_a_pattern_that_cannot_be_checked_for_conflicts_is_refused():
    with pytest.raises(ValueError, match="cannot be checked for conflicts"):
        merge_routes([ExtraApi(Route("GET", "/v1/(?=a)a+", echo))])
