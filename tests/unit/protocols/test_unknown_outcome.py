"""Tests that a step that may have been applied is a server error on every HTTP route."""

import json

import pytest
import requests

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure
from tests.unit.protocols.failing_gateway import real_apis

MAYBE_APPLIED = Failure(Code.UNKNOWN, "the step may or may not have been applied", Applied.UNKNOWN)
MODELS_OWN = Failure(Code.UNKNOWN, "the model raised this")
KSERVE = {
    "/v2/models/{}/infer": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]},
    "/v2/models/{}/generate": {"x": 1},
    "/v2/models/{}/generate_stream": {"x": 1},
}
TF_SERVING = {"/v1/models/{}:predict": {"inputs": [1]}}
EACH_MODEL = pytest.mark.parametrize("model", ["plain", "ensemble"])


def error_in(response):
    return json.loads(response.text.removeprefix("data: "))["error"]


@EACH_MODEL
@pytest.mark.parametrize(("path", "body"), (KSERVE | TF_SERVING).items())
def test_a_step_that_may_have_been_applied_is_a_500_that_says_so(serve_http, model, path, body):
    response = requests.post(serve_http(real_apis(MAYBE_APPLIED)) + path.format(model), json=body, timeout=30)
    prefix = "in ensemble 'm', " if model == "ensemble" else ""
    assert (response.status_code, error_in(response)) == (500, prefix + MAYBE_APPLIED.message)
    assert response.headers["Shoal-Applied"] == "unknown"


@EACH_MODEL
@pytest.mark.parametrize(("path", "body"), KSERVE.items())
def test_a_models_own_unknown_error_is_a_400_as_in_triton(serve_http, model, path, body):
    response = requests.post(serve_http(real_apis(MODELS_OWN)) + path.format(model), json=body, timeout=30)
    assert response.status_code == 400 and MODELS_OWN.message in error_in(response)
    assert response.headers["Shoal-Applied"] == "no"


def test_after_a_first_response_generate_is_still_a_500_and_a_stream_ends_with_the_error(serve_http):
    url = f"{serve_http(real_apis(MAYBE_APPLIED))}/v2/models/decoupled"
    whole = requests.post(f"{url}/generate", json={"x": 1}, timeout=30)
    assert (whole.status_code, whole.json()) == (500, {"error": MAYBE_APPLIED.message})
    stream = requests.post(f"{url}/generate_stream", json={"x": 1}, timeout=30)
    first, last = (json.loads(event.removeprefix("data: ")) for event in stream.text.strip().split("\n\n"))
    assert (first["y"], last) == (1, {"error": MAYBE_APPLIED.message, "applied": "unknown"})
